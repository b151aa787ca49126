"""What counts as another document, and as another seed."""

import json

import pytest
from planted import varied_prose
from support import tiny_model

from hrope_hf import TrainConfig, train
from hrope_hf.analysis import average, compare, corpus_statistics, held_out_loss, run_analyses

CORPUS = [varied_prose(seed, words=80) for seed in range(14)]
QUICK = {"context": 64, "draws": 20, "progress": False}


def write(path, texts):
    path.write_text("\n".join(json.dumps({"text": text}) for text in texts))
    return path


def test_names_the_order_of_rows_and_copies_change_no_figure(tokenizer, tmp_path):
    model = tiny_model(tokenizer)

    def measure(path):
        limits = {"max_documents": 12, "max_windows_per_document": 1, "max_displacement": 2}
        names = ["depth", "split", "pooled", "curvature"]
        return run_analyses(model, path, names, tokenizer=tokenizer, **QUICK, **limits)

    first = measure(write(tmp_path / "a.jsonl", CORPUS))
    assert measure(write(tmp_path / "b.jsonl", CORPUS[::-1])).results == first.results
    with pytest.warns(UserWarning, match="42 of the 56 documents are copies"):
        copied = measure(write(tmp_path / "c.jsonl", CORPUS * 4))
    assert (copied.corpus.documents, copied.corpus.copies) == (12, 42)
    for name, result in copied.results.items():
        assert result.to_dict() == {**first.results[name].to_dict(), "copies": 42}


def test_a_copy_with_other_spacing_is_a_copy():
    corpus = [*CORPUS, *(text.replace("\n", "\r\n").replace(" ", "\xa0", 1) + "\n" for text in CORPUS)]
    with pytest.warns(UserWarning, match="copies"):
        result = corpus_statistics(corpus, embedding_model=None, draws=20, progress=False)
    assert (result.documents, result.copies) == (14, 14)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    data = write(folder / "notes.jsonl", CORPUS)
    shape = {"num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 16, "vocab_size": 330}

    def run(name, **settings):
        own = {} if "from_checkpoint" in settings else shape
        return train(
            TrainConfig(data=data, out=folder / name, context=64, **{"max_steps": 1, **own, **settings})
        )

    return data, run, run("first")


def test_training_text_is_not_taken_for_held_out_text(trained, recwarn):
    data, _, checkpoint = trained
    held_out_loss(checkpoint, data, split="validation", **QUICK)
    held_out_loss(checkpoint, [varied_prose(seed) for seed in range(100, 114)], **QUICK)
    assert not [found for found in recwarn if "was trained on" in str(found.message)]
    with pytest.warns(UserWarning, match="trained on most of these documents.*--split validation"):
        held_out_loss(checkpoint, data, **QUICK)


def test_another_optimizer_or_another_past_is_no_seed(trained):
    data, run, first = trained

    def mean(*checkpoints):
        return average([held_out_loss(one, data, split="all", **QUICK) for one in checkpoints])

    with pytest.raises(ValueError, match="differ in Trainer's arguments"):
        mean(first, run("sgd", seed=1, trainer={"optim": "sgd"}))
    starts = first, run("longer", seed=1, max_steps=2)
    with pytest.raises(ValueError, match="differ in earlier training"):
        mean(*(run(f"tuned-{seed}", seed=seed, from_checkpoint=start) for seed, start in enumerate(starts)))


def test_a_model_that_is_told_to_look_ahead_gives_no_loss(tokenizer):
    with pytest.raises(ValueError, match="not a causal language model"):
        held_out_loss(tiny_model(tokenizer, is_causal=False), CORPUS, tokenizer=tokenizer, **QUICK)


@pytest.fixture
def loss(tokenizer):
    def measure(model, **options):
        return held_out_loss(
            model, CORPUS, tokenizer=tokenizer, max_windows_per_document=1, **QUICK | options
        )

    return measure


def test_a_config_tells_the_seed_and_the_model(tokenizer, loss):
    ours, controls = (
        [loss(tiny_model(tokenizer, variant, seed=seed, control_seed=seed)) for seed in (0, 1)]
        for variant in ("hrope_axial", "rand_axial")
    )
    assert compare(ours, controls).uncertainty == "documents and paired seeds"
    # Whoever trains with their own loop leaves control_seed alone.
    unmarked = [ours[0], loss(tiny_model(tokenizer, seed=5))]
    assert compare(unmarked, controls).uncertainty == "documents and unpaired seeds"
    for other, message in [
        (controls[0], "differ in variant"),
        (loss(tiny_model(tokenizer, seed=2, paragraph_top_frequency=0.5)), "differ in config"),
        (loss(tiny_model(tokenizer, seed=2), rules="lines"), "differ in rules"),
        (loss(tiny_model(tokenizer, seed=2, control_seed=1)), "training seeds"),
        (loss(tiny_model(tokenizer, seed=1)), "more than once"),
    ]:
        with pytest.raises(ValueError, match=message):
            average([ours[1], other])


def test_a_training_record_tells_the_seed_and_the_step(tokenizer, loss, tmp_path):
    def saved(name, weights, file, record):
        tiny_model(tokenizer, seed=weights).save_pretrained(tmp_path / name)
        (tmp_path / name / file).write_text(json.dumps(record))
        return loss(tmp_path / name)

    record = {"record_version": 1, "settings": {"seed": 0, "max_steps": 9}}
    run, again = (saved(name, weights, "training.json", record) for weights, name in enumerate("ab"))
    with pytest.raises(ValueError, match=r"training seeds \[0, 0\]"):
        average([run, again])
    with pytest.raises(ValueError, match=r"differ in training steps \(9, 3\)"):
        average([run, saved("a/checkpoint-3", 2, "trainer_state.json", {"global_step": 3})])
    assert len(average([run, loss(tiny_model(tokenizer, seed=3, control_seed=3))]).seed_losses) == 2
