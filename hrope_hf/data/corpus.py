"""A source -> a Dataset of clean documents, whole or one split of it."""

import hashlib
import json
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

import pyarrow as pa
from datasets import Dataset

from .documents import STRUCTURE_COLUMNS, CorpusWarning, Document, Notes, clean_document
from .files import CHUNK_CHARACTERS, SPLIT_NAMES
from .sources import STDLIB, UNSPLIT, OpenSource, Reader, Source, open_source
from .storage import store

# Changing any of these three would move documents between the splits of runs already published.
_VALIDATION_SHARE = 0.10
_TEST_SHARE = 0.05
_SMALL_CORPUS = 200

NOTES_PREFIX = "Reading notes: "
_CUT_ADVICE = (
    "For a long text file, add ':chunks' to the source (book.txt:chunks) to cut it at paragraph ends every "
    f"{CHUNK_CHARACTERS:,} characters or so, or ':lines' if each line is a document."
)
_SCHEMA = pa.schema(
    [
        ("id", pa.string()),
        ("text", pa.string()),
        *((name, pa.list_(pa.int64())) for name in STRUCTURE_COLUMNS),
    ]
)


def load_corpus(
    source: Source,
    split: str | None = None,
    *,
    text_column: str | None = None,
    config: str | None = None,
    streaming: bool = False,
    max_documents: int | None = None,
) -> Dataset:
    """Read documents into a Dataset with `id`, `text` and any `paragraph_starts` and `sentence_starts`.

    Args:
        source: A file, folder, glob, saved dataset, Hub id (`owner/name` or `owner/name:config`),
            "python-stdlib", a list of strings or records, a Dataset, or a dictionary of splits.
        split: None for everything. Otherwise the source's own split; one that has none, or only "train",
            is divided 85:10:5 into "train", "validation" and "test" by a hash of each document's text.
        text_column: The column that holds the text, where it can't be found.
        config: A Hub dataset's config. For plain text files, "chunks" or "lines" cuts them into documents.
        streaming: Read a Hub dataset as it arrives. Local files always are.
        max_documents: Stop after the first so many documents of the split.
    """
    return _load(open_source(source, text_column, config, streaming), split, max_documents)


def load_held_out(
    source: Source,
    *,
    text_column: str | None = None,
    config: str | None = None,
    streaming: bool = False,
    max_documents: int | None = None,
) -> Dataset:
    """The documents that training on `source` doesn't see: its validation split, or else its test split."""
    opened = open_source(source, text_column, config, streaming)
    split = "test" if "test" in opened.splits and "validation" not in opened.splits else "validation"
    return _load(opened, split, max_documents)


def has_splits(
    source: Source,
    *,
    text_column: str | None = None,
    config: str | None = None,
    streaming: bool = False,
    max_documents: int | None = None,
) -> bool:
    """Whether the source names any split, even "train" alone. Takes the options of `load_corpus`."""
    opened = open_source(source, text_column, config, streaming)
    return opened.name == STDLIB or UNSPLIT not in opened.splits


def corpus_hash(documents: Iterable[Mapping[str, Any]]) -> str:
    """A SHA-256 of the ids, texts and structure, in order."""
    digest = hashlib.sha256()
    for document in documents:
        fields = [document["id"], document["text"], *(document.get(name) for name in STRUCTURE_COLUMNS)]
        digest.update(json.dumps(fields).encode())
    return digest.hexdigest()


def _load(source: OpenSource, split: str | None, max_documents: int | None) -> Dataset:
    if max_documents is not None and max_documents < 1:
        raise ValueError(f"max_documents must be at least 1, not {max_documents}. Leave it out to read all.")
    notes = Notes()
    for event, name in source.skipped_files:
        notes.add(event, name)
    documents = islice(_select(source, split, notes), max_documents)
    corpus = store(map(vars, documents), _SCHEMA, "text")
    if len(corpus) == 0:
        raise _empty(source, split, notes)
    unused = [name for name in STRUCTURE_COLUMNS if corpus.data.column(name).null_count == len(corpus)]
    corpus = corpus.remove_columns(unused)
    if notes.counts:
        corpus.info.description = f"{NOTES_PREFIX}{notes}"
        warnings.warn(f"{source.name}: {notes}.", CorpusWarning, stacklevel=3)
    if len(corpus) == 1 and max_documents != 1 and len(corpus[0]["text"]) > 10 * CHUNK_CHARACTERS:
        warnings.warn(
            f"{source.name} gives one long document, and intervals need many. {_CUT_ADVICE}",
            CorpusWarning,
            stacklevel=3,
        )
    return corpus


def _select(source: OpenSource, split: str | None, notes: Notes) -> Iterator[Document]:
    readers = list(source.splits.values())
    if split is None:
        return _read(readers, notes)
    if split not in source.splits:
        split = SPLIT_NAMES.get(split, split)
    undivided = set(source.splits) <= {UNSPLIT, "train"}
    if undivided and split in SPLIT_NAMES:
        split_of = _make_splitter(source, split)
        return (document for document in _read(readers, notes) if split_of(_draw(document.text)) == split)
    if split in source.splits:
        return _read([source.splits[split]], notes)
    available = ["train", "validation", "test"] if undivided else list(source.splits)
    raise ValueError(
        f"{source.name} has no {split!r} split, only {', '.join(map(repr, available))}. Choose one of those, "
        "or give one of its files as the source to have that divided by document."
    )


def _read(readers: list[Reader], notes: Notes) -> Iterator[Document]:
    """Clean documents with unique ids."""
    uses: dict[str, int] = {}
    for reader in readers:
        for document in map(clean_document, reader(notes)):
            if not document.text:
                notes.add("skipped empty records", document.place)
                continue
            name = document.id
            while name in uses:
                uses[document.id] += 1
                name = f"{document.id}~{uses[document.id]}"
            uses[name] = 1
            if name != document.id:
                notes.add("repeated ids given a suffix", document.place)
                document = replace(document, id=name)
            yield document


def _draw(text: str) -> float:
    """A number in [0, 1] that depends on the words alone, so that rewrapped copies stay on one side."""
    words = b" ".join(text.encode().split())
    return int.from_bytes(hashlib.sha256(words).digest()[:8]) / 2**64


def _make_splitter(source: OpenSource, wanted: str) -> Callable[[float], str]:
    """Fixed thresholds work on a stream, but could leave a small corpus with an empty split: rank those."""
    draws, notes = set(), Notes()
    for document in _read(list(source.splits.values()), notes):
        draws.add(_draw(document.text))
        if len(draws) >= _SMALL_CORPUS:
            validation_end, test_end = _VALIDATION_SHARE, _VALIDATION_SHARE + _TEST_SHARE
            break
    else:
        count = len(draws)
        if count == 0:
            raise _empty(source, None, notes)
        if count < (3 if wanted == "test" else 2):
            raise ValueError(
                f"{source.name} has too few different documents ({count}) to hold any out as a split. Add "
                f"documents, one per file or record. {_CUT_ADVICE}"
            )
        validation = max(1, round(count * _VALIDATION_SHARE))
        test = max(1, round(count * _TEST_SHARE)) if count > 2 else 0
        ranked = sorted(draws)
        validation_end, test_end = ranked[validation], ranked[validation + test]
    return lambda draw: "validation" if draw < validation_end else "test" if draw < test_end else "train"


def _empty(source: OpenSource, split: str | None, notes: Notes) -> ValueError:
    what = f"The {split} split of {source.name}" if split else source.name
    details = f" ({notes})" if notes.counts else ""
    return ValueError(f"{what} is empty: it holds no text{details}. Check the source and the text column.")
