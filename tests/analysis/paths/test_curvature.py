import numpy as np
import pytest
import torch
from support import prose, tiny_model

from hrope_hf.analysis import curvature, effective_metric, landscape
from hrope_hf.analysis.paths.curvature import untrained_copy
from hrope_hf.data import iter_windows, load_corpus

CORPUS = [prose(seed, paragraphs=3) for seed in range(10)]
QUICK = {"draws": 200, "progress": False}


@torch.no_grad()
def states_of(model, ids):
    """[T, N + 1, width], as transformers returns them."""
    return torch.stack(model(torch.tensor([ids]), output_hidden_states=True).hidden_states, 2)[0].double()


def causal_states(model, tokenizer):
    """The states of every token but each window's first and last, and their paragraph ids."""
    windows = list(iter_windows(load_corpus(CORPUS), tokenizer, 512, add_eos=False))
    states = torch.cat([states_of(model, window["input_ids"])[1:] for window in windows])
    return states, [window["paragraph_ids"][1:] for window in windows]


def slow_figures(states):
    steps = states.diff(dim=1)
    angles = torch.cosine_similarity(steps[:, 1:], steps[:, :-1], dim=-1).arccos().rad2deg()
    return angles, steps.norm(dim=-1).sum(1) / (states[:, -1] - states[:, 0]).norm(dim=-1)


def assert_matches(result, states):
    angles, ratios = slow_figures(states)
    assert result.tokens == len(states) and sum(result.angle_counts) == angles.numel()
    assert result.flat_share == pytest.approx((angles < 80).double().mean().item(), abs=2e-3)
    assert result.sharp_share == pytest.approx((angles > 100).double().mean().item(), abs=2e-3)
    assert result.length_to_chord == pytest.approx(ratios.mean().item(), rel=1e-4)
    assert result.layer_angles == pytest.approx(angles.mean(0).tolist(), abs=1e-3)


def test_the_last_state_is_taken_before_the_final_norm_unless_asked(tokenizer):
    model = tiny_model(tokenizer, num_hidden_layers=3)
    after = curvature(model, CORPUS, tokenizer=tokenizer, final_norm=True, **QUICK)
    assert_matches(after, causal_states(model, tokenizer)[0])
    before = curvature(model, CORPUS, tokenizer=tokenizer, **QUICK)
    model.model.norm = torch.nn.Identity()
    states, paragraphs = causal_states(model, tokenizer)
    assert_matches(before, states)
    assert (before.last_state, after.last_state) == ("before the final norm", "after the final norm")

    lengths = states.diff(dim=1).norm(dim=-1)
    formula = (lengths.sum(1) / lengths.norm(dim=1)).mean().item()
    assert before.null_length_to_chord == pytest.approx(formula, rel=0.02)

    distances = torch.tensor([i - ids.index(p) if p else -1 for ids in paragraphs for i, p in enumerate(ids)])
    angles, ratios = slow_figures(states)
    assert before.boundary_angles[0].value == pytest.approx(angles[distances == 0].mean().item(), abs=1e-3)
    in_bin = (distances >= 4) & (distances < 8)
    assert before.boundary_ratios[4].value == pytest.approx(ratios[in_bin].mean().item(), rel=1e-4)


@pytest.mark.parametrize("family", ["bert", "distilbert", "albert"])
def test_each_of_an_encoders_windows_has_both_its_special_tokens(stock, wordpiece, family):
    model, parts = stock(family), []
    for text in CORPUS:
        ids = wordpiece(text, add_special_tokens=False)["input_ids"]
        parts += [
            states_of(model, [2, *ids[start : start + 18], 3])[1:-1] for start in range(0, len(ids), 18)
        ]
    result = curvature(model, CORPUS, tokenizer=wordpiece, context=20, **QUICK)
    assert_matches(result, torch.cat(parts))
    assert result.boundary_angles and "final norm" not in result.last_state.partition(",")[0]
    # ALBERT has one layer that it runs again and again, and gets no split of its turns.
    assert bool(result.turn_shares) == (family != "albert")


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "gemma2", "bloom", "falcon"])
def test_the_two_branches_make_up_every_turn_of_a_pre_norm_model(stock, tokenizer, family):
    shares = curvature(stock(family), CORPUS[:2], tokenizer=tokenizer, context=64, **QUICK).turn_shares
    assert shares["other"].value == pytest.approx(0, abs=1e-4)
    assert 0.02 < shares["attention"].value < 0.98


def test_attention_that_carries_no_values_turns_nothing(stock, tokenizer):
    model = stock("llama")
    torch.nn.init.zeros_(model.layers[1].self_attn.v_proj.weight)
    torch.nn.init.zeros_(model.layers[2].mlp.up_proj.weight)
    shares = curvature(model, CORPUS[:2], tokenizer=tokenizer, **QUICK).layer_turn_shares
    assert shares["attention"] == pytest.approx([0, 1], abs=1e-4)
    assert shares["feed_forward"] == pytest.approx([1, 0], abs=1e-4)


def planted_steps(model, make_step):
    for layer in model.layers:
        layer.register_forward_hook(lambda module, args, output: args[0] + make_step(args[0]))
    return model


def test_the_tests_pass_a_random_walk_and_reject_a_drift(stock, tokenizer):
    walk = curvature(planted_steps(stock("llama"), torch.randn_like), CORPUS, tokenizer=tokenizer, **QUICK)
    assert min(walk.p_values.values()) > 0.05
    assert walk.flat_share == pytest.approx(walk.null_flat_share, abs=0.03)
    model = planted_steps(stock("llama"), lambda x: torch.randn_like(x) + 0.5)
    drift = curvature(model, CORPUS, tokenizer=tokenizer, **QUICK)
    assert max(drift.p_values.values()) < 0.02
    assert drift.over_null["flat_share"].interval[0] > 0 > drift.over_null["length_to_chord"].interval[1]


def test_finding_no_flat_angle_where_chance_gives_almost_none_is_no_finding(stock, tokenizer):
    model = planted_steps(stock("llama", hidden_size=768, intermediate_size=8), torch.randn_like)
    result = curvature(model, CORPUS, tokenizer=tokenizer, **QUICK)
    assert result.flat_share == 0 < result.null_flat_share and result.p_values["flat_share"] > 0.9


def test_the_untrained_control_is_a_fresh_copy_and_disturbs_nothing(tokenizer):
    model = tiny_model(tokenizer, seed=5).train()
    state = torch.get_rng_state()
    result = curvature(model, CORPUS, tokenizer=tokenizer, untrained=True, **QUICK)
    assert torch.equal(state, torch.get_rng_state()) and model.training
    model.model.load_state_dict(dict(untrained_copy(model.model, 0).named_parameters()), strict=False)
    fresh = curvature(model, CORPUS, tokenizer=tokenizer, **QUICK)
    assert result.untrained["length_to_chord"].value == pytest.approx(fresh.length_to_chord)
    assert result.length_to_chord != pytest.approx(fresh.length_to_chord, abs=1e-4)
    assert result.over_untrained["mean_angle"].value == pytest.approx(result.mean_angle - fresh.mean_angle)


def test_steps_of_zero_length_are_counted_and_left_out(stock, tokenizer):
    model = stock("llama")

    def mute(layer):
        torch.nn.init.zeros_(layer.self_attn.o_proj.weight)
        torch.nn.init.zeros_(layer.mlp.down_proj.weight)
        return curvature(model, CORPUS, tokenizer=tokenizer, **QUICK)

    some = mute(model.layers[0])
    assert some.undefined_angles == some.tokens and some.undefined_ratios == 0
    assert some.layer_angles == [None, pytest.approx(some.mean_angle)]
    mute(model.layers[1])
    still = mute(model.layers[2])
    assert (still.flat_share, still.length_to_chord, still.null_length_to_chord) == (None, None, None)
    assert still.undefined_ratios == still.tokens and type(still).from_dict(still.to_dict()) == still


@pytest.mark.parametrize(
    ("family", "fields", "options", "message"),
    [
        ("llama", {"num_hidden_layers": 1}, {}, "two layers or more"),
        ("t5", {}, {}, "not one stack of layers"),
        ("llama", {}, {"null_draws": 0}, "null_draws is 0"),
        ("llama", {}, {"final_norm": "no"}, "Give true or false"),
    ],
)
def test_what_cannot_be_measured_says_why(stock, tokenizer, family, fields, options, message):
    with pytest.raises(ValueError, match=message):
        curvature(stock(family, **fields), CORPUS, tokenizer=tokenizer, **options, **QUICK)


def test_no_per_token_figure_outlives_its_window(stock, tokenizer, tmp_path):
    model, sizes = stock("llama"), []
    for paragraphs in (4, 40):
        folder = tmp_path / str(paragraphs)
        corpus = [prose(seed, paragraphs) for seed in range(2)]
        curvature(model, corpus, tokenizer=tokenizer, context=64, resume_dir=folder, **QUICK)
        sizes.append(next(folder.glob("*.safetensors")).stat().st_size)
    assert sizes[1] == pytest.approx(sizes[0], abs=64)


def test_the_landscape_has_the_texts_angles_and_one_pca(stock, wordpiece):
    model, text = stock("bert"), "The old birds."
    result = landscape(model, text, tokenizer=wordpiece)
    states = states_of(model, wordpiece(text)["input_ids"])[1:-1]
    assert result.tokens == ["The", "old", "bird", "s", "."]
    assert np.array(result.angles) == pytest.approx(slow_figures(states)[0].numpy(), abs=1e-3)
    left, values, _ = np.linalg.svd((states - states.mean((0, 1))).flatten(0, 1).numpy())
    assert np.abs(result.points.reshape(-1, 2)) == pytest.approx(np.abs(left[:, :2] * values[:2]), abs=1e-4)
    assert result.explained == pytest.approx(values[:2] ** 2 / (values**2).sum())
    for bad, message in (
        (" ", "Give one paragraph"),
        ("the " * 50, "Shorten it"),
        ("zzz", "no token to follow"),
    ):
        with pytest.raises(ValueError, match=message):
            landscape(model, bad, tokenizer=wordpiece)


@pytest.mark.parametrize("family", ["llama", "bert", "distilbert", "gpt2", "gpt_neox", "phi3"])
@torch.no_grad()
def test_a_heads_metric_gives_the_models_own_attention(stock, family):
    model = stock(
        family, **({"num_attention_heads": 4, "num_key_value_heads": 2} if family == "llama" else {})
    )
    model.set_attn_implementation("eager")
    result = effective_metric(model, layer=1, head=1)
    module = [m for m in model.modules() if type(m).__name__.endswith("Attention") and hasattr(m, "scaling")][
        1
    ]
    seen = []
    module.register_forward_pre_hook(
        lambda _, args, kwargs: seen.append((args[0] if args else kwargs["hidden_states"])[0]),
        with_kwargs=True,
    )
    ids = torch.arange(5, 12)[None]
    inputs = {"position_ids": 0 * ids, "attention_mask": torch.ones_like(ids)}
    attention = model(ids, **inputs, output_attentions=True).attentions[1][0, 1, -1]
    logits = seen[0][-1] @ torch.tensor(result.matrix) @ seen[0].T * module.scaling
    assert logits.softmax(-1).tolist() == pytest.approx(attention.tolist(), abs=1e-4)

    matrix = result.matrix.astype(float)
    eigenvalues, power = np.linalg.eigvalsh((matrix + matrix.T) / 2), np.linalg.svd(matrix)[1] ** 2
    assert result.symmetric_shares[1][1] == pytest.approx((eigenvalues**2).sum() / power.sum())
    assert result.positive_shares[1][1] == pytest.approx(
        (eigenvalues.clip(0) ** 2).sum() / (eigenvalues**2).sum()
    )
    assert result.effective_ranks[1][1] == pytest.approx(power.sum() ** 2 / (power**2).sum())


def test_a_metric_that_cannot_be_read_says_why(stock):
    with pytest.raises(ValueError, match="normalises its queries"):
        effective_metric(stock("qwen3"))
    with pytest.raises(ValueError, match="from 0 to 1"):
        effective_metric(stock("llama"), layer=0, head=2)
