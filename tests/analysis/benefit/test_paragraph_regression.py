from contextlib import nullcontext

import numpy as np
import pytest
import torch
from support import prose, tiny_model

from hrope_hf.analysis import Result, compression_depth, paragraph_regression
from hrope_hf.analysis.benefit import paragraph_regression as module

QUIET = {"progress": False, "draws": 20}


def embed(texts):
    """Paragraphs are alike where their first letters are near in the alphabet."""
    angles = np.array([ord(text[0]) / 8 for text in texts])
    return np.column_stack([np.cos(angles), np.sin(angles)])


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setattr(module, "Embedder", lambda name, device: embed)


def test_a_planted_slope_is_found_under_a_decay_with_distance(tokenizer, documents, stand_in, monkeypatch):
    def attention(input_ids, coordinates):
        ids = coordinates[0, :, 0].long().numpy()
        vectors = embed([tokenizer.decode(input_ids[0, ids == n]).strip() for n in range(ids[-1] + 1)])[ids]
        distance = np.subtract.outer(*[np.arange(len(ids))] * 2)
        y = -0.05 * distance + (np.subtract.outer(ids, ids) == 1) * (0.2 * vectors @ vectors.T - 0.5)
        return torch.tensor(np.tril(np.exp(y))[None], dtype=torch.float32)

    monkeypatch.setattr(module, "probing", lambda model: nullcontext(attention))
    result = paragraph_regression(tiny_model(tokenizer), documents[:12], tokenizer=tokenizer, **QUIET)
    firsts = [[ord(part[0]) / 8 for part in text.split("\n\n")] for text in documents[:12]]
    coherence, slope = np.cos(np.diff(firsts)), result.slopes["coherence"]
    assert (result.paragraph_pairs, result.documents) == (60, 12)
    # Coherence is all there is to the contrast. Weighing by pairs moves its deviation a little.
    assert slope.interval == pytest.approx([result.contrast_deviation] * 2, abs=1e-5)
    assert slope.value == pytest.approx(0.2 * coherence.std(), rel=0.15)
    assert [result.slopes[name].value for name in module.PREDICTORS[1:]] == pytest.approx([0] * 3, abs=1e-5)
    assert Result.from_dict(result.to_dict()) == result


def test_the_mean_contrast_is_the_curve_at_one_paragraph(tokenizer, documents, stand_in):
    given = tiny_model(tokenizer), documents[:12]
    result = paragraph_regression(*given, tokenizer=tokenizer, **QUIET)
    assert result.mean_contrast == pytest.approx(
        compression_depth(*given, tokenizer=tokenizer, **QUIET).curve[1], abs=1e-5
    )


def test_too_few_whole_paragraphs_are_explained(tokenizer, stand_in):
    with pytest.raises(ValueError, match="too few for a regression"):
        paragraph_regression(tiny_model(tokenizer), [prose(0)], tokenizer=tokenizer, context=32, **QUIET)


def test_a_missing_embedding_model_is_named(tokenizer, documents, tmp_path):
    with pytest.raises(ValueError, match="absent"):
        paragraph_regression(
            tiny_model(tokenizer), documents, tokenizer=tokenizer, embedding_model=tmp_path / "absent"
        )
