import numpy as np
import pytest
import torch
from support import SHAPE, special_ids, tiny_model
from transformers import LlamaConfig, LlamaForCausalLM

from hrope_hf.analysis import Result, average, substitute
from hrope_hf.analysis.paragraphs import substitution
from hrope_hf.analysis.subject import token_losses
from hrope_hf.data import iter_windows

QUIET = {"context": 64, "progress": False, "draws": 200}


def reference_losses(model, tokenizer, texts):
    """From the model's own `labels=` loss, one full pass for each window and ids."""
    nats, tokens = dict.fromkeys(substitution.IDS, 0.0), 0
    for row in iter_windows([{"id": "", "text": text} for text in texts], tokenizer, 64):
        input_ids = torch.tensor([row["input_ids"]])
        true = model.get_coordinates(input_ids, paragraph_source="text")
        given = {
            name: model.get_coordinates(input_ids, paragraph_source=name) for name in ("periodic", "random")
        }
        given |= {"true": true, "constant": true * torch.tensor([0, 1, 1])}
        for ids, coordinates in given.items():
            with torch.no_grad():
                loss = model(input_ids, coordinates=coordinates, labels=input_ids).loss
            nats[ids] += loss.item() * (input_ids.numel() - 1)
        tokens += input_ids.numel() - 1
    return {ids: total / tokens for ids, total in nats.items()}


@pytest.mark.parametrize(
    ("variant", "indexing", "own"), [("hrope_axial", "running", "true"), ("rand_axial", "nested", "random")]
)
def test_losses_equal_the_models_own(tokenizer, documents, monkeypatch, variant, indexing, own):
    monkeypatch.setattr(token_losses, "ROWS_AT_ONCE", 20)
    model = tiny_model(tokenizer, variant, indexing=indexing)
    rows = []
    hook = model.lm_head.register_forward_hook(lambda module, inputs, logits: rows.append(logits.shape[1]))
    result = substitute(model, documents[:10], tokenizer=tokenizer, **QUIET)
    hook.remove()
    assert max(rows) == 20
    assert model.config.mean_paragraph_tokens == 6
    # A control keeps its own rate, and any other model gets the corpus's.
    assert (result.mean_paragraph_tokens == 6) == (own == "random")

    model.config.mean_paragraph_tokens = result.mean_paragraph_tokens
    expected = reference_losses(model, tokenizer, documents[:10])
    assert result.losses == pytest.approx(expected, abs=1e-5)
    assert result.own == own
    assert result.costs == pytest.approx({ids: expected[ids] - expected[own] for ids in expected}, abs=1e-5)
    assert len({round(loss, 4) for loss in expected.values()}) == 4
    assert Result.from_dict(result.to_dict()) == result


def test_a_model_without_the_channel_is_told_apart(tokenizer, documents):
    result = substitute(tiny_model(tokenizer, "flat"), documents[:10], tokenizer=tokenizer, **QUIET)
    assert set(result.intervals.values()) == {(0, 0)}
    assert result.uses_channel is False
    assert "no paragraph channel" in result.describe()


def planted(cost, noise, documents=30):
    """Documents whose losses differ by whole nats, and whose costs differ by `noise`."""
    rng = np.random.default_rng(0)
    counts = rng.integers(50, 500, documents)
    loss = rng.uniform(2, 8, documents)
    wobble = noise * rng.normal(size=documents)
    extra = cost + wobble - np.average(wobble, weights=counts)
    sums = {
        ids: substitution.SiteSums(
            documents=np.arange(documents), sums=(loss + extra * (ids != "true")) * counts, counts=counts
        )
        for ids in substitution.IDS
    }
    return substitution.SubstitutionResult.mean_of([substitution.SubstitutionResult(sums=(sums,))])


def test_intervals_are_paired_and_decide_the_verdict():
    used = planted(0.01, noise=0.005)
    low, high = used.intervals["constant"]
    assert 0.007 < low < 0.01 < high < 0.013
    assert used.uses_channel
    assert "doesn't use its paragraph channel: constant ids cost nothing" in planted(0.001, 0.05).describe()
    assert "doesn't use its paragraph channel: constant ids lower" in planted(-0.01, 0.005).describe()
    few = planted(0.01, noise=0.005, documents=9)
    assert (few.uses_channel, few.intervals) == (None, {})


def test_seeds_that_disagree_widen_the_interval():
    mean = average([planted(0.01, 0.005), planted(0.05, 0.005)])
    assert mean.costs["constant"] == pytest.approx(0.03)
    assert mean.uses_channel is False
    with pytest.raises(ValueError, match="different documents"):
        average([planted(0.01, 0.005), planted(0.01, 0.005, documents=20)])


def test_a_stock_model_is_pointed_to_convert(tokenizer, documents):
    stock = LlamaForCausalLM(LlamaConfig(**SHAPE, **special_ids(tokenizer)))
    with pytest.raises(ValueError, match="hrope convert"):
        substitute(stock, documents[:10], tokenizer=tokenizer, **QUIET)
