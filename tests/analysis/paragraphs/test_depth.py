import numpy as np
import pytest
import torch
from planted import brute_force, eager_attention, varied_prose
from support import SHAPE, special_ids, tiny_model
from transformers import Gemma2Config, Gemma2Model

from hrope_hf.analysis import compare, compression_depth, estimate_depth, run_analyses
from hrope_hf.data import iter_windows, load_corpus

CORPUS = [varied_prose(seed) for seed in range(12)]
QUICK = {"context": 128, "draws": 20, "progress": False}


def eager_maps(model, tokenizer, rotation=None, grouping=None, corpus=CORPUS):
    """(document, every head's attention [layers, heads, T, T], labels) for each window."""
    for window in iter_windows(load_corpus(corpus), tokenizer, QUICK["context"]):
        ids = torch.tensor([window["input_ids"]])
        coordinates = model.get_coordinates(ids, paragraph_source=rotation)
        labels = model.get_coordinates(ids, paragraph_source=grouping)[0, :, 0].numpy()
        yield (
            window["document_id"],
            eager_attention(model, input_ids=ids, coordinates=coordinates)[:, 0].numpy(),
            labels,
        )


def reference(maps, pick=lambda heads: heads.mean((0, 1)), **options):
    return estimate_depth([(name, pick(heads), labels) for name, heads, labels in maps], draws=2, **options)


def test_a_models_curve_equals_brute_force_on_eager_attention(tokenizer):
    model = tiny_model(tokenizer)
    result = compression_depth(model, CORPUS, tokenizer=tokenizer, **QUICK)
    maps = [(name, heads.mean((0, 1)), labels) for name, heads, labels in eager_maps(model, tokenizer)]
    assert len(result.curve) >= 4 and (result.documents, result.windows) == (12, len(maps))
    assert result.curve == pytest.approx(brute_force(maps), abs=1e-5)
    assert result.floor == pytest.approx(estimate_depth(maps, draws=2).floor, abs=1e-5)


def test_rotating_and_grouping_are_kept_apart(tokenizer):
    model = tiny_model(tokenizer, "rand_axial", mean_paragraph_tokens=12)
    depths = {}
    for rotate_by, rotation in (("own", "random"), ("text", "text")):
        for group_by, grouping in (("own", "random"), ("text", "text")):
            result = compression_depth(
                model, CORPUS, tokenizer=tokenizer, rotate_by=rotate_by, group_by=group_by, **QUICK
            )
            assert result.curve == pytest.approx(
                reference(eager_maps(model, tokenizer, rotation, grouping)).curve, abs=1e-5
            )
            depths[rotate_by, group_by] = result
    assert len({result.depth for result in depths.values()}) == 4
    # The variants share their weights, so on the text's labels this is hrope_axial.
    hrope = compression_depth(tiny_model(tokenizer), CORPUS, tokenizer=tokenizer, **QUICK)
    assert compare(hrope, depths["text", "text"]).interval == (0, 0)
    suite = run_analyses(model, CORPUS, ["depth"], tokenizer=tokenizer, **QUICK).results
    assert suite == {"depth": depths["own", "own"], "depth_text": depths["own", "text"]}


def test_the_periodic_control_has_a_depth_only_on_the_texts_labels(tokenizer):
    model = tiny_model(tokenizer, "period_axial")
    results = run_analyses(model, CORPUS, ["depth"], tokenizer=tokenizer, **QUICK).results
    assert results["depth"].depth is None and "periodic" in results["depth"].reason
    assert results["depth_text"].depth is not None
    assert "periodic" in compare(results["depth_text"], results["depth"]).reason


def test_a_model_with_no_paragraph_channel_is_grouped_by_the_text(tokenizer):
    model = tiny_model(tokenizer, "flat")
    model.config.paragraph_source = "random"
    own = compression_depth(model, CORPUS, tokenizer=tokenizer, **QUICK)
    assert own.curve == pytest.approx(reference(eager_maps(model, tokenizer, "text", "text")).curve, abs=1e-5)


@pytest.mark.parametrize("baseline", ["same_paragraph", "linear"])
def test_depth_by_layer_and_head(tokenizer, baseline):
    model = tiny_model(tokenizer)
    options = {"baseline": baseline, "max_displacement": 3}
    result = compression_depth(model, CORPUS, tokenizer=tokenizer, by_head=True, **options, **QUICK)
    maps = list(eager_maps(model, tokenizer))
    heads = [[reference(maps, lambda a, at=(i, j): a[at], **options).depth for j in (0, 1)] for i in (0, 1)]
    layers = [reference(maps, lambda a, i=i: a[i].mean(0), **options).depth for i in (0, 1)]
    np.testing.assert_allclose(result.head_depths, heads, atol=1e-4)
    np.testing.assert_allclose(result.layer_depths, layers, atol=1e-4)
    assert result.depth == pytest.approx(reference(maps, **options).depth, abs=1e-5)


def test_a_sliding_window_head_is_measured_on_what_it_can_see(tokenizer):
    torch.manual_seed(0)
    model = Gemma2Model(
        Gemma2Config(**SHAPE, **special_ids(tokenizer), head_dim=16, sliding_window=30)
    ).eval()
    result = compression_depth(model, CORPUS, tokenizer=tokenizer, by_head=True, max_displacement=2, **QUICK)
    maps = [
        (
            row["document_id"],
            eager_attention(model, input_ids=torch.tensor([row["input_ids"]])),
            row["paragraph_ids"],
        )
        for row in iter_windows(load_corpus(CORPUS), tokenizer, QUICK["context"])
    ]
    sliding, full = (reference(maps, lambda a, i=i: a[i, 0, 1], max_displacement=2) for i in (0, 1))
    assert sliding.sums[0].distances.max() < 30 < full.sums[0].distances.max()
    assert [row[1] for row in result.head_depths] == pytest.approx([sliding.depth, full.depth], abs=1e-4)


def test_the_corpus_own_structure_is_used(tokenizer):
    starts = [[0, *(index + 1 for index, char in enumerate(text[:-1]) if char == ".")] for text in CORPUS]
    corpus = [{"text": text, "paragraph_starts": own} for text, own in zip(CORPUS, starts, strict=True)]
    model = tiny_model(tokenizer, bind=False, seed=0)
    result = compression_depth(model, corpus, tokenizer=tokenizer, **QUICK)
    windows = iter_windows(load_corpus(corpus), tokenizer, 128)
    labels = [np.array(window["paragraph_ids"])[1:] for window in windows]
    longest = result.sums[0].distances.max()
    assert result.pairs[1] == sum(
        (ids[d:] - ids[:-d] == 1).sum() for ids in labels for d in range(1, longest + 1)
    )


def test_tiny_data_is_not_identifiable_and_no_paragraphs_is_an_error(tokenizer):
    model = tiny_model(tokenizer)
    results = run_analyses(model, CORPUS[:2], tokenizer=tokenizer, by_head=True, **QUICK).results
    assert all("not identifiable" in repr(result) for result in results.values())
    assert results["depth"].head_depths is results["merge"].head_effects is None
    with pytest.raises(ValueError, match=r"too few paragraphs.*--rules lines"):
        compression_depth(model, [text.replace("\n\n", " ") for text in CORPUS], tokenizer=tokenizer, **QUICK)
