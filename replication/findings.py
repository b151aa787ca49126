"""The sentences that open docs/results.md. Each word follows from an interval."""

from collections.abc import Mapping

from hrope_hf.results.intervals import Interval

from . import losses
from .arms import CORPORA
from .cells import GROUP_NAMES
from .contrasts import depth_gap
from .saved import Arms


def sides(intervals: Mapping[str, Interval | None], below: str, above: str) -> str:
    """Such as "lower on Code; not shown to differ on WikiText-2 and Web"."""
    corpora: dict[str, list[str]] = {}
    for corpus, interval in intervals.items():
        low, high = interval or (0, 0)
        word = below if high < 0 else above if low > 0 else "not shown to differ"
        corpora.setdefault(word, []).append(GROUP_NAMES[corpus])
    if len(corpora) == 1:
        return f"{word} on {'every' if word in (below, above) else 'any'} corpus"
    return "; ".join(f"{word} on {' and '.join(names)}" for word, names in corpora.items())


def loss(arms: Arms, model: str, other: str, *, past: bool = False) -> str:
    gaps = {corpus: losses.gap(arms, corpus, model, other, past=past).interval for corpus in CORPORA}
    return sides(gaps, "lower", "higher")


def depth(arms: Arms, model: str, other: str, labels: str) -> str:
    gaps = {
        corpus: depth_gap(arms[f"{corpus}/{model}"], arms[f"{corpus}/{other}"], labels) for corpus in CORPORA
    }
    return sides({corpus: gap.interval for corpus, gap in gaps.items()}, "deeper", "shallower")


def constant_ids(arms: Arms, model: str) -> str:
    costs = {corpus: arms[f"{corpus}/{model}"]["substitute"].intervals["constant"] for corpus in CORPORA}
    return sides(costs, "lower", "higher")


def rows(arms: Arms, model: str) -> dict[str, str]:
    """What is found of one hRoPE model, by the question."""
    control = losses.control_of(model)
    return {
        "Loss, against ordinary RoPE's": loss(arms, model, "flat"),
        "Loss, against its random control's": loss(arms, model, control),
        "Loss past the trained length, against ordinary RoPE's": loss(arms, model, "flat", past=True),
        "The same, against its control's": loss(arms, model, control, past=True),
        "Loss with constant paragraph ids": constant_ids(arms, model),
        "Depth against its control's, each on its own labels": depth(arms, model, control, "depth"),
        "The same, both on the text's labels": depth(arms, model, control, "depth_text"),
        "Depth against ordinary RoPE's": depth(arms, model, "flat", "depth_text"),
    }
