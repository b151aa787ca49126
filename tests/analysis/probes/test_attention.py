import pytest
import torch
from planted import eager_attention, varied_prose
from support import tiny_model
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, DynamicCache

from hrope_hf.analysis import mean_attention
from hrope_hf.analysis.probes import blocks
from hrope_hf.analysis.probes.attention import probing

SHAPE = {
    "vocab_size": 330,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
GROUPED = {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 8}
FAMILIES = {
    "llama": GROUPED,
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {"intermediate_size": 32},
    "qwen2": GROUPED,
    "qwen3": GROUPED,
    "mistral": {**GROUPED, "sliding_window": 40},
    "gemma": GROUPED,
    "gemma2": {**GROUPED, "sliding_window": 40, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 2},
    "gemma3_text": {**GROUPED, "sliding_window": 40},
    "gpt_oss": {**GROUPED, "sliding_window": 40, "num_local_experts": 2, "num_experts_per_tok": 1},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 32},
    "falcon": {},
    "bloom": {},
    "mpt": {},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 40},
}
FALLBACK = ("bloom", "mpt", "gpt_neo")
TOKENS = torch.randint(330, (2, 150), generator=torch.Generator().manual_seed(0))


def stock(family):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SHAPE, **FAMILIES[family])).eval()


def state_of(model):
    hooks = [
        (module.training, len(module._forward_hooks), len(module._forward_pre_hooks))
        for module in model.modules()
    ]
    return hooks, model.config._attn_implementation, model.config.to_dict(), torch.is_grad_enabled()


@pytest.mark.parametrize("family", FAMILIES)
def test_probe_equals_eager_attention(family):
    model = stock(family)
    padding = torch.ones_like(TOKENS)
    padding[0, :70] = padding[1, -9:] = 0
    for mask in (torch.ones_like(TOKENS), padding):
        expected = (
            eager_attention(model, input_ids=TOKENS, attention_mask=mask).mean((0, 2)) * mask[..., None]
        )
        actual = mean_attention(model, input_ids=TOKENS, attention_mask=mask)
        torch.testing.assert_close(actual, expected, atol=2e-6, rtol=1e-4)
    with probing(model) as probe:
        probe(input_ids=TOKENS[:, :4])
        assert probe.is_eager == (family in FALLBACK)


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "bloom"])
def test_observers_see_every_head(family):
    model = stock(family)
    logs = torch.full((2, 2, 4, 150, 150), -torch.inf)

    def observe(block):
        logs[block.layer, :, :, block.start : block.stop, : block.stop] = block.log_weights()

    with probing(model) as probe:
        probe([observe], input_ids=TOKENS)
    torch.testing.assert_close(logs.exp(), eager_attention(model, input_ids=TOKENS), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("groups", [2, 4, 8])
def test_a_long_window_goes_a_few_heads_at_a_time(monkeypatch, groups):
    monkeypatch.setattr(blocks, "LONG", 100)
    monkeypatch.setitem(SHAPE, "num_attention_heads", 8)
    monkeypatch.setitem(GROUPED, "num_key_value_heads", groups)
    model = stock("llama")
    expected = eager_attention(model, input_ids=TOKENS).mean((0, 2))
    torch.testing.assert_close(mean_attention(model, input_ids=TOKENS), expected)


def test_a_sharp_heads_logs_do_not_underflow():
    model = stock("llama")
    model.model.layers[0].self_attn.q_proj.weight.data *= 100
    seen = []
    with probing(model) as probe:
        probe(
            [lambda block: seen.append((block.weights[..., -1, :].min(), block.log_weights()[..., -1, :]))],
            input_ids=TOKENS,
        )
    assert seen[0][0] == 0
    assert seen[0][1].isfinite().all() and seen[0][1].min() < -110


def test_an_additive_mask_is_honoured():
    model = stock("llama")
    bias = torch.randn(2, 1, 150, 150) + torch.full((150, 150), torch.finfo().min).triu(1)
    expected = eager_attention(model, input_ids=TOKENS, attention_mask=bias).mean((0, 2))
    torch.testing.assert_close(mean_attention(model, input_ids=TOKENS, attention_mask=bias), expected)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_cached_prefix_gives_the_last_rows(family):
    model, cache = stock(family), DynamicCache()
    with probing(model) as probe:
        whole = probe(input_ids=TOKENS)
        probe(input_ids=TOKENS[:, :70], cache=cache, use_cache=True)
        torch.testing.assert_close(
            probe(input_ids=TOKENS[:, 70:], cache=cache, use_cache=True), whole[:, 70:]
        )


def test_one_encoding_serves_hrope_and_stock_models(tokenizer):
    encoding = tokenizer(varied_prose(0), return_tensors="pt")
    model = tiny_model(tokenizer)
    torch.testing.assert_close(
        mean_attention(model, **encoding), eager_attention(model, **encoding).mean((0, 2))
    )
    llama = stock("llama")
    assert torch.equal(
        mean_attention(llama, **encoding), mean_attention(llama.model, input_ids=encoding.input_ids)
    )
    with pytest.raises(ValueError, match="hrope convert"):
        mean_attention(llama, input_ids=encoding.input_ids, coordinates=model.get_coordinates(**encoding))
    with pytest.raises(ValueError, match="return_tensors"):
        mean_attention(model, **tokenizer("A river."))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_summed_in_float32(dtype):
    model = stock("gpt2")
    exact = mean_attention(model, input_ids=TOKENS)
    half = mean_attention(model.to(dtype), input_ids=TOKENS)
    assert half.dtype == torch.float32
    torch.testing.assert_close(half.sum(-1), torch.ones(2, 150))
    torch.testing.assert_close(half, exact, atol=0.02, rtol=0)


@pytest.mark.parametrize("family", ["gpt2", "bloom"])
def test_a_live_model_is_left_as_found_even_after_an_error(family):
    model = stock(family)
    expected = mean_attention(model, input_ids=TOKENS)
    model.train().transformer.h[0].eval()
    before = state_of(model)
    assert torch.equal(mean_attention(model, input_ids=TOKENS), expected), "dropout should be off"
    assert state_of(model) == before
    with pytest.raises(IndexError):
        mean_attention(model, input_ids=TOKENS + 330)
    assert state_of(model) == before


def test_models_that_cannot_be_read_get_a_message():
    bert = AutoModel.from_config(AutoConfig.for_model("bert", **SHAPE, intermediate_size=32))
    with pytest.raises(ValueError, match="not a causal"):
        mean_attention(bert, input_ids=TOKENS)
    mamba = AutoModel.from_config(
        AutoConfig.for_model("mamba", vocab_size=330, hidden_size=16, num_hidden_layers=1)
    )
    with pytest.raises(ValueError, match="no attention weights"):
        mean_attention(mamba, input_ids=TOKENS[:, :5])
    broken = stock("llama")
    broken.model.layers[0].self_attn.k_proj.weight.data[0] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        mean_attention(broken, input_ids=TOKENS)
