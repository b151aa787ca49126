import pytest
import torch
from planted import eager_attention, varied_prose
from transformers import AutoModel, AutoTokenizer

from hrope_hf import convert
from hrope_hf.analysis import compare, compression_depth, mean_attention

pytestmark = pytest.mark.slow

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
CORPUS = [varied_prose(seed, words=70) for seed in range(12)]
QUICK = {"max_displacement": 3, "progress": False, "device": "cpu"}


@pytest.mark.parametrize("name", ["openai-community/gpt2", "EleutherAI/pythia-70m", SMOLLM2])
def test_probe_equals_eager_attention_on_trained_weights(name):
    model = AutoModel.from_pretrained(name, dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(name)(CORPUS[0], return_tensors="pt").input_ids
    expected = eager_attention(model, input_ids=tokens).mean((0, 2))
    torch.testing.assert_close(mean_attention(model, input_ids=tokens), expected, atol=1e-4, rtol=1e-3)


def test_hub_names_with_different_tokenizers_are_compared():
    gpt2, pythia = (
        compression_depth(name, CORPUS, **QUICK)
        for name in ("openai-community/gpt2", "EleutherAI/pythia-70m")
    )
    assert compare(gpt2, pythia).gap == pytest.approx(gpt2.depth - pythia.depth)


def test_two_untuned_conversions_of_smollm2_show_no_gap_on_the_texts_labels():
    depths = []
    for source in ("text", "random"):
        model, tokenizer = convert(SMOLLM2, corpus=CORPUS, paragraph_source=source, dtype=torch.float32)
        depths.append(compression_depth(model, CORPUS, tokenizer=tokenizer, group_by="text", **QUICK))
    gap = compare(*depths)
    assert gap.gap != 0 and max(map(abs, gap.interval)) < 0.01
