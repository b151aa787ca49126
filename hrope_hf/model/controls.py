"""The controls' paragraph ids. Each is causal, and can go on from its values at the token before."""

from typing import NamedTuple

import numpy as np

from .running import total


class ControlInputs(NamedTuple):
    """What a control may use. Arrays are [batch, T], and those from before the first token [batch, 1]."""

    tokens: np.ndarray | None
    real: np.ndarray  # not padding
    starts: np.ndarray  # a document's first token
    seen: np.ndarray  # real tokens of the document so far, this one included
    ids_before: np.ndarray
    memory_before: np.ndarray
    mean_tokens: float
    seed: int
    salt: int | None  # set in training


def _mix(values: np.ndarray) -> np.ndarray:
    """The SplitMix64 finaliser, int64 to int64. Saved controls depend on it, so it must never change."""
    x = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (x ^ (x >> np.uint64(31))).astype(np.int64)


def random_paragraphs(row: ControlInputs) -> tuple[np.ndarray, np.ndarray]:
    """The ids, and as memory a running hash of the tokens."""
    if row.salt is not None:
        digest = _mix(_mix(np.array([[row.salt]])) + np.arange(row.seen.size).reshape(row.seen.shape))
    elif row.tokens is None:
        raise ValueError("The random control hashes the tokens in eval mode. Pass input_ids, or coordinates.")
    else:
        terms = _mix(_mix(_mix(np.array([[row.seed]])) + row.seen) + row.tokens) * row.real
        digest = total(terms, row.starts, terms, row.memory_before)
    uniform = (_mix(digest).astype(np.uint64) >> np.uint64(11)) / 2.0**53
    return total(row.real & (uniform < 1 / row.mean_tokens), row.starts, 0, row.ids_before), digest


def periodic_paragraphs(row: ControlInputs) -> tuple[np.ndarray, np.ndarray]:
    return np.floor(np.maximum(row.seen - 1, 0) / row.mean_tokens).astype(np.int64), row.seen
