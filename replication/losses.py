"""The tables of held-out loss, all from the package's `loss` analysis and its `compare`."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from hrope_hf.analysis import GapResult, LossResult, compare

from .arms import MAIN, PAIR
from .cells import GROUP_NAMES, estimate, number, table
from .saved import Arms, Saved


def loss_of(arm: Saved, *, past: bool = False) -> LossResult:
    """On windows of the trained length, or past that length on longer ones."""
    return cast(LossResult, arm["loss_long"].part("past") if past else arm["loss"])


def each_seed(result: LossResult) -> str:
    return ", ".join(f"{result.from_sums([sums]).loss:.3f}" for sums in result.sums)


def gap(arms: Arms, group: str, model: str, other: str, *, past: bool = False) -> GapResult:
    return compare(*(loss_of(arms[f"{group}/{name}"], past=past) for name in (model, other)))


def gaps_by_position(a: Saved, b: Saved) -> dict[int, GapResult]:
    """a's loss less b's in each bin of the longer windows, by the bin's first position."""

    def within(result: LossResult, start: int) -> LossResult:
        cells = np.array(result.edges[:-1])[:, None] == start
        return result.from_sums([sums.within(cells) for sums in result.sums])

    first, second = a["loss_long"], b["loss_long"]
    return {start: compare(within(first, start), within(second, start)) for start in first.by_position}


def control_of(model: str) -> str:
    return model.replace(*PAIR)


def by_model(arms: Arms, groups: Sequence[str], *, past: bool = False) -> str:
    rows = []
    for group in groups:
        for model in (model for model in MAIN if f"{group}/{model}" in arms):
            row = [GROUP_NAMES[group], f"`{model}`", each_seed(loss_of(arms[f"{group}/{model}"], past=past))]
            for other in ("flat", control_of(model)):
                found = None if other == model else gap(arms, group, model, other, past=past)
                row += [estimate(found), number(found.detectable, spec=".3f")] if found else ["", ""]
            rows.append(row)
    return table(
        [
            "Corpus",
            "Model",
            "Loss of each seed",
            "Less `flat`'s",
            "Detectable",
            "Less its control's",
            "Detectable",
        ],
        rows,
    )
