"""The least gap that some evidence would show, and the evidence that a smaller gap would take."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy import optimize, special

from .intervals import Noise, student

POWER = 0.8
MOST = 10**9  # documents or seeds
_QUANTILES = (np.arange(64) + 0.5) / 64


@dataclass(frozen=True, kw_only=True, repr=False)
class Needed:
    """What would show a gap of this size 80% of the time, at 95% confidence. Both counts are totals."""

    gap: float
    documents: int | None = None
    seeds: int | None = None  # of each model; None where one seed can't tell
    limit: Literal["documents", "seeds"] | None = None  # "seeds" where no number of documents would do
    reason: str | None = None  # why a count is missing

    def __repr__(self) -> str:
        if self.documents is None:
            return f"what a gap of {self.gap:.3g} needs can't be told: {self.reason}"
        counts = f"{self.documents:,} documents" + (f" and {self.seeds:,} seeds" if self.seeds else "")
        if self.limit is None:
            text = f"the present {counts} are enough for a gap of {self.gap:.3g}"
        else:
            text = f"a gap of {self.gap:.3g} needs about {counts}"
        if self.limit == "seeds":
            text += ": more documents alone won't do"
        return f"{text}; {self.reason}" if self.reason else text


def power(noise: Noise, gap: float) -> float:
    """How often an interval would exclude zero on the side of a true `gap`.

    The interval's width is itself an estimate, so this is the mean over the widths that might be found.
    """
    squares, total = np.zeros(1), 0.0
    for variance, freedom in noise.parts():
        found = variance * special.chdtri(freedom, _QUANTILES) / freedom
        squares = np.add.outer(squares, student(freedom) ** 2 * found).ravel()
        total += variance
    return float(special.ndtr((gap - np.sqrt(squares)) / math.sqrt(total)).mean()) if total else 1.0


def detectable(noise: Noise) -> float:
    """The gap that is shown 80% of the time."""
    half = noise.around(0)[1]
    return half * optimize.brentq(lambda x: power(noise, x * half) - POWER, 0, 4, xtol=1e-4) if half else 0.0


def needed(noise: Noise, gap: float, *, documents: int, seeds: int) -> Needed:
    """From the noise of `documents` documents, and of models that have at least `seeds` seeds each."""

    def shows(size: float, more_documents: int, more_seeds: int) -> bool:
        groups = tuple((max(count, more_seeds), variance) for count, variance in noise.seeds)
        grown = replace(noise, documents=noise.documents * more_documents / documents, seeds=groups)
        return power(grown, size) >= POWER

    # Near the least number of seeds that could do, the documents grow without bound. So leave them room.
    enough_seeds = _least(seeds, lambda n: shows(gap, documents, n) or shows(gap / math.sqrt(2), MOST, n))
    enough_documents = _least(documents, lambda n: shows(gap, n, enough_seeds))
    if max(enough_seeds, enough_documents) >= MOST:
        return Needed(gap=gap, reason="it is too small for any study to show")
    limit: Literal["documents", "seeds"] | None = None
    if not shows(gap, documents, seeds):
        limit = "documents" if shows(gap, MOST, seeds) else "seeds"
    result = Needed(gap=gap, documents=enough_documents, seeds=enough_seeds, limit=limit)
    if seeds > 1:
        return result
    reason = "one seed can't tell how much another training run would differ, so train three of each model"
    return replace(result, seeds=None, reason=reason)


def _least(start: int, is_enough: Callable[[int], bool]) -> int:
    return start + bisect_left(range(start, MOST), True, key=is_enough)
