"""The results of the path analyses. Shares are fractions, angles are in degrees, and intervals are at 95%."""

from dataclasses import dataclass, field

import numpy as np

from hrope_hf.results.base import Interval, Result
from hrope_hf.results.effects import HeadMap
from hrope_hf.results.estimates import Mean, map_mean


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class CurvatureResult(Result):
    """How tokens' paths through the layers bend, against random directions and an untrained copy."""

    kind = "curvature"

    flat_share: float | None  # of the turning angles, under 80°; None if every step has zero length
    sharp_share: float | None  # over 100°
    mean_angle: float | None
    length_to_chord: float | None
    null_flat_share: float
    null_sharp_share: float
    null_length_to_chord: float | None

    # The keys of these five are the names of the figures above.
    intervals: dict[str, Interval | None]
    over_null: dict[str, Mean]  # the figure less the null's
    p_values: dict[str, float | None]  # two-sided, against the null
    untrained: dict[str, Mean] = field(default_factory=dict)  # only with untrained=True
    over_untrained: dict[str, Mean] = field(default_factory=dict)

    # By "attention", "feed_forward" and "other"; empty if the model's layers are of an unknown make.
    turn_shares: dict[str, Mean]
    layer_turn_shares: dict[str, list[float | None]]
    layer_angles: list[float | None]  # entry l is the turn from layer l's step to the next layer's
    angle_counts: list[int]  # in 180 bins of one degree

    # By the distance in tokens from a paragraph's first token. A key is the least distance of its bin.
    boundary_angles: dict[int, Mean]
    boundary_ratios: dict[int, Mean]

    last_state: str
    tokens: int
    undefined_angles: int  # beside a step of zero length, and left out
    undefined_ratios: int  # of a path that ends where it began
    documents: int
    null_draws: int

    def describe(self) -> str:
        return (
            f"flat_share={_number(self.flat_share)}, sharp_share={_number(self.sharp_share)}, "
            f"length_to_chord={_number(self.length_to_chord)}, "
            f"null_length_to_chord={_number(self.null_length_to_chord)}, tokens={self.tokens}, "
            f"last state: {self.last_state}"
        )


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class LandscapeResult(Result):
    """One text's turning angles, by token and layer, and its paths in one 2-D PCA."""

    kind = "landscape"

    tokens: list[str]
    angles: list[list[float | None]]  # [token][turn]
    points: np.ndarray  # float32 [tokens, states, 2]
    explained: tuple[float, float]  # each component's share of the variance
    last_state: str

    def describe(self) -> str:
        return (
            f"{len(self.tokens)} tokens, {self.points.shape[1]} states each, "
            f"{sum(self.explained):.0%} of the variance in the plane, last state: {self.last_state}"
        )


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class MetricResult(Result):
    """Each head's bilinear form G = W_Qᵀ W_K. The maps are [layer][head], with None where G is zero."""

    kind = "metric"

    symmetric_shares: HeadMap  # of G's squared norm: 1 for a true metric, about 1/2 for random weights
    positive_shares: HeadMap  # of the symmetric part's squared eigenvalues: 1 for a true metric
    effective_ranks: HeadMap
    matrix: np.ndarray | None = None  # float32 [width, width], of the head that was asked for

    def describe(self) -> str:
        maps = {"symmetric": self.symmetric_shares, "positive": self.positive_shares}
        return ", ".join(f"mean {name} share={_number(map_mean(heads))}" for name, heads in maps.items())


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class DeflectionResult(Result):
    """How far a cue, and a neutral edit, move a word's path from its path in the sentence with neither.

    The dicts have a key for each measure: final_separation, layerwise_separation, curvature_divergence and
    angle_gap. Intervals are over triples.
    """

    kind = "deflection"

    cue: dict[str, Mean]
    neutral: dict[str, Mean]
    excess: dict[str, Mean]  # the cue's less the neutral edit's
    cue_wins: dict[str, int]  # the triples in which the cue's is the larger
    cue_by_layer: list[Mean]  # 1 - cos of the two states, from the first layer's input on
    neutral_by_layer: list[Mean]
    words: list[str]
    cue_by_triple: dict[str, list[float | None]]
    neutral_by_triple: dict[str, list[float | None]]
    split_words: int  # the triples whose word has several tokens, of which the last is followed
    source: str
    last_state: str

    def describe(self) -> str:
        name = "final_separation"
        return (
            f"{name}: cue={_number(self.cue[name].value)}, neutral={_number(self.neutral[name].value)}, "
            f"excess={self.excess[name]!r}, {len(self.words)} triples ({self.source})"
        )


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class EditDeflectionResult(Result):
    """How far a fake merge or split moves the paths of the tokens after it. Intervals are over documents."""

    kind = "edit_deflection"

    edit: str
    level: str
    measures: dict[str, Mean]  # as in DeflectionResult; sites weigh equally
    by_layer: list[Mean]
    sites: int
    skipped: dict[str, int]
    documents: int  # those with a site
    last_state: str

    def describe(self) -> str:
        figures = ", ".join(f"{name}={_number(mean.value)}" for name, mean in self.measures.items())
        return f"fake {self.level} {self.edit}: {figures}, sites={self.sites}"


def _number(value: float | None) -> str:
    return "undefined" if value is None else f"{value:.4g}"
