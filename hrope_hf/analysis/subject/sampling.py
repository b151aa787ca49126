"""The documents that an analysis measures, and their windows."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from datasets import Dataset

from hrope_hf.core.types import Fields
from hrope_hf.data.corpus import contents, corpus_hash, has_splits, load_corpus, load_held_out, words_digest
from hrope_hf.data.documents import CorpusWarning
from hrope_hf.data.sources import Source
from hrope_hf.results.pairs import document_key

from .settings import Settings


@dataclass(frozen=True)
class Window:
    """A row of `data.iter_windows`. The three arrays are int64 [T]."""

    input_ids: np.ndarray
    paragraph_ids: np.ndarray
    sentence_ids: np.ndarray
    first_cut: bool
    last_cut: bool
    starts_mid_sentence: bool
    opens_document: bool
    closes_document: bool
    labels: Sequence[int] | None = None  # a conversation's


def seeded_sample(count: int, limit: int | None, seed: int | Sequence[int]) -> list[int]:
    """At most `limit` of range(count), in order. Raising the limit only adds to the sample."""
    if limit is None or limit >= count:
        return list(range(count))
    return sorted(np.random.default_rng(seed).permutation(count)[:limit].tolist())


class Selected(NamedTuple):
    documents: Dataset  # in the order of their keys
    split: str | None
    copies: int  # documents of the whole split that repeat another
    data_hash: str  # of the documents in the source's order, as a training record has it


def select_documents(corpus: Source, settings: Settings, training: Fields | None = None) -> Selected:
    """The documents to measure: held-out text if there is any, each text once, sampled down by the seed.

    Names, ids and the order of rows have no say, and raising `max_documents` only adds to the sample.

    Args:
        training: The record of the model's training, by which its training text is recognised.
    """
    if isinstance(corpus, Iterator):
        corpus = list(corpus)  # it is read twice
    split = settings.split
    if split is None and has_splits(corpus):
        documents, split = load_held_out(corpus), "held-out"
    else:
        documents = load_corpus(corpus, None if split == "all" else split)
        if split is None and training and _holds_training_text(documents, training):
            warnings.warn(
                "The model was trained on most of these documents, so the figures aren't held-out ones. "
                "Pass --split validation (split= in Python) to measure those that it didn't see.",
                CorpusWarning,
                stacklevel=2,
            )
    # Of copies that differ in spacing or structure, the one with the least key stands for all.
    distinct: dict[bytes, tuple[int, int]] = {}
    for index, document in enumerate(documents):
        words, place = words_digest(document["text"]), (_key(document), index)
        distinct[words] = min(distinct.get(words, place), place)
    if copies := len(documents) - len(distinct):
        warnings.warn(
            f"{copies:,} of the {len(documents):,} documents are copies of others. Each text counts once.",
            CorpusWarning,
            stacklevel=2,
        )
    drawn = sorted(distinct.values(), key=lambda place: document_key(settings.seed, place[0]))
    indices = [index for _, index in sorted(drawn[: settings.max_documents])]
    return Selected(documents.select(indices), split, copies, corpus_hash(documents.select(sorted(indices))))


def _holds_training_text(documents: Dataset, training: Fields) -> bool:
    """Whether these are the whole of a source that the run divided for itself."""
    if len(documents) <= training.get("documents", len(documents)):
        return False
    with warnings.catch_warnings(), suppress(ValueError):  # too few to divide
        warnings.simplefilter("ignore", CorpusWarning)
        trained_on = load_corpus(documents, "train", max_documents=training["documents"])
        return corpus_hash(trained_on) == training["data_hash"]
    return False


def document_keys(documents: Dataset) -> list[int]:
    return [_key(document) for document in documents]


def _key(document: Fields) -> int:
    return document_key(*contents(document))


def document_seed(seed: int, key: int) -> tuple[int, int]:
    """Seeds what is drawn for one document, so that neither the model nor the other documents have a say."""
    return seed, key % 2**64
