"""The shape of a path x_0...x_N, and of a random walk with the same step lengths. Arrays only.

`states` is N + 1 tensors [tokens, width]. A figure that a step of zero length leaves undefined is NaN.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import special

from hrope_hf.analysis.probes.layers import require_finite
from hrope_hf.results.estimates import divide
from hrope_hf.results.pairs import summable

FLAT, SHARP = 80.0, 100.0  # degrees
MEASURES = ("final_separation", "layerwise_separation", "curvature_divergence", "angle_gap")
# Rounding in float32 leaves this much of a chord, or of a turn's squared sine, that is truly zero.
_NEGLIGIBLE = 1e-5


@dataclass(frozen=True)
class Shape:
    """Tokens run along the last axis."""

    lengths: np.ndarray  # [N, tokens]
    angles: np.ndarray  # [N - 1, tokens], degrees
    ratios: np.ndarray  # [tokens]: length to chord
    turn_shares: np.ndarray  # [parts, N - 1, tokens]

    def select(self, kept: np.ndarray) -> "Shape":
        """The tokens where `kept` [tokens] is true."""
        return Shape(
            *(array[..., kept] for array in (self.lengths, self.angles, self.ratios, self.turn_shares))
        )


def measure_shape(states: Sequence[torch.Tensor], parts: Sequence[Sequence[torch.Tensor]] = ()) -> Shape:
    """Each of `parts` is N tensors [tokens, width], one summand of each step.

    A turn is the component of a step at right angles to the step before. A part's share is its projection on
    that component, as a fraction of it, so the shares of parts that make up the step add to one.
    """
    squares, products, shared = [], [], []
    before = None
    for layer in range(len(states) - 1):
        step = _wide(states[layer + 1]) - _wide(states[layer])
        squares.append(_dot(step, step))
        if before is not None:
            products.append(_dot(step, before))
            shared += [_dot(_wide(part[layer]), other) for part in parts for other in (step, before)]
        before = step
    span = _wide(states[-1]) - _wide(states[0])
    square, product, chord = _table(squares), _table(products), np.sqrt(_table([_dot(span, span)])[0])

    lengths = np.sqrt(square)
    cosines = np.clip(divide(product, lengths[1:] * lengths[:-1]), -1, 1)
    total = lengths.sum(0)
    shares = np.empty((0, *product.shape))
    if parts:
        on_step, on_before = _table(shared).reshape(len(product), len(parts), 2, -1).transpose(2, 1, 0, 3)
        across = np.where(1 - cosines**2 > _NEGLIGIBLE, square[1:] * (1 - cosines**2), np.nan)
        shares = (on_step - on_before * divide(product, square[:-1])) / across
    return Shape(
        lengths, np.degrees(np.arccos(cosines)), divide(total, chord * (chord > _NEGLIGIBLE * total)), shares
    )


def null_angle_share(width: int) -> float:
    """The chance that two random directions meet at under 80°, which is also the chance of over 100°."""
    return float(special.betainc((width - 1) / 2, 0.5, np.sin(np.radians(FLAT)) ** 2) / 2)


def null_ratios(lengths: np.ndarray, width: int, draws: int, generator: np.random.Generator) -> np.ndarray:
    """Each token's mean length-to-chord ratio over `draws` walks with its step `lengths` [N, tokens].

    A step changes a walk's distance from its start only through the cosine between the two, which for a
    random direction has a beta distribution. So the walk is drawn exactly, and no vector is made.
    """
    half = (width - 1) / 2
    cosines = torch.from_numpy(2 * generator.beta(half, half, (len(lengths) - 1, draws)) - 1).float()
    steps = torch.from_numpy(divide(lengths, lengths.sum(0))).float()
    means = []
    # A few tokens at a time, so that the draws stay in the processor's cache.
    for first, *rest in (chunk[..., None] for chunk in steps.split(128, dim=1)):
        reach = first.repeat(1, draws)
        for step, cosine in zip(rest, cosines, strict=True):
            reach = torch.addcmul(reach, step, 2 * cosine).mul_(reach).add_(step**2).clamp_(min=1e-12).sqrt_()
        means.append(reach.reciprocal_().mean(1))
    return torch.cat(means).double().numpy()


def measure_deflection(a: Sequence[torch.Tensor], b: Sequence[torch.Tensor]) -> dict[str, np.ndarray]:
    """The four `MEASURES` [tokens] between paths, and "by_layer" [N + 1, tokens], their 1 - cos."""
    first, second = (summable(torch.stack([*path])).double() for path in (a, b))
    by_layer, distances, by_step = (
        table.cpu().numpy()
        for table in (
            _cosine_distance(first, second),
            (first - second).norm(dim=-1),
            _cosine_distance(first.diff(dim=0), second.diff(dim=0)),
        )
    )
    angle_gaps = np.abs(measure_shape(a).angles - measure_shape(b).angles)
    measures = (by_layer[-1], distances.mean(0), defined_mean(by_step), defined_mean(angle_gaps))
    return {**dict(zip(MEASURES, measures, strict=True)), "by_layer": by_layer}


def defined_mean(values: np.ndarray, axis: int = 0) -> np.ndarray:
    """The mean of what is not NaN; NaN where that is nothing."""
    return divide(np.nansum(values, axis), (~np.isnan(values)).sum(axis))


def _cosine_distance(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    # Half the squared distance between unit vectors is 1 - cos, and is exactly zero for equal ones.
    a, b = (x / x.norm(dim=-1, keepdim=True) for x in (a, b))
    return ((a - b) ** 2).sum(-1) / 2


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _dot(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.linalg.vecdot(a, b)


def _table(rows: list[torch.Tensor]) -> np.ndarray:
    table = torch.stack(rows).cpu()
    require_finite(table)
    return table.double().numpy()
