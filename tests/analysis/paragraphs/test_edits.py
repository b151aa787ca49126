import json

import numpy as np
import pytest
import torch
from planted import eager_attention
from support import prose, special_ids, tiny_model
from transformers import AutoConfig, AutoModelForCausalLM

from hrope_hf import convert
from hrope_hf.analysis import Intervention, Skipped, fake_merge, fake_split, run_analyses
from hrope_hf.analysis.paragraphs.sites import Site, find_sites

CORPUS = [prose(seed, paragraphs=3) for seed in range(11)]
QUICK = {"draws": 20, "progress": False}


def coordinates(*columns):
    return torch.tensor([*columns, list(range(len(columns[0])))]).T


def slow_effects(model, tokenizer, edit, column=0):
    """One whole eager pass for each site of each (uncut) document: the mean effects, and those by head."""
    effects, by_head = [], []
    for text in CORPUS:
        encoding = tokenizer(text + tokenizer.eos_token, return_tensors="pt")
        tokens, paragraphs, sentences = (
            encoding[name][0] for name in ("input_ids", "paragraph_ids", "sentence_ids")
        )
        original = model.get_coordinates(**encoding)
        before = eager_attention(model, input_ids=tokens[None], coordinates=original)[:, 0].double()
        labels = sentences if column else original[0, :, 0]
        units = [torch.where(labels == label)[0].tolist() for label in labels.unique()]
        for earlier, later in zip(units, [*units[1:], []], strict=True):
            if edit == "split":
                starts = [i for i in earlier[1:] if sentences[i] != sentences[i - 1]]
                middle = earlier[0] + len(earlier) / 2
                at = min(starts, key=lambda i: abs(i - middle)) if starts else int(middle)
                earlier, later = [i for i in earlier if i < at], [i for i in earlier if i >= at]
            if min(len(earlier), len(later)) < 4 or (
                column and paragraphs[earlier[0]] != paragraphs[later[0]]
            ):
                continue
            edited = original.clone()
            edited[0, later[0] :, column] += 1 if edit == "split" else -1
            after = eager_attention(model, input_ids=tokens[None], coordinates=edited)[:, 0].double()
            a, b = (weights[:, :, later][..., [j for j in earlier if j]] for weights in (after, before))
            effects.append((a.mean((0, 1)) / b.mean((0, 1))).log().nanmean().item())
            by_head.append((a / b).log().nanmean((2, 3)).numpy())
    return effects, np.mean(by_head, axis=0)


@pytest.mark.parametrize(
    ("variant", "indexing", "level"),
    [
        ("hrope_axial", "running", "paragraph"),
        ("hrope_mixed", "nested", "paragraph"),
        ("rand_axial", "running", "paragraph"),
        ("hrope_axial", "nested", "sentence"),
    ],
)
def test_cached_edits_equal_one_full_pass_each(tokenizer, variant, indexing, level):
    model = tiny_model(tokenizer, variant, indexing=indexing, mean_paragraph_tokens=9)
    options = {edit: {"level": level} for edit in ("merge", "split")}
    results = run_analyses(
        model, CORPUS, list(options), options=options, tokenizer=tokenizer, by_head=True, **QUICK
    )
    for edit, result in results.results.items():
        effects, by_head = slow_effects(model, tokenizer, edit, column=int(level == "sentence"))
        assert result.sites == len(effects) and abs(result.effect) > 1e-3
        assert result.effect == pytest.approx(np.mean(effects), abs=1e-5)
        np.testing.assert_allclose(result.head_effects, by_head, atol=1e-4)


def test_edits_work_past_a_sliding_window(tokenizer):
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        "mistral",
        **shape,
        **special_ids(tokenizer),
        num_key_value_heads=1,
        head_dim=16,
        sliding_window=12,
        initializer_range=0.2,
    )
    model, _ = convert(AutoModelForCausalLM.from_config(config), tokenizer=tokenizer, mode="exact")
    torch.nn.init.normal_(model.model.rotary_emb.momenta_bias, std=0.2)
    result = fake_merge(model, CORPUS, tokenizer=tokenizer, by_head=True, **QUICK)
    effects, by_head = slow_effects(model.eval(), tokenizer, "merge")
    assert result.effect == pytest.approx(np.mean(effects), abs=1e-5)
    np.testing.assert_allclose(result.head_effects, by_head, atol=1e-4)


@pytest.mark.parametrize("variant", ["flat", "sent_axial", "nope"])
def test_a_paragraph_blind_model_gives_exactly_zero(tokenizer, variant):
    model = tiny_model(tokenizer, variant)
    result = fake_split(model, CORPUS, tokenizer=tokenizer, **QUICK)
    assert result.sites > 10 and (result.effect, result.interval) == (0, (0, 0))
    assert set(slow_effects(model, tokenizer, "split")[0]) == {0}


def test_cut_paragraphs_and_short_sides_are_skipped_and_counted():
    labels = np.repeat(np.arange(6), [9, 8, 10, 3, 12, 9])
    merges = find_sites("merge", labels, first_cut=True, last_cut=False)
    assert merges.usable == [Site(9, 17, 27), Site(30, 42, 51)]
    assert merges.skipped == {"cut": 1, "short": 2}
    sentences = np.searchsorted([9, 17, 19, 27, 30, 32, 37, 41, 42], np.arange(51), side="right")
    splits = find_sites("split", labels, first_cut=False, last_cut=True, inner=sentences)
    assert splits.usable == [Site(0, 4, 9), Site(9, 13, 17), Site(30, 37, 42)]
    assert splits.skipped == {"cut": 1, "short": 2}


def test_windows_cut_paragraphs(tokenizer):
    corpus = [prose(seed, paragraphs=8) for seed in range(12)]
    whole, cut = (
        fake_merge(tiny_model(tokenizer, "flat"), corpus, tokenizer=tokenizer, context=context, **QUICK)
        for context in (512, 64)
    )
    assert (whole.sites + whole.skipped["short"], whole.skipped["cut"]) == (12 * 7, 0)
    assert cut.skipped["cut"] >= 12 and cut.sites + sum(cut.skipped.values()) <= 12 * 7


def test_a_stock_model_is_pointed_to_convert(tokenizer):
    config = AutoConfig.for_model("gpt2", n_embd=16, n_layer=1, n_head=2, **special_ids(tokenizer))
    model = AutoModelForCausalLM.from_config(config)
    with pytest.raises(ValueError, match="hrope convert"):
        fake_merge(model, CORPUS, tokenizer=tokenizer, **QUICK)
    results = run_analyses(model, CORPUS, tokenizer=tokenizer, **QUICK).results
    assert isinstance(results["split"], Skipped) and results["depth"].documents == 11


def test_interventions_compose_and_survive_json():
    original = coordinates([0, 0, 1, 1, 1, 2, 2], [0, 0, 1, 2, 2, 3, 3])
    kept = original.clone()
    both = (
        Intervention.merge(np.int64(2))
        + Intervention.split(4)
        + Intervention.merge(3, level="sentence", stop=5)
    )
    both = Intervention.from_dict(json.loads(json.dumps(both.to_dict())))
    assert torch.equal(both.apply(original), coordinates([0, 0, 0, 0, 1, 2, 2], [0, 0, 1, 1, 1, 3, 3]))
    moved = Intervention.relabel(2, 4, to=7) + Intervention.shift(3, by=-1)
    assert moved.apply(original.expand(2, -1, -1))[1, :, 0].tolist() == [0, 0, 7, 6, 0, 1, 1]
    assert torch.equal((Intervention.split(1) + Intervention.merge(1)).apply(original), kept)
    assert torch.equal(original, kept)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Intervention.merge(1), "No paragraph begins"),
        (lambda: Intervention.split(2), "already begins"),
        (lambda: Intervention.split(0), "1 <= start"),
        (lambda: Intervention.relabel(2, 9, to=0), "past the 4 tokens"),
        (lambda: Intervention.shift(1.5, by=1), "whole number"),
        (lambda: Intervention.merge(2, level="word"), "Unknown level"),
        (lambda: Intervention.from_dict({"steps": [{"action": "merge"}]}), "not a saved"),
    ],
)
def test_impossible_interventions_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make().apply(coordinates([0, 0, 1, 1], [0, 0, 1, 1]))
