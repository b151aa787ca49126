import numpy as np
import pytest
import torch
from planted import eager_attention
from support import SHAPE, special_ids, tiny_model
from transformers import AutoConfig, AutoModelForCausalLM

from hrope_hf.analysis import Result, run_analyses, text_merge, text_split
from hrope_hf.analysis.paragraphs import text_edits

QUIET = {"progress": False, "draws": 50}
FIRST, SECOND = "The old river walks near é.", "Stone bird sees a light 語."
FAMILIES = {
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 2, "initializer_range": 0.2},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 2, "initializer_range": 0.2},
    "gemma2": {**SHAPE, "head_dim": 16, "sliding_window": 12},
}


def build(tokenizer, name):
    if name not in FAMILIES:
        return tiny_model(tokenizer, name)
    torch.manual_seed(0)
    config = AutoConfig.for_model(name, **FAMILIES[name], **special_ids(tokenizer))
    return AutoModelForCausalLM.from_config(config).eval()


def reference(model, tokenizer, head, old, new, tail):
    """The change from `tail` to `head` when the gap `old` becomes `new`, from two full eager passes."""
    logs, spelled = [], []
    for gap in (old, new):
        text = head + gap + tail
        encoded = tokenizer(text, return_offsets_mapping=True)
        logs.append(
            eager_attention(model, input_ids=torch.tensor([encoded["input_ids"]])).mean((0, 1, 2)).log()
        )
        places = {}
        for position, (start, stop) in enumerate(encoded["offset_mapping"]):
            if position and text[start:stop].strip():
                # From the start in the head and from the end in the tail, which the edit doesn't move.
                end = stop if stop <= len(head) else stop - len(text) - 1
                places.setdefault((end, text[start:stop].strip()), []).append(position)
        spelled.append(places)
    both = [(key[0], pair) for key in spelled[0] for pair in zip(spelled[0][key], spelled[1].get(key, ()))]  # noqa: B905
    changes = [
        logs[1][query[1], key[1]] - logs[0][query[0], key[0]]
        for end, query in both
        for other, key in both
        if end < 0 < other
    ]
    return np.mean(changes)


def only_effect(result):
    assert result.sites == 1
    return result.sums[0].sums.sum()


@pytest.mark.parametrize("name", [*FAMILIES, "hrope_axial", "rand_axial"])
def test_effects_equal_two_full_passes(tokenizer, name):
    model = build(tokenizer, name)
    merge = text_merge(model, [{"text": f"{FIRST}\n\n{SECOND}"}], tokenizer=tokenizer, **QUIET)
    split = text_split(model, [{"text": f"{FIRST} {SECOND}"}], tokenizer=tokenizer, **QUIET)
    expected = reference(model, tokenizer, FIRST, "\n\n", " ", SECOND)
    assert abs(expected) > 1e-3
    assert only_effect(merge) == pytest.approx(expected, abs=1e-5)
    assert only_effect(split) == pytest.approx(-expected, abs=1e-5)
    assert merge.describe().startswith("text-level paragraph merge")


@pytest.mark.parametrize(
    ("rules", "head", "gap", "new", "tail"),
    [
        ("prose", "stone river stone", " ", "\n\n", "river stone river"),
        ("lines", FIRST, " ", "\n", SECOND),
        ("code", "if stone and river:", "\n    ", "\n\n    ", "return old + bird"),
    ],
)
def test_a_split_keeps_words_and_indentation_whole(tokenizer, rules, head, gap, new, tail):
    model = build(tokenizer, "gpt2")
    split = text_split(model, [{"text": head + gap + tail}], tokenizer=tokenizer, rules=rules, **QUIET)
    assert only_effect(split) == pytest.approx(reference(model, tokenizer, head, gap, new, tail), abs=1e-5)


@pytest.mark.parametrize("name", ["gemma2", "hrope_axial"])
def test_the_cache_changes_nothing(tokenizer, documents, monkeypatch, name):
    model = build(tokenizer, name)
    assert text_edits.can_reuse_prefix(model.base_model)
    arguments = (model, documents[:10], ["text_merge", "text_split"])
    cached = run_analyses(*arguments, tokenizer=tokenizer, context=96, **QUIET).results
    monkeypatch.setattr(text_edits, "can_reuse_prefix", lambda backbone: False)
    full = run_analyses(*arguments, tokenizer=tokenizer, context=96, **QUIET).results
    for key, result in cached.items():
        assert result.sites > 20 and result.skipped["cut"] > 0
        np.testing.assert_allclose(result.sums[0].sums, full[key].sums[0].sums, atol=1e-5)
        assert Result.from_dict(result.to_dict()) == result


def test_a_boundary_that_the_text_does_not_show_is_skipped(tokenizer):
    document = {"text": f"{FIRST} {SECOND}", "paragraph_starts": [0, len(FIRST) + 1]}
    result = text_merge(build(tokenizer, "gpt2"), [document], tokenizer=tokenizer, **QUIET)
    assert (result.sites, result.skipped["unchanged"], result.effect) == (0, 1, None)
