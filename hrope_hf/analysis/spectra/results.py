"""The results of the spectral analyses. Shares are fractions, and intervals are at 95%, over documents."""

from dataclasses import dataclass

import numpy as np

from hrope_hf.results.base import Interval, Result, describe_estimate
from hrope_hf.results.effects import HeadMap
from hrope_hf.results.estimates import Mean


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SpectrumResult(Result):
    """The power spectrum of each head's mean attention over distance. The maps pool all the documents."""

    kind = "spectrum"

    power: (
        np.ndarray
    )  # float32 [layers, heads, max_distance], in equal bins from zero to the Nyquist frequency
    head_band_shares: dict[str, HeadMap]  # "low", "middle" and "high", split at 0.25 and 0.75 of Nyquist
    head_entropies: HeadMap  # 1 for a level spectrum, 0 for a single bin
    band_shares: dict[str, float | None]  # means over the heads
    entropy: float | None
    max_distance: int
    documents: int

    def describe(self) -> str:
        figures = {**self.band_shares, "entropy": self.entropy}
        listing = ", ".join(f"{name}={value:.3f}" for name, value in figures.items() if value is not None)
        return f"{listing}, distances up to {self.max_distance}, documents={self.documents}"


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class PhaseResult(Result):
    """Each rotary pair's share of the logits, and what goes with the alignment of the pairs' phases."""

    kind = "phases"

    momenta: np.ndarray  # float32 [layers, 3, pairs]: radians per paragraph, sentence and token
    pair_levels: list[list[str]]  # [layer][pair]: "paragraph", "sentence", "token", "mixed" or "unrotated"
    # float32 [layers, heads, pairs + 1]. The last is the dimensions that a partly rotary head never turns.
    # A head's shares add to one, or are all zero if its logits never vary.
    pair_shares: np.ndarray
    head_level_shares: dict[str, HeadMap]
    level_shares: dict[str, Mean]  # means over the heads

    weighting: str
    alignment: Mean
    entropy_correlation: Mean  # the mean over heads of the correlation between a window's queries
    activity_correlation: Mean  # the mean over layers
    head_alignments: HeadMap
    head_entropy_correlations: HeadMap
    layer_activity_correlations: list[float | None]
    documents: int

    def describe(self) -> str:
        shares = (f"{level}={m.value:.3f}" for level, m in self.level_shares.items() if m.value is not None)
        return (
            f"shares: {', '.join(shares)}; alignment={self.alignment!r}, "
            f"entropy_correlation={self.entropy_correlation!r}, "
            f"activity_correlation={self.activity_correlation!r}"
        )


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class LayerHarmonics:
    """The response to sweeping one layer's queries over a turn.

    The stages are "logits", "attention", and the feed-forward network "before" and "after" its nonlinearity.
    """

    layer: int
    feed_forward_layer: (
        int | None
    )  # the first that responds: the next one, where the branches run in parallel
    harmonics: dict[str, list[float]]  # by stage: the share of its varying power in harmonics 1, 2, ...
    overtone_shares: dict[str, Mean]  # by stage: the share in harmonics 2 and up
    overtone_gain: Mean  # "after" less "before"
    # By layer, from this one on: of the power of its output, the share that varies with the angle; and of
    # that, the share in overtones.
    survival: dict[int, float | None]
    state_overtone_shares: dict[int, float | None]


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class HarmonicsResult(Result):
    """A phase sweep of each of some layers."""

    kind = "harmonics"

    layers: list[LayerHarmonics]
    pairs: list[int]
    steps: int
    tokens: int
    documents: int

    def describe(self) -> str:
        gains = ", ".join(f"layer {sweep.layer}: {sweep.overtone_gain!r}" for sweep in self.layers)
        return (
            f"the nonlinearity's gain in overtone share, {gains}; pairs={len(self.pairs)}, steps={self.steps}"
        )


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Silenced:
    """The compression curve while some pairs ignore the paragraph coordinate."""

    pairs: list[int]
    frequency: float | None  # radians per paragraph; None for several pairs
    curve: dict[int, float]
    part: dict[int, float]  # the model's U(k) less this curve: negative where the pairs dig
    part_band: dict[int, Interval]  # holds for all k at once
    depth: float | None
    depth_at: int | None
    depth_part: Mean  # the model's depth less this one, paired


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class FrequencyResult(Result):
    """Each paragraph pair's part in the compression curve."""

    kind = "frequencies"

    curve: dict[int, float]  # with nothing silenced
    band: dict[int, Interval]
    depth: float | None
    depth_at: int | None
    reason: str | None  # why there is no depth; nothing is silenced then
    silenced: list[Silenced]  # one pair at a time, the fastest first
    all_silenced: Silenced | None
    group_by: str
    documents: int

    def describe(self) -> str:
        text = f"depth {describe_estimate(self.depth, None, self.reason)}"
        measured = [entry for entry in self.silenced if entry.depth_part.value is not None]
        if not measured:
            return text
        deepest = min(measured, key=lambda entry: entry.depth_part.value or 0)
        return (
            f"{text} at k={self.depth_at}; of {len(self.silenced)} pairs, the one at {deepest.frequency:.3g} "
            f"rad per paragraph has the lowest part, {deepest.depth_part!r}"
        )
