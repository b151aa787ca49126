"""Seed averages, paired gaps and the spread across corpora, from results' per-document sums."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from .base import Result
from .curves import FEW_SHARED
from .depth import DepthResult
from .estimates import Estimate, describe_estimate
from .intervals import DOCUMENTS_ONLY, DRAWS, Interval, interval, uncertainty
from .seeds import Measured, Samples, as_seeds, check_comparable, check_fields
from .shuffle import ShuffleResult

DepthSeeds = DepthResult | Sequence[DepthResult]


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class GapResult(Result):
    """The paired difference a - b between two depths or two effects."""

    kind = "gap"
    interval_fields: ClassVar = {"gap": "interval"}

    gap: float | None = None
    interval: Interval | None = None
    reason: str | None = None
    uncertainty: str = DOCUMENTS_ONLY
    a: float | None = None  # each side's figure, on the displacements that both report
    b: float | None = None
    displacements: tuple[int, ...] = ()
    documents: int = 0

    @property
    def excludes_zero(self) -> bool | None:
        return Estimate(self.gap, self.interval).excludes_zero

    def describe(self) -> str:
        gap = describe_estimate(self.gap, self.interval, self.reason)
        return f"gap {gap}" if self.gap is None else f"gap={gap}, interval over {self.uncertainty}"


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SpreadResult(Result):
    """A model's range of depth across corpora, and the difference from a second model's range."""

    kind = "spread"
    interval_fields: ClassVar = {
        "spread": "interval",
        "other_spread": "other_interval",
        "difference": "difference_interval",
    }

    spread: float | None = None
    interval: Interval | None = None
    depths: dict[str, float] = field(default_factory=dict)  # by corpus
    other_spread: float | None = None
    other_interval: Interval | None = None
    other_depths: dict[str, float] = field(default_factory=dict)
    difference: float | None = None  # spread - other_spread
    difference_interval: Interval | None = None
    reason: str | None = None
    uncertainty: str = DOCUMENTS_ONLY

    def describe(self) -> str:
        text = f"spread {describe_estimate(self.spread, self.interval, self.reason)}"
        if self.difference is None:
            return text
        return f"{text}, difference {describe_estimate(self.difference, self.difference_interval)}"


def average(seeds: Sequence[Measured]) -> Measured:
    """The mean of several seeds' results, with the variance between them added to its intervals."""
    checked = as_seeds(seeds)
    return checked[0] if len(checked) == 1 else checked[0].mean_of(checked)


def compare(
    a: Measured | Sequence[Measured], b: Measured | Sequence[Measured], *, draws: int = DRAWS, seed: int = 0
) -> GapResult:
    """The gap a - b between two results of one analysis. Each side is a result, or a list of its seeds.

    Both sides must have been measured on the same documents. They share each bootstrap draw, and depths
    are taken over the displacements that all of the results report.
    """
    sides = [as_seeds(a), as_seeds(b)]
    samples = _samples(sides, draws, seed)
    if isinstance(samples, str):
        return GapResult(reason=samples)
    first, second = samples.values
    return gap_of_samples(first, second, samples.displacements, len(sides[0][0].document_keys()[0]))


def compare_shuffles(
    a: ShuffleResult | Sequence[ShuffleResult], b: ShuffleResult | Sequence[ShuffleResult]
) -> GapResult:
    """Model a's change in depth minus model b's: `compare`, for results of `paragraph_shuffle`."""
    return compare(a, b)


def _samples(models: Sequence[Sequence[Measured]], draws: int, seed: int | Sequence[int]) -> Samples | str:
    """The models' figures on shared draws, or the reason that there are none."""
    everything = [result for seeds in models for result in seeds]
    check_comparable(everything)
    for result in everything:
        if result.reason or not result.document_keys():
            return result.reason or "a result has no sums"
    return everything[0].samples_of(models, draws, seed) or FEW_SHARED


def gap_of_samples(first: np.ndarray, second: np.ndarray, ks: Sequence[int], documents: int) -> GapResult:
    """The gap between two samples [seeds, 1 + draws] that share their draws."""
    gaps = first.mean(0) - second.mean(0)
    return GapResult(
        gap=float(gaps[0]),
        interval=interval(gaps, [first[:, 0], second[:, 0]]),
        uncertainty=uncertainty(len(first), len(second)),
        a=float(first[:, 0].mean()),
        b=float(second[:, 0].mean()),
        displacements=tuple(ks),
        documents=documents,
    )


def spread(
    a: Mapping[str, DepthSeeds],
    b: Mapping[str, DepthSeeds] | None = None,
    *,
    draws: int = DRAWS,
    seed: int = 0,
) -> SpreadResult:
    """A model's range of depth across corpora, and with `b` the difference between two models' ranges.

    `a` and `b` map a corpus's name to a depth result, or to a list of its seeds. Each corpus is resampled
    by itself, and the two models share the draws and the displacements within it.
    """
    if b is not None and set(a) != set(b):
        raise ValueError(
            f"The models have different corpora, {sorted(a)} and {sorted(b)}. Give both the same."
        )
    if len(a) < 2:
        return SpreadResult(reason="a spread needs two corpora or more")
    models = [{name: as_seeds(model[name]) for name in a} for model in (a, b) if model is not None]
    everything = [result for model in models for seeds in model.values() for result in seeds]
    if not all(isinstance(result, DepthResult) for result in everything):
        raise ValueError("A spread is a range of depths. Give results of compression_depth.")
    check_fields(everything, DepthResult.definition)

    samples: list[dict[str, np.ndarray]] = [{} for _ in models]
    for index, name in enumerate(sorted(a)):
        found = _samples([model[name] for model in models], draws, (seed, index))
        if isinstance(found, str):
            return SpreadResult(reason=f"on {name}, {found}")
        for sample, values in zip(samples, found.values, strict=True):
            sample[name] = values
    return spread_of_samples(samples)


def spread_of_samples(samples: Sequence[dict[str, np.ndarray]]) -> SpreadResult:
    """The spread of one model or two, each a sample of depths [seeds, 1 + draws] for every corpus."""
    ranges, extremes, depths = zip(*(_range(sample) for sample in samples), strict=True)
    result = SpreadResult(
        spread=float(ranges[0][0]),
        interval=_range_interval(ranges[0], extremes[0]),
        depths=depths[0],
        uncertainty=uncertainty(*(len(seeds) for sample in samples for seeds in sample.values())),
    )
    if len(samples) == 1:
        return result
    return replace(
        result,
        other_spread=float(ranges[1][0]),
        other_interval=_range_interval(ranges[1], extremes[1]),
        other_depths=depths[1],
        difference=float(ranges[0][0] - ranges[1][0]),
        difference_interval=interval(ranges[0] - ranges[1], extremes[0] + extremes[1]),
    )


def _range(samples: dict[str, np.ndarray]) -> tuple[np.ndarray, list[np.ndarray], dict[str, float]]:
    """The range in each draw, the seeds of the deepest and the shallowest corpus, and each corpus's depth."""
    depths = {name: float(sample[:, 0].mean()) for name, sample in samples.items()}
    order = sorted(depths, key=depths.__getitem__)
    ranges = np.ptp([sample.mean(0) for sample in samples.values()], axis=0)
    return ranges, [samples[order[0]][:, 0], samples[order[-1]][:, 0]], depths


def _range_interval(ranges: np.ndarray, extremes: list[np.ndarray]) -> tuple[float, float]:
    low, high = interval(ranges, extremes)
    return max(low, 0.0), high
