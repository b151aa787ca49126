"""The documents that an analysis measures, and their windows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from datasets import Dataset

from hrope_hf.data.corpus import corpus_hash, has_splits, load_corpus, load_held_out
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


def seeded_sample(count: int, limit: int | None, seed: int | Sequence[int]) -> list[int]:
    """At most `limit` of range(count), in order. Raising the limit only adds to the sample."""
    if limit is None or limit >= count:
        return list(range(count))
    return sorted(np.random.default_rng(seed).permutation(count)[:limit].tolist())


def select_documents(corpus: Source, settings: Settings) -> tuple[Dataset, str | None]:
    """The documents to measure and their split: held-out text if there is any, sampled down by the seed."""
    if isinstance(corpus, Iterator):
        corpus = list(corpus)  # it is read twice
    split = settings.split
    if split is None and has_splits(corpus):
        documents, split = load_held_out(corpus), "held-out"
    else:
        documents = load_corpus(corpus, None if split == "all" else split)
    return documents.select(seeded_sample(len(documents), settings.max_documents, settings.seed)), split


def document_keys(documents: Dataset) -> list[int]:
    return [document_key(corpus_hash([document])) for document in documents]


def document_seed(seed: int, key: int) -> tuple[int, int]:
    """Seeds what is drawn for one document, so that neither the model nor the other documents have a say."""
    return seed, key % 2**64
