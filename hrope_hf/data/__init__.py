"""Files and datasets -> documents -> windows. See docs/data.md."""

from .corpus import corpus_hash, has_splits, load_corpus, load_held_out
from .documents import MAX_DOCUMENT_CHARACTERS, CorpusWarning
from .sources import Source
from .summary import Density, choose_rules, describe_corpus, measure_density
from .windows import iter_windows, make_windows

__all__ = [
    "MAX_DOCUMENT_CHARACTERS",
    "CorpusWarning",
    "Density",
    "Source",
    "choose_rules",
    "corpus_hash",
    "describe_corpus",
    "has_splits",
    "iter_windows",
    "load_corpus",
    "load_held_out",
    "make_windows",
    "measure_density",
]
