"""Running values along rows [batch, T], which go on from a value `before` [batch, 1]."""

import numpy as np


def carry(values: np.ndarray, marked: np.ndarray, before: np.ndarray) -> np.ndarray:
    """The value at the latest marked column, or `before` until there is one."""
    latest = np.maximum.accumulate(marked * np.arange(1, marked.shape[1] + 1), axis=1)
    return np.concatenate([before, values], axis=1)[np.arange(len(marked))[:, None], latest]


def total(steps: np.ndarray, marked: np.ndarray, values: np.ndarray | int, before: np.ndarray) -> np.ndarray:
    """A running sum of `steps` that is set to `values` at marked columns."""
    sums = np.cumsum(steps, axis=1, dtype=np.int64)
    return sums + carry(values - sums, marked, before)


def previous(values: np.ndarray, before: np.ndarray) -> np.ndarray:
    return np.concatenate([before, values[:, :-1]], axis=1)
