"""The sentences that open docs/results.md. Each word follows from an interval."""

from collections.abc import Callable

from hrope_hf.results.intervals import Interval

from .arms import CORPORA
from .cells import CORPUS_NAMES
from .claims import Arms, pair
from .contrasts import depth_gap, loss_gap


def sides(interval_on: Callable[[str], Interval | None], below: str, above: str) -> str:
    """Such as "lower on Code; not shown to differ on WikiText-2 and Web"."""
    corpora: dict[str, list[str]] = {}
    for corpus in CORPORA:
        low, high = interval_on(corpus) or (0, 0)
        word = below if high < 0 else above if low > 0 else "not shown to differ"
        corpora.setdefault(word, []).append(CORPUS_NAMES[corpus])
    if len(corpora) == 1:
        return f"{word} on {'every' if word in (below, above) else 'any'} corpus"
    return "; ".join(f"{word} on {' and '.join(names)}" for word, names in corpora.items())


def loss(arms: Arms, other: str) -> str:
    return sides(
        lambda name: loss_gap(pair(arms, name)[0], arms[f"{name}/{other}"]).interval, "lower", "higher"
    )


def depth(arms: Arms, other: str, labels: str) -> str:
    def interval(name: str) -> Interval | None:
        return depth_gap(pair(arms, name)[0], arms[f"{name}/{other}"], labels).interval

    return sides(interval, "deeper", "shallower")


def constant_ids(arms: Arms) -> str:
    return sides(lambda name: pair(arms, name)[0]["substitute"].intervals["constant"], "lower", "higher")
