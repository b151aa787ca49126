"""Read a causal model's attention as it is computed, a block of queries at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel
from transformers.masking_utils import causal_mask_function, sdpa_mask

from hrope_hf.analysis.errors import NotApplicable, no_coordinates
from hrope_hf.core.live_models import backbone_of, evaluating

from .layers import Output

IMPLEMENTATION = "hrope_probe"
# On a CPU a block's scores should stay in cache. An accelerator prefers few, large kernels.
CPU_QUERIES = 64
ACCELERATOR_QUERIES = 512


@dataclass(frozen=True)
class Block:
    """One layer's attention from the queries at `start`... to every key up to the last of them.

    Positions count from the start of the sequence, cached tokens included. The tensors are reused after
    the observer returns, so reduce or copy them.
    """

    layer: int
    start: int
    weights: torch.Tensor  # float32 or wider [batch, heads, queries, stop]
    scores: torch.Tensor | None  # the logits, where the model lets us see them

    @property
    def stop(self) -> int:
        return self.weights.shape[-1]

    def log_weights(self, queries: slice = slice(None), keys: slice = slice(None)) -> torch.Tensor:
        """The log of part of `weights`; from the logits if possible, since sharp heads underflow."""
        weights = self.weights[:, :, queries]
        if self.scores is None:
            return weights[..., keys].log()
        scores = self.scores[:, :, queries]
        # A row's logits and log weights differ by one constant, which any key that didn't underflow reveals.
        score, weight = (
            whole.diagonal(self.start, 2, 3)[..., queries] for whole in (self.scores, self.weights)
        )
        if weight.min() < 1e-30:
            score, weight = scores.amax(-1), weights.amax(-1)
        return scores[..., keys] - (score - weight.log())[..., None]


Observer = Callable[[Block], None]


class _Pass:
    """The running sum over layers and heads of one forward pass."""

    def __init__(self, observers: Sequence[Observer], encoder_tokens: int | None = None) -> None:
        self.observers, self.encoder_tokens = observers, encoder_tokens
        self.layers = self.heads = 0
        self.total = torch.empty(0)
        self.scratch = torch.empty(0)

    def open_layer(self, like: torch.Tensor, keys: int) -> None:
        """`like` is [batch, heads, queries, anything]."""
        batch, heads, queries, _ = like.shape
        if not self.layers:
            self.total = like.new_zeros(batch, queries, keys)
        elif self.total.shape != (batch, queries, keys):
            raise ValueError(
                "This model's layers attend over different tokens, so they have no mean attention."
            )
        self.layers += 1
        self.heads += heads

    def add(self, weights: torch.Tensor, scores: torch.Tensor | None) -> None:
        queries, stop = weights.shape[-2:]
        row = stop - queries - (self.total.shape[2] - self.total.shape[1])
        self.total[:, row : row + queries, :stop] += weights.sum(1).to(self.total.device)
        for observer in self.observers:
            observer(Block(self.layers - 1, stop - queries, weights, scores))

    def buffers(self, like: torch.Tensor, size: int) -> torch.Tensor:
        """Room for a block's scores and weights, [2, size]. Fresh memory for each block is slow."""
        if self.scratch.shape[-1] < size or self.scratch.device != like.device:
            self.scratch = like.new_empty(2, size)
        return self.scratch


_CURRENT: ContextVar[_Pass] = ContextVar("attention_pass")


class AttentionProbe:
    """Runs a model's backbone and returns its mean attention. Make one with `probing`."""

    def __init__(self, backbone: PreTrainedModel, cleanup: ExitStack, causal: bool) -> None:
        self.backbone, self.causal = backbone, causal
        self._cleanup = cleanup
        self._hooked = False
        cleanup.callback(_set_backends, _backends(backbone))
        if causal and self._can_switch():
            AttentionInterface.register(IMPLEMENTATION, _attend)
            AttentionMaskInterface.register(IMPLEMENTATION, _make_mask)
            backbone.set_attn_implementation(IMPLEMENTATION)
        else:
            self._hook_eager_attention()

    def __call__(self, observers: Sequence[Observer] = (), /, **inputs: Any) -> torch.Tensor:
        """The mean over layers and heads, [batch, queries, keys]. Each observer sees every `Block`."""
        current = _Pass(observers, None if self.causal else inputs["input_ids"].shape[1])
        inputs.setdefault("use_cache", False)
        token = _CURRENT.set(current)
        try:
            self.backbone(**inputs, **({"output_attentions": True} if self._hooked else {}))
        finally:
            _CURRENT.reset(token)
        if not current.layers and not self._hooked:
            self._hook_eager_attention()
            return self(observers, **inputs)
        if not current.layers:
            raise NotApplicable(
                f"{type(self.backbone).__name__} shows no attention weights. "
                "This analysis needs a transformer with softmax attention."
            )
        if not current.total.sum().isfinite():
            raise ValueError(
                "The model's attention holds NaN. Its weights may have diverged; if it runs in half "
                'precision, try dtype="float32".'
            )
        return current.total.div_(current.heads)

    def _can_switch(self) -> bool:
        return getattr(self.backbone, "_can_set_attn_implementation", lambda: True)()

    def _hook_eager_attention(self) -> None:
        """For encoders, and models such as BLOOM that compute attention themselves. One layer is held."""
        self._hooked = True
        if self._can_switch():
            self.backbone.set_attn_implementation("eager")
        for module in self.backbone.modules():
            # GPT-Neo wraps one attention module in another, and only the inner one should count.
            if [part for part in module.modules() if type(part).__name__.endswith("Attention")] == [module]:
                self._cleanup.enter_context(module.register_forward_hook(_reduce_output, prepend=True))


@contextmanager
def probing(model: nn.Module, *, causal: bool = True) -> Iterator[AttentionProbe]:
    """Attach a probe to `model`, and put its mode, backend and hooks back afterwards, even on an error."""
    with evaluating(model), ExitStack() as cleanup:
        yield AttentionProbe(backbone_of(model), cleanup, causal)


def mean_attention(model: nn.Module, **encoding: torch.Tensor | None) -> torch.Tensor:
    """Attention averaged over layers and heads: float32 [batch, T, T], with padding's rows and columns zero.

    `encoding` is what the model's forward takes, `coordinates` included. A stock model is spared
    `paragraph_ids` and `sentence_ids`, so one `HRopeTokenizer` encoding serves both kinds.
    """
    backbone = backbone_of(model)
    if not hasattr(backbone, "get_coordinates"):
        if encoding.get("coordinates") is not None:
            raise ValueError(no_coordinates(backbone))
        encoding = {
            key: value for key, value in encoding.items() if key not in ("paragraph_ids", "sentence_ids")
        }
    tokens = encoding.get("input_ids")
    if encoding.get("inputs_embeds") is None and not (torch.is_tensor(tokens) and tokens.ndim == 2):
        raise ValueError(
            'input_ids must be a tensor [batch, T]. Call the tokenizer with return_tensors="pt".'
        )
    inputs = {
        key: value.to(backbone.device) if torch.is_tensor(value) else value for key, value in encoding.items()
    }
    with probing(model) as probe:
        mean = probe(**inputs)
    if (mask := inputs.get("attention_mask")) is not None and mask.ndim == 2:
        mean *= mask[:, -mean.shape[1] :, None].bool()
    return mean


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    is_causal: bool | None = None,
    **kwargs: object,
) -> tuple[torch.Tensor, None]:
    """Causal attention by blocks. query: [batch, heads, Q, dim]; key, value: [batch, groups, S, dim]."""
    if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        raise ValueError(_NOT_CAUSAL)
    # Someone else may run the model while it is probed, and their attention is simply not recorded.
    current = _CURRENT.get(None) or _Pass(())
    (batch, heads, queries, dim), (_, groups, keys, _) = query.shape, key.shape
    output = value.new_empty(batch, queries, heads, value.shape[-1])
    wide = torch.promote_types(query.dtype, torch.float32)
    query = query.to(wide) * (dim**-0.5 if scaling is None else scaling)
    # Each key head serves a group of query heads, which are stacked as rows, so keys are never repeated.
    key = key.to(wide).flatten(0, 1).contiguous().mT
    value = value.to(wide).flatten(0, 1).contiguous()
    current.open_layer(query, keys)

    size = min(queries, CPU_QUERIES if query.device.type == "cpu" else ACCELERATOR_QUERIES)
    future = query.new_full((size, size), -torch.inf).triu(1)
    buffers = current.buffers(query, batch * heads * size * keys)
    for first in range(0, queries, size):
        count = min(size, queries - first)
        rows, stop = slice(first, first + count), keys - queries + first + count
        scores, weights = buffers[:, : batch * heads * count * stop].unflatten(1, (batch, heads, count, stop))
        grouped = (batch * groups, heads // groups * count, -1)
        torch.bmm(query[:, :, rows].reshape(grouped), key[..., :stop], out=scores.view(grouped))
        if softcap is not None:
            scores.div_(softcap).tanh_().mul_(softcap)
        if position_bias is not None:
            scores += position_bias[..., rows, :stop]
        if attention_mask is not None:
            _apply_mask(scores, attention_mask[..., rows, :stop])
        scores[..., -count:] += future[:count, :count]
        if not current.observers and s_aux is None:
            weights = scores
        torch.softmax(scores, -1, out=weights)
        if s_aux is not None:
            # A learned sink joins the softmax, and its share goes to no token.
            weights *= (scores.logsumexp(-1, keepdim=True) - s_aux.view(-1, 1, 1)).sigmoid()
        mixed = torch.bmm(
            weights.view(grouped), value[:, :stop], out=query.new_empty(*grouped[:2], value.shape[-1])
        )
        output[:, rows] = mixed.view(batch, heads, count, -1).transpose(1, 2)
        current.add(weights, scores)
    return output, None


def _apply_mask(scores: torch.Tensor, mask: torch.Tensor) -> None:
    if mask.dtype == torch.bool:
        blocked = ~mask
    else:
        blocked = mask < torch.finfo(mask.dtype).min / 2
        scores += mask.masked_fill(blocked, 0)
    # Padding would otherwise see no key at all, and its NaN would spread through the values.
    blocked.diagonal(mask.shape[-1] - mask.shape[-2], -2, -1).fill_(False)
    scores.masked_fill_(blocked, -torch.inf)


def _make_mask(**arguments: Any) -> torch.Tensor | None:
    """No mask where attention is plainly causal, after a cached prefix too; else the usual boolean one."""
    if arguments["q_length"] + arguments.get("q_offset", 0) != arguments["kv_length"] + arguments.get(
        "kv_offset", 0
    ):
        raise ValueError("The attention probe can't read a static cache. Use a DynamicCache, or none.")
    padding = arguments.get("attention_mask")
    if arguments.get("mask_function") is causal_mask_function and (padding is None or padding.all()):
        return None
    return sdpa_mask(**arguments)


def _reduce_output(module: torch.nn.Module, args: object, output: Output) -> Output | None:
    """Add an eager layer's weights to the pass, and drop them so that the model doesn't collect them."""
    current = _CURRENT.get(None)
    parts = output if isinstance(output, tuple) else ()
    found = [part for part in parts[1:] if torch.is_tensor(part) and part.ndim == 4]
    if current is None or not found:
        return None
    queries, keys = found[-1].shape[-2:]
    wide = torch.promote_types(found[-1].dtype, torch.float32)
    is_causal = current.encoder_tokens is None
    if not is_causal and not queries == keys == current.encoder_tokens:
        return None
    current.open_layer(found[-1][..., :1].to(wide), keys)
    if is_causal and queries == keys > 1 and found[-1][:, :, -2, -2:].min() > 0:
        raise ValueError(_NOT_CAUSAL)
    size = ACCELERATOR_QUERIES if is_causal else queries
    for first in range(0, queries, size):
        last = min(first + size, queries)
        current.add(found[-1][:, :, first:last, : keys - queries + last].to(wide), None)
    return tuple(None if part is found[-1] else part for part in parts)


def _backends(model: PreTrainedModel) -> list[tuple[PreTrainedConfig, str]]:
    configs = [module.config for module in model.modules() if hasattr(module, "config")]
    return [
        (config, config._attn_implementation) for config in configs if hasattr(config, "_attn_implementation")
    ]


def _set_backends(backends: list[tuple[PreTrainedConfig, str]]) -> None:
    # Not set_attn_implementation, which may fetch kernels or refuse, and this runs while cleaning up.
    for config, name in backends:
        config._attn_implementation = name


_NOT_CAUSAL = (
    "This model's tokens attend to later ones, so it is not a causal language model. "
    "Attention analyses need a decoder such as GPT-2 or Llama."
)
