"""Models that aren't built like Llama are measured rightly, or refused."""

import pytest
import torch
from planted import eager_attention, varied_prose
from support import prose, tiny_model
from transformers import AutoModelForCausalLM
from transformers.models.olmo import modeling_olmo

from hrope_hf import analysis
from hrope_hf.analysis.probes import attention
from hrope_hf.core.live_models import is_causal, weights_hash

QUICK = {"draws": 20, "progress": False}
CORPUS = [prose(seed, paragraphs=2) for seed in range(2)]
TOKENS = torch.randint(330, (1, 60), generator=torch.Generator().manual_seed(0))
SPARSE = {
    "num_key_value_heads": 2,
    "head_dim": 4,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 4,
    "v_head_dim": 8,
    "index_topk": 20,
    "index_head_dim": 8,
    "index_n_heads": 16,
}


def assert_equals_eager(model, tokens=TOKENS):
    expected = eager_attention(model, input_ids=tokens).mean((0, 2))
    torch.testing.assert_close(analysis.mean_attention(model, input_ids=tokens), expected)


@pytest.mark.filterwarnings("error:The fast probe")
def test_sparse_attention_equals_eager(stock):
    model = stock("deepseek_v32", **SPARSE)
    assert (eager_attention(model, input_ids=TOKENS)[..., -1, :] > 0).sum(-1).max() == 20
    assert_equals_eager(model)


@pytest.fixture
def sparse_past_30(stock, monkeypatch):
    """A model that hides far keys from its own two backends, and leaves that to any other one."""
    forward = modeling_olmo.OlmoAttention.forward

    def sparse(self, hidden_states, *args, attention_mask, **kwargs):
        if self.config._attn_implementation in ("eager", "sdpa"):
            hidden = torch.full(2 * hidden_states.shape[1:2], -torch.inf)
            attention_mask = (hidden.triu(1) + hidden.tril(-30))[None, None]
        return forward(self, hidden_states, *args, attention_mask=attention_mask, **kwargs)

    monkeypatch.setattr(modeling_olmo.OlmoAttention, "forward", sparse)
    return stock("olmo")


@pytest.mark.parametrize("room", [2**25, 0], ids=["against eager", "against fused"])
def test_attention_that_turns_sparse_past_some_length_is_caught(sparse_past_30, monkeypatch, recwarn, room):
    monkeypatch.setattr(attention, "EAGER_WEIGHTS", room)
    backends = []
    sparse_past_30.register_forward_pre_hook(
        lambda module, args: backends.append(module.config._attn_implementation)
    )
    for _ in range(2):
        analysis.mean_attention(sparse_past_30, input_ids=TOKENS[:, :30])
    probe = attention.IMPLEMENTATION
    assert backends == [probe, "eager" if room else "sdpa", probe, probe] and not recwarn
    with pytest.warns(UserWarning, match="on 60 tokens it differs"):
        assert_equals_eager(sparse_past_30)
    assert sparse_past_30.config._attn_implementation == "sdpa"


def test_phases_are_refused_where_the_probe_is_wrong(sparse_past_30, tokenizer):
    with pytest.warns(UserWarning, match="differs"), pytest.raises(ValueError, match="way of its own"):
        analysis.rotary_phases(sparse_past_30, CORPUS, tokenizer=tokenizer, context=64, **QUICK)


def test_layers_that_do_not_attend_keep_their_numbers(stock, tokenizer):
    model = stock("lfm2", layer_types=["conv", "full_attention", "conv"])
    corpus = [varied_prose(seed, words=80) for seed in range(12)]
    options = {"tokenizer": tokenizer, "context": 200, "by_head": True, "max_displacement": 2, **QUICK}
    results = analysis.run_analyses(model, corpus, ["depth", "spectrum"], **options).results
    depth, spectrum = results["depth"], results["spectrum"]
    assert depth.layer_depths == [None, pytest.approx(depth.depth, abs=1e-5), None]
    for heads in (depth.head_depths, spectrum.head_entropies):
        assert heads[0] == heads[2] == [None, None] and None not in heads[1]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("family", "fields", "adds_up"),
    [("granite", {"residual_multiplier": 0.2}, True), ("glm4", {}, False), ("olmo2", {}, True)],
)
def test_turn_shares_are_right_or_withheld(stock, tokenizer, family, fields, adds_up, dtype):
    result = analysis.curvature(stock(family, **fields), CORPUS, tokenizer=tokenizer, dtype=dtype, **QUICK)
    if adds_up:
        assert result.turn_shares["other"].value == pytest.approx(0, abs=1e-4 if dtype == "float32" else 0.01)
    else:
        assert not result.turn_shares and "don't add up" in result.turn_shares_reason and result.mean_angle


@pytest.mark.parametrize("multi_query", [False, True])
def test_a_fused_projections_layout_is_found_from_the_logits(stock, multi_query):
    model = stock("gpt_bigcode", multi_query=multi_query, num_key_value_heads=1 if multi_query else 2)
    seen = []
    model.h[1].ln_1.register_forward_hook(lambda module, args, output: seen.append(output[0]))
    expected = eager_attention(model, input_ids=TOKENS)[1, 0, 1, -1]
    matrix = torch.tensor(analysis.effective_metric(model, layer=1, head=1).matrix)
    torch.testing.assert_close((seen[0][-1] @ matrix @ seen[0].T / 4).softmax(-1), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_metric_is_given_only_where_it_makes_the_logits(stock, dtype):
    with pytest.raises(ValueError, match="are not the logits"):
        analysis.effective_metric(stock("hunyuan_v1_dense").to(dtype))
    for family in ("bloom", "falcon", "gptj", "gemma2", "bert", "openai-gpt"):
        model = stock(family, initializer_range=0.02).to(dtype)
        assert analysis.effective_metric(model).symmetric_shares[2][1] == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [0.02, 0.002])
def test_half_precision_does_not_make_an_encoder_causal(stock, tokenizer, dtype, size):
    encoder = stock("distilbert", initializer_range=size).to(dtype)
    with pytest.raises(ValueError, match="not a causal"):
        analysis.compression_depth(encoder, CORPUS, tokenizer=tokenizer, **QUICK)
    with pytest.raises(ValueError, match="not a causal"):
        analysis.mean_attention(encoder, input_ids=TOKENS)
    for family in ("gpt2", "mixtral"):
        with torch.inference_mode():
            assert is_causal(stock(family, initializer_range=size).to(dtype))
        assert is_causal(stock(family, initializer_range=size).to(dtype))


def measure_all(model, tokenizer, *more):
    names = ["curvature", "spectrum", "loss", *more]
    corpus = [prose(seed, paragraphs=4) for seed in range(2)]
    results = analysis.run_analyses(model, corpus, names, tokenizer=tokenizer, context=48, **QUICK).results
    assert not [result for result in results.values() if isinstance(result, analysis.Skipped)]
    return results


def test_llama_4_is_measured_without_its_head(stock, tokenizer):
    backbone = stock("llama4_text", intermediate_size_mlp=32, num_local_experts=2, attention_chunk_size=16)
    model = AutoModelForCausalLM.from_config(backbone.config).eval()
    assert_equals_eager(model)
    curvature = analysis.curvature(model.model, CORPUS, tokenizer=tokenizer, **QUICK)
    assert analysis.curvature(model, CORPUS, tokenizer=tokenizer, **QUICK) == curvature
    assert measure_all(model, tokenizer)["loss"].loss > 1


@pytest.mark.parametrize("variant", [None, "hrope_axial"])
def test_an_offloaded_model_gives_the_same_figures(stock, tokenizer, tmp_path, variant):
    whole = tiny_model(tokenizer) if variant else AutoModelForCausalLM.from_config(stock("llama").config)
    whole.save_pretrained(tmp_path)
    places = {"model.embed_tokens": "disk", "model.layers": "disk", "lm_head": "disk"}
    places |= {f"model.{name}": "cpu" for name in ("norm", "rotary_emb", "segmenter")[: 3 if variant else 2]}
    model = type(whole).from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "offload")
    assert model.device.type == "meta"
    more = ["metric", "edit_deflection" if variant else "phases"]
    assert measure_all(model, tokenizer, *more) == measure_all(whole, tokenizer, *more)
    assert weights_hash(model) == weights_hash(whole)
    with pytest.raises(ValueError, match="offloaded by a device_map"):
        analysis.curvature(model, CORPUS, tokenizer=tokenizer, dtype="bfloat16")
