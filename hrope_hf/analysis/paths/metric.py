"""Each attention head's effective metric, G = W_Qᵀ W_K, read from the weights."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from hrope_hf.analysis.errors import NotApplicable
from hrope_hf.analysis.probes.layers import find_layers, find_part, require_finite, require_one_stack
from hrope_hf.analysis.registry import register_analysis
from hrope_hf.analysis.subject.subject import Subject
from hrope_hf.core.checkpoints import open_model
from hrope_hf.core.live_models import evaluating
from hrope_hf.core.options import choose_indices
from hrope_hf.core.types import Checkpoint
from hrope_hf.results.base import Result
from hrope_hf.results.estimates import HeadMap, describe_number, divide, listed, map_mean

_SEPARATE = {
    "self_attn.q_proj": "self_attn.k_proj",
    "attention.self.query": "attention.self.key",
    "attention.q_lin": "attention.k_lin",
    "attn.q_proj": "attn.k_proj",
    "attn.attention.q_proj": "attn.attention.k_proj",
}
_STACKED = ("attn.c_attn", "attn.Wqkv", "self_attn.qkv_proj")  # every query, then every key, then every value
_INTERLEAVED = ("attention.query_key_value",)  # query, key and value, head by head
_NORMS = ("self_attn.q_norm", "self_attn.q_layernorm", "self_attn.qk_norm")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class MetricResult(Result):
    """Each head's bilinear form G = W_Qᵀ W_K. The maps are [layer][head], with None where G is zero."""

    kind = "metric"

    symmetric_shares: HeadMap  # of G's squared norm: 1 for a true metric, about 1/2 for random weights
    positive_shares: HeadMap  # of the symmetric part's squared eigenvalues: 1 for a true metric
    effective_ranks: HeadMap
    matrix: np.ndarray | None = None  # float32 [width, width], of the head that was asked for

    def describe(self) -> str:
        maps = {"symmetric": self.symmetric_shares, "positive": self.positive_shares}
        return ", ".join(
            f"mean {name} share={describe_number(map_mean(heads))}" for name, heads in maps.items()
        )


def effective_metric(
    checkpoint: Checkpoint,
    *,
    layer: int | None = None,
    head: int | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> MetricResult:
    """How near each head's form x_iᵀ G x_j comes to a metric. With `layer` and `head`, also that head's G.

    x is attention's input, after the layer's norm. G leaves out biases, the logits' scale and the rotation,
    so in a rotary model it is the form between two tokens at the same coordinates.
    """
    model = open_model(checkpoint, revision=revision, trust_remote_code=trust_remote_code)
    with evaluating(model):
        return _measure(model.base_model, layer, head)


@register_analysis("metric", needs="encoder")
def measure_metric(subject: Subject, *, layer: int | None = None, head: int | None = None) -> MetricResult:
    """Each head's effective metric."""
    return _measure(subject.backbone, layer, head)


def _measure(backbone: PreTrainedModel, layer: int | None, head: int | None) -> MetricResult:
    require_one_stack(backbone)
    layers, config = find_layers(backbone), backbone.config.get_text_config()
    if not layers:
        raise _unknown(config)
    matrix = None
    if layer is not None or head is not None:
        chosen = choose_indices("layer", layer, len(layers))[0]
        column = choose_indices("head", head, config.num_attention_heads)[0]
        queries, keys = _projections(layers[chosen], config, backbone.dtype)
        matrix = (queries[column] @ keys[column].T).float().numpy()
    summaries = [_summarize(*_projections(module, config, backbone.dtype)) for module in layers]
    symmetric, positive, ranks = map(listed, np.stack(summaries, axis=1))
    return MetricResult(
        symmetric_shares=symmetric, positive_shares=positive, effective_ranks=ranks, matrix=matrix
    )


def _summarize(queries: torch.Tensor, keys: torch.Tensor) -> np.ndarray:
    """The symmetric share, positive share and effective rank of each head: [3, heads]."""
    # In an orthonormal basis of the two projections' span, G is a small matrix with the same spectrum.
    small_queries, small_keys = torch.linalg.qr(torch.cat([queries, keys], -1), mode="r").R.chunk(2, -1)
    core = (small_queries @ small_keys.mT).numpy()
    eigenvalues = np.linalg.eigvalsh((core + core.swapaxes(1, 2)) / 2)
    power, symmetric = np.linalg.svd(core, compute_uv=False) ** 2, (eigenvalues**2).sum(1)
    positive = (eigenvalues.clip(min=0) ** 2).sum(1)
    total = power.sum(1)
    return np.stack(
        [divide(symmetric, total), divide(positive, symmetric), divide(total**2, (power**2).sum(1))]
    )


def _projections(
    layer: nn.Module, config: PreTrainedConfig, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """W_Qᵀ and W_Kᵀ, float64 [heads, width, head_dim]. A key head is repeated for its query heads."""
    if find_part(layer, _NORMS) is not None:
        raise NotApplicable(
            f"A {config.model_type} model normalises its queries and keys, so a head's logit is no bilinear "
            "form and it has no one metric."
        )
    width, heads = config.hidden_size, config.num_attention_heads
    groups = getattr(config, "num_key_value_heads", None) or heads
    size = getattr(config, "head_dim", None) or width // heads

    def weights(*names: str) -> torch.Tensor | None:
        # Calling the module also takes in an adapter, and GPT-2's transposed weights.
        if (module := find_part(layer, names)) is None:
            return None
        outputs = module(torch.eye(width + 1, width, dtype=dtype, device=next(module.parameters()).device))
        require_finite(outputs)
        return outputs[:-1].cpu().double() - outputs[-1].cpu().double()

    queries, keys = weights(*_SEPARATE), weights(*_SEPARATE.values())
    if (fused := weights(*_STACKED)) is not None and fused.shape[1] == (heads + 2 * groups) * size:
        queries, keys, _ = fused.split([heads * size, groups * size, groups * size], dim=1)
    # BLOOM shares GPT-NeoX's layout. Falcon has BLOOM's name for another.
    names = (
        (*_INTERLEAVED, "self_attention.query_key_value") if config.model_type == "bloom" else _INTERLEAVED
    )
    if (fused := weights(*names)) is not None and fused.shape[1] == 3 * heads * size:
        queries, keys, _ = (part.flatten(1) for part in fused.view(width, heads, 3, size).unbind(2))
    if queries is None or keys is None or (queries.shape[1], keys.shape[1]) != (heads * size, groups * size):
        raise _unknown(config)
    keys = keys.reshape(width, groups, size).repeat_interleave(heads // groups, dim=1)
    return queries.reshape(width, heads, size).transpose(0, 1), keys.transpose(0, 1)


def _unknown(config: PreTrainedConfig) -> NotApplicable:
    return NotApplicable(
        f"The query and key weights of a {config.model_type} model are laid out in a way that isn't known "
        "here. The metric can be read from models built like BERT, GPT-2, GPT-NeoX, Llama or Phi-3."
    )
