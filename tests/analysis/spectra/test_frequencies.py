import pytest
import torch
from planted import varied_prose
from support import tiny_model

from hrope_hf import plot
from hrope_hf.analysis import compression_depth, well_by_frequency
from hrope_hf.analysis.spectra.frequencies import silencing

CORPUS = [varied_prose(seed) for seed in range(12)]
QUICK = {"context": 128, "draws": 20, "progress": False}


def test_a_pairs_part_is_the_curve_less_that_of_a_model_without_it(tokenizer, tmp_path):
    model = tiny_model(tokenizer)
    momenta = model.get_momenta()
    # With a resume folder, where the passes' saved work must not be taken for one another's.
    result = well_by_frequency(model, CORPUS, tokenizer=tokenizer, resume_dir=tmp_path, **QUICK)
    assert torch.equal(model.get_momenta(), momenta)
    assert [entry.frequency for entry in result.silenced] == pytest.approx([1, 0.1])
    assert result == well_by_frequency(model, CORPUS, tokenizer=tokenizer, resume_dir=tmp_path, **QUICK)

    whole = compression_depth(model, CORPUS, tokenizer=tokenizer, **QUICK)
    model.model.rotary_emb.momenta[0, 0] = 0
    without = compression_depth(model, CORPUS, tokenizer=tokenizer, **QUICK)
    fastest = result.silenced[0]
    assert fastest.part == pytest.approx(
        {k: whole.curve[k] - without.curve[k] for k in whole.curve}, abs=1e-6
    )
    assert max(map(abs, fastest.part.values())) > 1e-3
    assert fastest.depth_part.value == pytest.approx(whole.depth - without.depth, abs=1e-6)
    # The variants share their weights, so with every pair silent this is sent_axial.
    blind = compression_depth(tiny_model(tokenizer, "sent_axial"), CORPUS, tokenizer=tokenizer, **QUICK)
    assert result.all_silenced.curve == pytest.approx(blind.curve, abs=1e-6)
    drawn = [line.get_ydata() for line in plot(result).axes[1].lines if line.get_label() == "pair 0, 1 rad"]
    assert list(drawn[0]) == list(fastest.part.values())


def test_a_pair_without_content_has_no_part(tokenizer):
    model = tiny_model(tokenizer)
    for layer in model.model.layers:
        layer.self_attn.k_proj.weight.data[[0, 8]] = 0
    result = well_by_frequency(model, CORPUS, tokenizer=tokenizer, pairs=[0], **QUICK)
    assert set(result.silenced[0].part.values()) == {0} and any(result.all_silenced.part.values())


def test_a_learned_pair_is_silenced_and_restored_after_an_error(tokenizer):
    model = tiny_model(tokenizer, "hrope_mixed")
    momenta = model.get_momenta()
    expected = momenta.clone()
    expected[0, 5] = 0
    with pytest.raises(KeyboardInterrupt), silencing(model.model, [5]):
        assert momenta[0, 5] != 0 and torch.allclose(model.get_momenta(), expected, atol=1e-7)
        raise KeyboardInterrupt
    assert torch.equal(model.get_momenta(), momenta)


def test_what_cannot_be_silenced_says_why(stock, tokenizer):
    options = {"corpus": CORPUS[:2], "tokenizer": tokenizer, **QUICK}
    for model, pairs, message in (
        (stock("llama"), None, "only token positions"),
        (tiny_model(tokenizer, "flat"), None, "none to silence"),
        (tiny_model(tokenizer), [4], r"Choose from \[0, 1\]"),
    ):
        with pytest.raises(ValueError, match=message):
            well_by_frequency(model, pairs=pairs, **options)
    few = well_by_frequency(tiny_model(tokenizer), **options)
    assert few.silenced == [] and "10 are needed" in repr(few)
