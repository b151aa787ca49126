"""Intervals from a bootstrap of whole documents, widened by the variance between seeds.

A *sample* is an array [seeds, 1 + draws, ...]: a figure on all the documents, and then in each draw.
"""

from collections.abc import Sequence

import numpy as np
from scipy import special

Interval = tuple[float, float]

DOCUMENTS_ONLY = "documents only"
DOCUMENTS_AND_SEEDS = "documents and seeds"
LEVEL = 0.95
DRAWS = 2000
MIN_DOCUMENTS = 10
# Differences below this are rounding in float32 sums, and support no claim.
ROUNDING = 1e-5


def draw_weights(documents: int, draws: int, seed: int | Sequence[int]) -> np.ndarray:
    """How often each document is counted: float32 [1 + draws, documents], the first row all ones."""
    if draws < 2:
        raise ValueError(f"draws is {draws}, too few for an interval. The usual number is {DRAWS}.")
    weights = np.ones((1 + draws, documents), np.float32)
    generator = np.random.default_rng(seed)
    for row in weights[1:] if documents else ():
        row[:] = np.bincount(generator.integers(documents, size=documents), minlength=documents)
    return weights


def interval(values: np.ndarray, seeds: Sequence[np.ndarray] = ()) -> Interval:
    """The percentile interval of `values` [1 + draws].

    `seeds` has, for each mean over seeds that went into the figure, the seeds' own values.
    """
    low, high = np.quantile(values[1:], [(1 - LEVEL) / 2, (1 + LEVEL) / 2])
    if any(len(group) > 1 for group in seeds):
        normal = special.ndtri((1 + LEVEL) / 2)
        variance, critical = _seed_variance(values[1:].var(), seeds, normal)
        errors = np.maximum([values[0] - low, high - values[0]], 0) / normal
        below, above = critical * np.sqrt(errors**2 + variance)
        low, high = values[0] - below, values[0] + above
    return float(low), float(high)


def mean_and_interval(sample: np.ndarray) -> tuple[float, Interval]:
    """The mean over seeds of a sample [seeds, 1 + draws], and its interval."""
    return float(sample[:, 0].mean()), interval(sample.mean(0), [sample[:, 0]])


def simultaneous_band(sample: np.ndarray) -> list[Interval]:
    """Intervals that hold together for all the points of a sample [seeds, 1 + draws, points]."""
    values = sample.mean(0)
    errors = values[1:].std(0)
    worst = (np.abs(values[1:] - values[0]) / np.maximum(errors, 1e-12)).max(1)
    normal = float(np.quantile(worst, LEVEL))
    band = []
    for point, (centre, error) in enumerate(zip(values[0], errors, strict=True)):
        variance, critical = 0.0, normal
        if len(sample) > 1:
            # The documents may not vary at all, and a band is never narrower than one interval.
            bounded = float(np.clip(normal, special.ndtri((1 + LEVEL) / 2), 5))
            variance, critical = _seed_variance(error**2, [sample[:, 0, point]], bounded)
        half = critical * np.sqrt(error**2 + variance)
        band.append((float(centre - half), float(centre + half)))
    return band


def uncertainty(*seeds: int) -> str:
    """What an interval accounts for, given the number of seeds of each model behind it."""
    if min(seeds) > 1:
        return DOCUMENTS_AND_SEEDS
    return DOCUMENTS_ONLY if max(seeds) == 1 else "documents, and the seeds of some models"


def _seed_variance(documents: float, seeds: Sequence[np.ndarray], normal: float) -> tuple[float, float]:
    """The variance that seeds add, and the t value that replaces `normal` since seeds are few (Welch)."""
    parts = [(group.var(ddof=1) / len(group), len(group) - 1) for group in seeds if len(group) > 1]
    variance = sum(part for part, _ in parts)
    if variance < 1e-30:
        return 0.0, normal
    freedom = (documents + variance) ** 2 / sum(part**2 / degrees for part, degrees in parts)
    return variance, float(special.stdtrit(min(freedom, 1e6), special.ndtr(normal)))
