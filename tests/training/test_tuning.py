"""The faster paths of a run: what is chosen where, and each against the plain one."""

import dataclasses
import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from support import TINY_RUN
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from hrope_hf import TrainConfig, train
from hrope_hf.data import load_held_out, make_windows
from hrope_hf.study.jobs import matched_precision
from hrope_hf.training.metrics import mean_loss
from hrope_hf.training.trainer import HRopeTrainer
from hrope_hf.training.tuning import choice, step
from hrope_hf.training.tuning.choice import Abilities, Tuning, Workload, choose

H100, T4, CPU = Abilities("cuda", True, True), Abilities("cuda", False, True), Abilities("cpu", True, True)
PAPER = Workload(passes=5000, rows=16, length=1024, usual_length=1024, width=512, vocabulary=50257)
# Plain SGD, because Adam would hide a wrong scale of the gradient.
SGD = {
    "learning_rate": 0.5,
    "trainer": {"optim": "sgd", "max_grad_norm": 0, "gradient_accumulation_steps": 2},
}


@pytest.mark.parametrize(
    ("abilities", "changes", "asked", "expected"),
    [
        (H100, {}, {}, Tuning("bfloat16", lean_loss=True, compile=True)),
        (CPU, {}, {}, Tuning()),
        (T4, {}, {}, Tuning("float32", lean_loss=True, compile=True)),
        (Abilities("cuda", True, False), {}, {}, Tuning("bfloat16", lean_loss=True, compile=False)),
        (H100, {"passes": 200}, {}, Tuning("bfloat16", lean_loss=True, compile=False)),
        (H100, {"passes": 10**6, "usual_length": 100}, {}, Tuning("bfloat16", lean_loss=True, compile=False)),
        (H100, {"vocabulary": 4096}, {}, Tuning("bfloat16", lean_loss=False, compile=True)),
        (H100, {"is_left_to_trainer": True}, {}, Tuning()),
        (
            H100,
            {},
            {"precision": "float32", "compile": False},
            Tuning("float32", lean_loss=True, compile=False),
        ),
        (CPU, {}, {"compile": True}, Tuning(compile=True)),
        (T4, {}, {"precision": "bfloat16"}, "no bfloat16"),
        (Abilities("cuda", True, False), {}, {"compile": True}, "can't compile"),
        (H100, {"is_left_to_trainer": True}, {"lean_loss": True}, "don't go with FSDP"),
    ],
)
def test_the_choice(abilities, changes, asked, expected):
    work = dataclasses.replace(PAPER, **changes)
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            choose(abilities, work, asked)
    else:
        assert choose(abilities, work, asked) == expected


def test_the_lean_loss_equals_cross_entropy_and_keeps_no_logits(monkeypatch):
    monkeypatch.setattr(step, "BLOCK_LOGITS", 7 * 301)
    hidden, weight = torch.randn(3, 20, 4, requires_grad=True), torch.randn(301, 4, requires_grad=True)
    labels = torch.randint(301, (3, 20))
    labels[1, 5:] = -100
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape) or x, lambda x: x):
        lean = step.lean_nats(hidden, weight, labels)
    plain = cross_entropy((hidden @ weight.T)[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction="sum")
    assert_close(*([loss, *torch.autograd.grad(loss, [hidden, weight])] for loss in (lean, plain)))
    assert not [shape for shape in kept if shape and shape[-1] >= 301]


def weights(folder):
    return load_file(folder / "model.safetensors")


def record(folder, name="training.json"):
    return json.loads((folder / name).read_text())


@pytest.fixture
def run(documents, tmp_path):
    def run(name="run", **fields):
        return train(TrainConfig(**{"data": documents, "out": tmp_path / name, **TINY_RUN, **fields}))

    return run


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """The CPU passes for a GPU on which everything pays, but which can't compile."""
    monkeypatch.setattr(Abilities, "of", lambda _: Abilities("cuda", True, False))
    monkeypatch.setattr(choice, "MANY_LOGITS", 0)
    monkeypatch.setattr(choice, "WORTH_COMPILING", 0)


@pytest.mark.parametrize("variant", ["rand_axial", "hrope_mixed"])
def test_the_lean_loss_trains_the_same_weights(run, variant, monkeypatch):
    monkeypatch.setattr(step, "BLOCK_LOGITS", 10_000)
    lean, plain = run("lean", variant=variant, lean_loss=True, **SGD), run("plain", variant=variant, **SGD)
    assert_close(weights(lean), weights(plain), atol=2e-5, rtol=0)
    assert record(lean)["tuning"]["lean_loss"] and not record(plain)["tuning"]["lean_loss"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "batch_size", "lean_loss"), [("hrope_mixed", 2, False), ("rand_axial", 16, True)]
)
def test_a_compiled_run_equals_the_plain_one_in_one_graph(run, monkeypatch, variant, batch_size, lean_loss):
    torch.compiler.reset()
    counter, compile, lengths = CompileCounterWithBackend("aot_eager"), torch.compile, set()
    padded, run = step._padded, partial(run, variant=variant, batch_size=batch_size, **SGD)

    def spy(batch, length):
        lengths.add(batch["input_ids"].shape[1])
        return padded(batch, length)

    monkeypatch.setattr(
        torch, "compile", lambda nats, dynamic, **_: compile(nats, backend=counter, dynamic=dynamic)
    )
    monkeypatch.setattr(step, "_padded", spy)
    compiled = run("compiled", compile=True, lean_loss=lean_loss)
    assert_close(weights(compiled), weights(run("plain")), atol=5e-5, rtol=0)
    assert counter.frame_count == 1
    assert len(lengths) > 1 or batch_size > 2


def test_mixed_precision_trains_alike_and_is_scored_in_float32(run, documents, capsys, request):
    plain = run("plain")
    request.getfixturevalue("as_on_a_gpu")
    tuned = run("tuned")
    expected = {"precision": "bfloat16", "compile": False, "lean_loss": True, "device": "cuda"}
    assert record(tuned)["tuning"] == {**expected, "optimizer": "adamw_torch_fused"}
    assert record(tuned)["settings"] == record(plain)["settings"]
    assert 0 < abs(record(tuned)["held_out_loss"] - record(plain)["held_out_loss"]) < 0.01
    windows = make_windows(load_held_out(documents), AutoTokenizer.from_pretrained(tuned), 48)
    loss = mean_loss(AutoModelForCausalLM.from_pretrained(tuned), windows)["token_loss"]
    assert record(tuned)["held_out_loss"] == pytest.approx(loss, abs=2e-6)
    assert "tokens a second" in capsys.readouterr().out


def refuse(*_, **__):
    raise RuntimeError("no kernel")


FAULTS = {
    "raised RuntimeError: no kernel": refuse,
    "its loss is": lambda *args, nats=step.lean_nats: nats(*args) * 1.1,
    "gets no gradient": lambda hidden, *rest, nats=step.lean_nats: nats(hidden.detach(), *rest),
    "gradient is off": lambda hidden, weight, labels, nats=step.lean_nats: nats(
        hidden, weight.detach(), labels
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_path_that_fails_its_check_is_left_or_refused(run, as_on_a_gpu, monkeypatch, fault):
    monkeypatch.setattr(step, "lean_nats", FAULTS[fault])
    with pytest.raises(ValueError, match=fault):
        run(lean_loss=True, precision="float32")
    with pytest.warns(UserWarning, match=f"{fault}.* Falling back on bfloat16."):
        assert not record(run(max_steps=1))["tuning"]["lean_loss"]


def interrupted(run, **fields):
    training_step = HRopeTrainer.training_step

    def dying(trainer, *args):
        if trainer.state.global_step == 3:
            raise KeyboardInterrupt
        return training_step(trainer, *args)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(HRopeTrainer, "training_step", dying)
        run(**fields)


@pytest.mark.slow
def test_a_resumed_run_keeps_its_choices_or_is_refused(run, as_on_a_gpu, monkeypatch):
    run = partial(run, variant="rand_axial", save_steps=2)
    expected = run("unbroken")
    interrupted(run)
    with pytest.raises(ValueError, match="precision was 'bfloat16' and is now 'float32'"):
        run(resume=True, precision="float32")
    for abilities, message in ((T4, "no bfloat16"), (CPU, "device was 'cuda'")):
        monkeypatch.setattr(Abilities, "of", lambda _, abilities=abilities: abilities)
        with pytest.raises(ValueError, match=message):
            run(resume=True)
    monkeypatch.setattr(Abilities, "of", lambda _: H100)  # A new run would compile there.
    folder = run(resume=True)
    assert_close(weights(folder), weights(expected), atol=0, rtol=0)
    assert record(folder)["tuning"] == record(expected)["tuning"]


@pytest.mark.slow
def test_all_the_speed_ups_pass_their_check_together_and_resume(run, as_on_a_gpu, monkeypatch):
    monkeypatch.setattr(Abilities, "of", lambda _: H100)
    run = partial(run, variant="rand_axial", save_steps=2)
    expected = run("unbroken")
    assert record(expected)["tuning"].items() >= vars(Tuning("bfloat16", True, True)).items()
    interrupted(run)
    assert_close(weights(run(resume=True)), weights(expected), atol=0, rtol=0)


@pytest.mark.slow
def test_a_run_of_an_earlier_release_resumes_as_it_began(run, tmp_path, request, monkeypatch):
    expected = run("unbroken", save_steps=2)
    interrupted(run, save_steps=2)
    plan = record(tmp_path / "run", "unfinished.json")
    del plan["tuning"]
    (tmp_path / "run" / "unfinished.json").write_text(json.dumps(plan))
    request.getfixturevalue("as_on_a_gpu")
    monkeypatch.setattr("hrope_hf.training.starting_point.default_rules", lambda *_: "code")
    assert_close(weights(run(save_steps=2, resume=True)), weights(expected), atol=0, rtol=0)


def test_the_runs_of_a_study_share_one_precision(run, tmp_path):
    config = TrainConfig(data=[], out=tmp_path / "flat" / "seed-0")
    assert matched_precision(config).precision is None
    run("hrope_axial/seed-0", max_steps=1, trainer={"bf16": True})
    assert matched_precision(config).precision == "bfloat16"
    with pytest.raises(ValueError, match="trained in bfloat16"):
        matched_precision(dataclasses.replace(config, precision="float32"))


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["rand_axial", "hrope_mixed"])
def test_every_speed_up_passes_its_check_on_a_gpu(run, monkeypatch, variant):
    monkeypatch.setattr(choice, "MANY_LOGITS", 0)
    monkeypatch.setattr(choice, "WORTH_COMPILING", 0)
    run = partial(run, variant=variant, batch_size=16)
    tuned, plain = run("tuned"), run("plain", precision="float32", compile=False, lean_loss=False)
    best = choose(Abilities.of(torch.device("cuda")), PAPER, {})
    assert record(tuned)["tuning"].items() >= vars(best).items()
    assert record(tuned)["held_out_loss"] == pytest.approx(record(plain)["held_out_loss"], abs=0.02)
