"""The result of the paragraph shuffle, its mean over seeds, and the gap between two models' changes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from .base import Interval, Result, describe_estimate
from .comparisons import gap_of_samples
from .curves import CurveOptions
from .effects import DOCUMENTS_ONLY, GapResult
from .intervals import mean_and_interval, uncertainty

_DEFINITION = ("baseline", "min_displacement", "max_displacement", "draws", "seed")
_FEW_SHARED = "the curves have too few displacements in common. Use more documents."


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ShuffleDraws:
    """One model's curves in every bootstrap draw, which take far less room than each order's pair sums."""

    documents: np.ndarray  # as in PairSums
    displacements: tuple[int, ...]
    curves: np.ndarray  # float32 [1 + permutations, 1 + draws, displacements]; the true order is first


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ShuffleResult(Result):
    """The paired change in depth under shuffled paragraphs. Negative means that shuffling deepens it."""

    kind = "shuffle"

    change: float | None = None
    interval: Interval | None = None
    reason: str | None = None
    depth: float | None = None  # in the true order
    shuffled_depth: float | None = None  # the mean of the permutations' depths
    curve: dict[int, float] = field(default_factory=dict)
    shuffled_curve: dict[int, float] = field(default_factory=dict)
    uncertainty: str = DOCUMENTS_ONLY
    seed_changes: tuple[float, ...] = ()

    group_by: str = "own"
    baseline: str = "same_paragraph"
    min_displacement: int = 1
    max_displacement: int = 6
    permutations: int = 5
    documents: int = 0
    windows: int = 0
    shuffled_windows: int = 0  # those with two whole paragraphs or more; the rest count unchanged
    draws: int = 2000
    seed: int = 0
    samples: tuple[ShuffleDraws, ...] = ()  # one for each seed

    def describe(self) -> str:
        change = describe_estimate(self.change, self.interval, self.reason)
        if self.change is None:
            return f"change in depth {change}"
        return (
            f"change in depth={change}, from {self.depth:+.3f} to {self.shuffled_depth:+.3f}, "
            f"documents={self.documents}, interval over {self.uncertainty}"
        )


def average_shuffles(seeds: Sequence[ShuffleResult]) -> ShuffleResult:
    """The mean of several seeds' changes, with the variance between them added to the interval."""
    seeds = _as_seeds(seeds)
    if failed := [result for result in seeds if result.reason]:
        return failed[0]
    first = seeds[0]
    if not (ks := _shared_displacements(seeds)):
        return ShuffleResult(reason=_FEW_SHARED, group_by=first.group_by, documents=first.documents)
    curves = _curves(seeds, ks)
    changes = _changes(curves)
    change, bounds = mean_and_interval(changes)
    observed = curves[:, :, 0]
    return replace(
        first,
        change=change,
        interval=bounds,
        depth=float(observed[:, 0].min(-1).mean()),
        shuffled_depth=float(observed[:, 1:].min(-1).mean()),
        curve=dict(zip(ks, observed[:, 0].mean(0).tolist(), strict=True)),
        shuffled_curve=dict(zip(ks, observed[:, 1:].mean((0, 1)).tolist(), strict=True)),
        uncertainty=uncertainty(len(changes)),
        seed_changes=tuple(changes[:, 0].tolist()),
        samples=tuple(sample for result in seeds for sample in result.samples),
    )


def compare_shuffles(
    a: ShuffleResult | Sequence[ShuffleResult], b: ShuffleResult | Sequence[ShuffleResult]
) -> GapResult:
    """Model a's change in depth minus model b's. Each side is a result, or a list of its seeds.

    The two share their documents, each bootstrap draw and the displacements.
    """
    sides = _as_seeds(a), _as_seeds(b)
    everything = [*sides[0], *sides[1]]
    _check_alike(everything, _DEFINITION)
    if reasons := [result.reason for result in everything if result.reason]:
        return GapResult(reason=reasons[0])
    if not (ks := _shared_displacements(everything)):
        return GapResult(reason=_FEW_SHARED)
    first, second = (_changes(_curves(side, ks)) for side in sides)
    return gap_of_samples(first, second, ks, everything[0].documents)


def change_sample(result: ShuffleResult) -> np.ndarray:
    """The change in depth in each draw: [seeds, 1 + draws]."""
    return _changes(_curves([result], list(result.curve)))


def _curves(results: Sequence[ShuffleResult], ks: list[int]) -> np.ndarray:
    """[seeds, 1 + permutations, 1 + draws, ks]"""
    samples = [sample for result in results for sample in result.samples]
    return np.array([sample.curves[..., np.isin(sample.displacements, ks)] for sample in samples], np.float64)


def _changes(curves: np.ndarray) -> np.ndarray:
    """[seeds, 1 + draws], with the minimum taken again in each order and draw."""
    depths = curves.min(-1)
    return depths[:, 1:].mean(1) - depths[:, 0]


def _shared_displacements(results: Sequence[ShuffleResult]) -> list[int]:
    first = results[0]
    options = CurveOptions(min_displacement=first.min_displacement, max_displacement=first.max_displacement)
    reported = [sample.displacements for result in results for sample in result.samples]
    ks = [k for k in options.displacements if all(k in some for some in reported)]
    return ks if len(ks) >= options.points_needed else []


def _as_seeds(side: ShuffleResult | Sequence[ShuffleResult]) -> list[ShuffleResult]:
    seeds = list(side) if isinstance(side, Sequence) else [side]
    if not seeds or not all(isinstance(result, ShuffleResult) for result in seeds):
        raise ValueError(f"Expected a result of paragraph_shuffle, or a list of them, and got {side!r}.")
    _check_alike(seeds, (*_DEFINITION, "group_by", "permutations"))
    return seeds


def _check_alike(results: Sequence[ShuffleResult], names: tuple[str, ...]) -> None:
    measured = [result for result in results if result.samples]
    for name in names:
        if len(values := {getattr(result, name) for result in measured}) > 1:
            raise ValueError(f"These shuffles differ in {name}: {sorted(values)}. Give them one {name}.")
    if len({sample.documents.tobytes() for result in measured for sample in result.samples}) > 1:
        raise ValueError(
            "These shuffles are of different documents. Use one corpus, split, max_documents and seed."
        )
