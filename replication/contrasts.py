"""Differences between saved arms, by the estimators of `compare` and `spread`."""

from collections.abc import Mapping, Sequence

import numpy as np

from hrope_hf.analysis import GapResult, SpreadResult
from hrope_hf.report.blocks import Number
from hrope_hf.results.comparisons import gap_of_samples, spread_of_samples
from hrope_hf.results.effects import effect_sample
from hrope_hf.results.intervals import DRAWS, draw_weights, interval, mean_and_interval

from .saved import Saved, draw_seed

Pair = tuple[Saved, Saved]


def depth_gap(a: Saved, b: Saved, name: str = "depth") -> GapResult:
    """a - b, on the draws and the displacements that both have."""
    if reason := a[name].reason or b[name].reason:
        return GapResult(reason=reason)
    ks, (first, second) = _depths((a, b), name)
    return gap_of_samples(first, second, ks, a[name].documents)


def corpus_gap(a: Saved, b: Saved) -> Number:
    """The depth on one corpus minus that on another. Their draws are independent."""
    gap = gap_of_samples(a.draws["depth"].min(2), b.draws["depth"].min(2), (), 0)
    return Number(gap.gap, gap.interval)


def change_of_gap(after: Pair, before: Pair, name: str) -> Number:
    """One pair's gap minus another's, on one corpus."""
    samples = _depths((*after, *before), name)[1]
    a, b, c, d = (sample.mean(0) for sample in samples)
    changes = (a - b) - (c - d)
    return Number(float(changes[0]), interval(changes, [sample[:, 0] for sample in samples]))


def depth_spread(pairs: Mapping[str, Pair], name: str = "depth") -> SpreadResult:
    """Two models' ranges of depth across corpora."""
    samples = {corpus: _depths(pair, name)[1] for corpus, pair in pairs.items()}
    return spread_of_samples([{corpus: both[side] for corpus, both in samples.items()} for side in (0, 1)])


def shuffle_gap(a: Saved, b: Saved) -> GapResult:
    """a's change in depth minus b's, both on the text's labels."""
    _check_documents((a, b))
    first, second = a["shuffle_text"], b["shuffle_text"]
    if reason := first.reason or second.reason:
        return GapResult(reason=reason)
    if list(first.curve) != list(second.curve):
        raise ValueError("These shuffles report different displacements, so their draws aren't paired.")
    return gap_of_samples(
        a.draws["shuffle_text"], b.draws["shuffle_text"], list(first.curve), first.documents
    )


def loss_gap(a: Saved, b: Saved, ids: str | None = None) -> GapResult:
    """a's held-out loss minus b's, under `ids` or else each under the ids that it was trained with."""
    _check_documents((a, b))
    first, second = (_losses(arm, ids or arm["substitute"].own) for arm in (a, b))
    return gap_of_samples(first, second, (), a["substitute"].documents)


def loss_step(arm: Saved, low: str, high: str) -> Number:
    """One model's loss under the ids `high`, minus that under `low`."""
    return Number(*mean_and_interval(_losses(arm, high) - _losses(arm, low)))


def _losses(arm: Saved, ids: str) -> np.ndarray:
    seeds = [sums[ids] for sums in arm["substitute"].sums]
    return effect_sample(seeds, draw_weights(len(seeds[0].documents), DRAWS, draw_seed(arm.corpus)))


def _depths(arms: Sequence[Saved], name: str) -> tuple[list[int], list[np.ndarray]]:
    _check_documents(arms)
    ks = [k for k in arms[0][name].curve if all(k in arm[name].curve for arm in arms)]
    return ks, [arm.draws[name][..., np.isin(list(arm[name].curve), ks)].min(2) for arm in arms]


def _check_documents(arms: Sequence[Saved]) -> None:
    if len({arm.record.data_hash for arm in arms}) > 1:
        raise ValueError(
            f"These arms on {arms[0].corpus} were measured on different documents, as after a change of "
            "Python version. Run all of that corpus's arms again."
        )
