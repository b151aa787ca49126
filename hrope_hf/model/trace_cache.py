"""Each token's trace, kept in the KV cache as one more layer.

The library then reorders, crops, copies and resets it with the keys, and no state stays on the model.
"""

import numpy as np
import torch
from transformers import Cache, DynamicLayer

from .coordinates import Trace

# Stands in every field for tokens that were rotated by explicit coordinates.
NO_TRACE = -1


class TraceLayer(DynamicLayer):
    """Keys are traces [batch, 1, T, fields]. Values are empty."""

    supports_early_init = False

    def __init__(self, is_compileable: bool) -> None:
        super().__init__()
        # It is used only outside compiled code, so it may grow even in a static cache, and must not
        # demote one.
        self.is_compileable = is_compileable


def cached_length(cache: Cache | None) -> int:
    """The number of tokens in a cache, after checking that it is a kind that can hold traces."""
    if cache is None:
        return 0
    if not isinstance(cache, Cache) or cache.offloading:
        raise ValueError(
            f"hRoPE keeps each token's structure in the cache, which this {type(cache).__name__} can't hold. "
            "Use a DynamicCache or a StaticCache, without paging or offloading."
        )
    return int(cache.get_seq_length())


def last_trace(cache: Cache | None, layers: int) -> Trace | None:
    """The trace [batch, 1] of the newest cached token, or None if the cache is empty."""
    length = cached_length(cache)
    if cache is None or length == 0:
        return None
    if len(cache.layers) > layers and cache.layers[layers].get_seq_length() == length:
        fields = cache.layers[layers].keys[:, 0, -1].cpu().numpy()
        trace = Trace(*fields.T[..., None])
        if (trace.seen != NO_TRACE).all():
            return trace
    raise ValueError(
        "The cache holds tokens whose paragraphs and sentences it doesn't know: it was filled by another "
        "model, rebuilt from its keys, or filled under explicit coordinates. Start from an empty cache, or "
        "pass `coordinates` for the new tokens."
    )


@torch.compiler.disable
def append_trace(cache: Cache, layers: int, trace: Trace | None, hidden_states: torch.Tensor) -> None:
    """Record the tokens that the decoder has just added to the cache."""
    if len(cache.layers) == layers:
        cache.layers.append(TraceLayer(cache.is_compileable))
    if len(cache.layers) <= layers:
        return  # The decoder didn't use this cache, as under gradient checkpointing.
    if trace is None:
        fields = np.full((*hidden_states.shape[:2], len(Trace._fields)), NO_TRACE, dtype=np.int64)
    else:
        fields = np.stack(trace, axis=-1)
    keys = torch.from_numpy(fields).to(hidden_states.device)[:, None]
    cache.layers[layers].update(keys, keys[..., :0])
