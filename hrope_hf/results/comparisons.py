"""Seed averages, paired gaps and the spread across corpora, from results' per-document sums."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from .curves import CurveOptions, curves, reported_displacements
from .depth import depth_from_sums, effect_from_sums, effect_sample
from .effects import DepthResult, EditResult, GapResult, SpreadResult
from .intervals import DRAWS, draw_weights, interval, uncertainty

Measured = TypeVar("Measured", DepthResult, EditResult)
DepthSeeds = DepthResult | Sequence[DepthResult]

# Results must agree on the first fields to be compared, and on the second too to be seeds of one model.
_DEFINITION = {DepthResult: ("baseline", "min_displacement", "max_displacement"), EditResult: ("edit",)}
_SETUP = {DepthResult: ("rotate_by", "group_by"), EditResult: ("level", "method")}


def average(seeds: Sequence[Measured]) -> Measured:
    """The mean of several seeds' depths or effects, with the variance between them added to its intervals."""
    return _average(_as_seeds(seeds))


def _average(seeds: list[Any]) -> Any:
    first = seeds[0]
    if len(seeds) == 1:
        return first
    # Heads of different seeds have nothing to do with one another, so their maps are not averaged.
    if isinstance(first, EditResult):
        skipped = {cause: sum(seed.skipped[cause] for seed in seeds) // len(seeds) for cause in first.skipped}
        template = replace(first, skipped=skipped, head_effects=None, layer_effects=None)
        return effect_from_sums(template, _sums(seeds))
    if not all(seed.sums for seed in seeds):
        return next(seed for seed in seeds if not seed.sums)
    result = depth_from_sums(_sums(seeds), _options(first), draws=first.draws, seed=first.seed)
    shares = [len(seed.sums) for seed in seeds]
    floor = {
        k: float(np.average([seed.floor[k] for seed in seeds], weights=shares))
        for k in result.curve
        if all(k in seed.floor for seed in seeds)
    }
    return replace(
        result,
        floor=floor,
        floor_depth=min(floor.values()) if floor and not result.reason else None,
        rotate_by=first.rotate_by,
        group_by=first.group_by,
        windows=first.windows,
    )


def compare(
    a: Measured | Sequence[Measured], b: Measured | Sequence[Measured], *, draws: int = DRAWS, seed: int = 0
) -> GapResult:
    """The gap a - b between two depths or two effects. Each side is a result, or a list of its seeds.

    Both sides must have been measured on the same documents. They share each bootstrap draw, and depths
    are taken over the displacements that all of the results report.
    """
    sides: list[list[Any]] = [_as_seeds(a), _as_seeds(b)]
    everything = [*sides[0], *sides[1]]
    _check_alike(everything, _DEFINITION)
    if reason := _first_reason(everything):
        return GapResult(reason=reason)
    documents = len(everything[0].sums[0].documents)
    weights = draw_weights(documents, draws, seed)
    ks: list[int] = []
    if isinstance(everything[0], EditResult):
        first, second = (effect_sample(_sums(side), weights) for side in sides)
    else:
        ks = _shared_displacements(everything)
        if not ks:
            return GapResult(reason="the curves have too few displacements in common. Use more documents.")
        first, second = (_depth_sample(side, weights, ks) for side in sides)
    return gap_of_samples(first, second, ks, documents)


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
    models = [{name: _as_seeds(model[name]) for name in a} for model in (a, b) if model is not None]
    everything = [result for model in models for seeds in model.values() for result in seeds]
    if not all(isinstance(result, DepthResult) for result in everything):
        raise ValueError("A spread is a range of depths. Give results of compression_depth.")
    _check_fields(everything, _DEFINITION[DepthResult])

    samples: list[dict[str, np.ndarray]] = [{} for _ in models]
    for index, name in enumerate(sorted(a)):
        results = [result for model in models for result in model[name]]
        _check_alike(results, _DEFINITION)
        if reason := _first_reason(results):
            return SpreadResult(reason=f"on {name}, {reason}")
        if not (ks := _shared_displacements(results)):
            return SpreadResult(reason=f"on {name}, the curves have too few displacements in common")
        weights = draw_weights(len(results[0].sums[0].documents), draws, (seed, index))
        for model, sample in zip(models, samples, strict=True):
            sample[name] = _depth_sample(model[name], weights, ks)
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


def _depth_sample(seeds: Sequence[Any], weights: np.ndarray, ks: list[int]) -> np.ndarray:
    baseline = seeds[0].baseline
    return np.stack([curves(sums, weights, [baseline])[baseline][:, ks].min(1) for sums in _sums(seeds)])


def _shared_displacements(results: Sequence[Any]) -> list[int]:
    options = _options(results[0])
    ks = reported_displacements(_sums(results), options.displacements)
    return ks if len(ks) >= options.points_needed else []


def _options(result: DepthResult) -> CurveOptions:
    return CurveOptions(**{name: getattr(result, name) for name in _DEFINITION[DepthResult]})


def _sums(results: Sequence[Any]) -> list[Any]:
    return [sums for result in results for sums in result.sums]


def _first_reason(results: Sequence[Any]) -> str | None:
    return next(
        (result.reason or "a result has no sums" for result in results if result.reason or not result.sums),
        None,
    )


def _as_seeds(side: Any) -> list[Any]:
    seeds = list(side) if isinstance(side, Sequence) else [side]
    if not seeds or not all(isinstance(seed, DepthResult | EditResult) for seed in seeds):
        raise ValueError(f"Expected a depth, merge or split result, or a list of them, and got {side!r}.")
    _check_alike(seeds, _DEFINITION)
    _check_fields(seeds, _SETUP[type(seeds[0])])
    return seeds


def _check_alike(results: Sequence[Any], fields: Mapping[Any, tuple[str, ...]]) -> None:
    if len({type(result) for result in results}) > 1:
        raise ValueError("A depth can't be set against an effect. Give results of the same analysis.")
    _check_fields(results, fields[type(results[0])])
    documents = [sums.documents for sums in _sums(results)]
    if not all(np.array_equal(other, documents[0]) for other in documents):
        raise ValueError(
            "These results were measured on different documents, so they can't be compared. "
            "Measure them with the same corpus, split, max_documents and seed."
        )


def _check_fields(results: Sequence[Any], names: tuple[str, ...]) -> None:
    for name in names:
        if len(values := {getattr(result, name) for result in results}) > 1:
            raise ValueError(
                f"These results differ in {name}: {sorted(values)}. Measure them with one {name}."
            )
