"""Tiny stock models, and a WordPiece tokenizer for the encoders."""

import pytest
import torch
from support import SHAPE, prose, special_ids
from transformers import AutoConfig, AutoModel, BertTokenizer

_SIZES = {name: SHAPE[name] for name in ("hidden_size", "num_attention_heads", "initializer_range")}
_FAMILIES = {
    "bert": {"intermediate_size": 48, "max_position_embeddings": 48},
    "distilbert": {"hidden_dim": 48},
    "albert": {"intermediate_size": 48, "embedding_size": 8},
    "gpt2": {},
    "openai-gpt": {},
    "bloom": {},
    "falcon": {},
    "gptj": {"rotary_dim": 8},
    "gpt_neox": {"intermediate_size": 48, "rotary_pct": 0.5},
    "t5": {"d_ff": 48, "d_kv": 16},
}


@pytest.fixture(scope="session")
def wordpiece():
    words = sorted(set(prose(0, paragraphs=40).lower().replace(".", "").split()))
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", "##s", *words]
    return BertTokenizer(vocab={piece: index for index, piece in enumerate(pieces)})


@pytest.fixture(scope="session")
def stock(tokenizer):
    """Makes a random backbone of three layers from a model type's name."""

    def make(family, **fields):
        torch.manual_seed(0)
        like_llama = {**SHAPE, "head_dim": 16}
        shape = {**_SIZES, **_FAMILIES.get(family, like_llama), "num_hidden_layers": 3}
        config = AutoConfig.for_model(family, **{**shape, **special_ids(tokenizer), **fields})
        return AutoModel.from_config(config).eval()

    return make
