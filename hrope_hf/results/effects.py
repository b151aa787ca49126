"""The results of the paragraph analyses. docs/methods.md defines each figure.

Intervals are at 95%. A figure that the data can't support is `None`, and a `reason` says why.
"""

from dataclasses import dataclass, field

import numpy as np

from .base import Interval, Result, describe_estimate

DOCUMENTS_ONLY = "documents only"
DOCUMENTS_AND_SEEDS = "documents and seeds"

# [layer][head]; None where that head's figure is not identifiable.
HeadMap = list[list[float | None]]


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class PairSums:
    """One model's log attention y, summed by document, displacement k and eligible distance d."""

    documents: np.ndarray  # int64 [documents], ascending: a hash of each document, never its name or text
    distances: np.ndarray  # int64 [distances]: the eligible d
    sums: np.ndarray  # float32 [documents, K + 2, distances]: k = 0...K, then every larger k together
    counts: np.ndarray  # int32, of the same shape: the number of pairs
    moments: np.ndarray  # float64 [documents, 5]: sums of 1, d, d*d, y and d*y over all pairs


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SiteSums:
    """One model's effects, summed over the edited sites of each document."""

    documents: np.ndarray  # as in PairSums
    sums: np.ndarray  # float64 [documents]
    counts: np.ndarray  # int64 [documents]: the number of sites


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class DepthResult(Result):
    """The compression curve U(k), its depth and its checks, for one model or averaged over seeds."""

    kind = "depth"

    curve: dict[int, float] = field(default_factory=dict)  # only the k that rest on enough data
    band: dict[int, Interval] = field(default_factory=dict)  # holds for all k at once
    pairs: dict[int, int] = field(default_factory=dict)  # behind each k in range, reported or not
    depth: float | None = None
    depth_at: int | None = None
    interval: Interval | None = None
    reason: str | None = None
    has_compression: bool | None = None  # the band lies below zero at some k
    uncertainty: str = DOCUMENTS_ONLY
    seed_depths: tuple[float, ...] = ()

    baseline: str = "same_paragraph"
    baseline_depths: dict[str, float | None] = field(default_factory=dict)
    baseline_intervals: dict[str, Interval | None] = field(default_factory=dict)

    vertex_depth: float | None = None
    vertex_at: float | None = None
    vertex_interval: Interval | None = None
    vertex_reason: str | None = None

    matched_curve: dict[int, float] = field(default_factory=dict)
    matched_band: dict[int, Interval] = field(default_factory=dict)
    rebound: float | None = None  # the rise of the matched curve after an inner minimum
    rebound_interval: Interval | None = None
    has_well: bool | None = None
    well_reason: str | None = None  # why has_well is False or None

    floor: dict[int, float] = field(default_factory=dict)  # the curve that position alone would give
    floor_depth: float | None = None

    rotate_by: str = "own"
    group_by: str = "own"
    min_displacement: int = 1
    max_displacement: int = 6
    documents: int = 0
    windows: int = 0
    draws: int = 2000
    seed: int = 0

    head_depths: HeadMap | None = None  # only with by_head=True; pooled over documents
    layer_depths: list[float | None] | None = None
    sums: tuple[PairSums, ...] = ()  # one for each seed

    def describe(self) -> str:
        depth = describe_estimate(self.depth, self.interval, self.reason)
        if self.depth is None:
            return f"depth {depth}"
        return (
            f"depth={depth} at k={self.depth_at}, has_well={self.has_well}, "
            f"floor={describe_estimate(self.floor_depth, None)}, documents={self.documents}, "
            f"interval over {self.uncertainty}"
        )


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class EditResult(Result):
    """The mean change in log attention under a merge or split. Positive means more attention."""

    kind = "edit"

    edit: str  # "merge" or "split"
    level: str = "paragraph"
    method: str = "coordinates"  # or "text", where the tokens change as well
    effect: float | None = None
    interval: Interval | None = None
    reason: str | None = None
    uncertainty: str = DOCUMENTS_ONLY
    seed_effects: tuple[float, ...] = ()
    sites: int = 0
    skipped: dict[str, int] = field(default_factory=dict)  # sites left out, by cause
    documents: int = 0  # those with a site
    draws: int = 2000
    seed: int = 0
    head_effects: HeadMap | None = None
    layer_effects: list[float | None] | None = None
    sums: tuple[SiteSums, ...] = ()

    def describe(self) -> str:
        effect = describe_estimate(self.effect, self.interval, self.reason)
        name = f"{'text-level' if self.method == 'text' else 'fake'} {self.level} {self.edit}"
        return f"{name}: {effect}, sites={self.sites}, skipped={sum(self.skipped.values())}"


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class GapResult(Result):
    """The paired difference a - b between two depths or two effects."""

    kind = "gap"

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
        return None if self.interval is None else not self.interval[0] <= 0 <= self.interval[1]

    def describe(self) -> str:
        gap = describe_estimate(self.gap, self.interval, self.reason)
        return f"gap {gap}" if self.gap is None else f"gap={gap}, interval over {self.uncertainty}"


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SpreadResult(Result):
    """A model's range of depth across corpora, and the difference from a second model's range."""

    kind = "spread"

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


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Skipped(Result):
    """Stands in a suite's output for an analysis that doesn't apply to the model."""

    kind = "skipped"

    reason: str

    def describe(self) -> str:
        return self.reason
