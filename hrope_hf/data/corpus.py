"""A source -> a Dataset of clean documents, whole or one split of it."""

import hashlib
import json
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice

import pyarrow as pa
from datasets import Dataset

from hrope_hf.core.options import checks_keywords
from hrope_hf.core.types import Fields

from .documents import (
    CONVERSATION,
    STRUCTURE_COLUMNS,
    CorpusWarning,
    Document,
    Notes,
    ReadOptions,
    clean_document,
)
from .mapped_dataset import mapped_dataset
from .readers.formats import CHUNK_CHARACTERS
from .sources import STDLIB, UNSPLIT, OpenSource, Reader, Source, open_source
from .split_names import SPLIT_NAMES

# Changing any of these three would move documents between the splits of runs already published.
_VALIDATION_SHARE = 0.10
_TEST_SHARE = 0.05
_SMALL_CORPUS = 200
# How much of the train split is searched for copies of held-out text: a fraction of a second's reading.
_SEARCHED_CHARACTERS = 16_000_000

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
        (CONVERSATION, pa.string()),
    ]
)


@checks_keywords
def load_corpus(
    source: Source,
    split: str | None = None,
    *,
    text_column: str | None = None,
    config: str | None = None,
    streaming: bool = False,
    max_documents: int | None = None,
    encoding: str | None = None,
) -> Dataset:
    """Read documents into a Dataset with `id`, `text` and any `paragraph_starts` and `sentence_starts`.

    A row with `messages`, or `prompt` and `completion`, is kept in `conversation_json` for the tokenizer to
    render, and its `text` is its words alone.

    Args:
        source: A file, folder, glob, saved dataset, Hub id (`owner/name[@revision][:config]`),
            "python-stdlib", a list of strings or records, a Dataset, or a dictionary of splits.
        split: None for everything. Otherwise the source's own split; one that has none, or only "train",
            is divided 85:10:5 into "train", "validation" and "test" by a hash of each document's text.
        text_column: The column that holds the text, where it can't be found.
        config: A Hub dataset's config. For plain text files, "chunks" or "lines" cuts them into documents.
        streaming: Read a Hub dataset as it arrives. Local files always are.
        max_documents: Stop after the first so many documents of the split.
        encoding: That of local files, such as "cp1252". By default chardet finds each file's.
    """
    opened = open_source(source, ReadOptions(text_column, config, streaming, encoding))
    corpus = _load(opened, split, max_documents)
    if isinstance(source, Dataset) and source.info.description.startswith(NOTES_PREFIX):
        corpus.info.description = source.info.description  # a second reading mustn't say "none skipped"
    return corpus


@checks_keywords
def load_held_out(
    source: Source,
    *,
    text_column: str | None = None,
    config: str | None = None,
    streaming: bool = False,
    max_documents: int | None = None,
    encoding: str | None = None,
) -> Dataset:
    """The documents that training on `source` doesn't see: its validation split, or else its test split."""
    opened = open_source(source, ReadOptions(text_column, config, streaming, encoding))
    split = "test" if "test" in opened.splits and "validation" not in opened.splits else "validation"
    return _load(opened, split, max_documents)


@checks_keywords
def has_splits(
    source: Source,
    *,
    text_column: str | None = None,
    config: str | None = None,
    streaming: bool = False,
    max_documents: int | None = None,
    encoding: str | None = None,
) -> bool:
    """Whether the source names any split, even "train" alone. Takes the options of `load_corpus`."""
    opened = open_source(source, ReadOptions(text_column, config, streaming, encoding))
    return opened.name == STDLIB or UNSPLIT not in opened.splits


@checks_keywords
def corpus_hash(documents: Iterable[Fields]) -> str:
    """A SHA-256 of the ids, texts and structure, in order."""
    digest = hashlib.sha256()
    for document in documents:
        digest.update(json.dumps([document["id"], *contents(document)]).encode())
    return digest.hexdigest()


def contents(document: Fields) -> list[object]:
    """All of a document that a model sees. Hashes of these are published, so a plain one's never changes."""
    conversation = filter(None, [document.get(CONVERSATION)])
    return [document["text"], *(document.get(name) for name in STRUCTURE_COLUMNS), *conversation]


def without_structure(documents: Dataset) -> Dataset:
    """The documents as the rules would divide them."""
    return documents.select_columns(
        [name for name in documents.column_names if name not in STRUCTURE_COLUMNS]
    )


def count_copies(held_out: Dataset, training: Dataset) -> int:
    """How many held-out documents have the words of a training document."""
    return len(_copies(held_out["text"], training["text"]))


def _load(source: OpenSource, split: str | None, max_documents: int | None) -> Dataset:
    if max_documents is not None and max_documents < 1:
        raise ValueError(f"max_documents must be at least 1, not {max_documents}. Leave it out to read all.")
    notes = Notes()
    for event, names in source.noted_files.items():
        notes.add_files(event, names)
    documents = islice(_select(source, split, notes), max_documents)
    corpus = mapped_dataset(map(vars, documents), _SCHEMA, "text")
    if len(corpus) == 0:
        raise _empty(source, split, notes)
    if SPLIT_NAMES.get(split or "") in source.splits.keys() - {"train"}:
        _note_copies(corpus, source, notes)
    if notes.counts:
        corpus.info.description = f"{NOTES_PREFIX}{notes}"
        warnings.warn(f"{source.name}: {notes}.", CorpusWarning, stacklevel=4)
    if len(corpus) == 1 and max_documents != 1 and len(corpus[0]["text"]) > 10 * CHUNK_CHARACTERS:
        warnings.warn(
            f"{source.name} gives one long document, and intervals need many. {_CUT_ADVICE}",
            CorpusWarning,
            stacklevel=4,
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


def _note_copies(held_out: Dataset, source: OpenSource, notes: Notes) -> None:
    """A hash keeps copies on one side, but a source's own splits may share text."""
    if "train" not in source.splits or source.is_remote:
        return
    size = 0

    def training_texts() -> Iterator[str]:
        nonlocal size
        with suppress(ValueError):  # a fault in the train split is for its own reading to report
            for document in _read([source.splits["train"]], Notes()):
                yield document.text
                if (size := size + len(document.text)) > _SEARCHED_CHARACTERS:
                    return

    copies, ids = _copies(held_out["text"], training_texts()), held_out.data.column("id")
    where = "the start of the train split" if size > _SEARCHED_CHARACTERS else "the train split"
    for index in copies:
        notes.add(f"documents whose text is also in {where}", ids[index].as_py())


def _copies(held_out: Iterable[str], training: Iterable[str]) -> list[int]:
    """The indexes of the held-out texts that are among the training texts."""
    digests = list(map(words_digest, held_out))
    shared = set(digests).intersection(map(words_digest, training))
    return [index for index, digest in enumerate(digests) if digest in shared]


def words_digest(text: str) -> bytes:
    """A hash of the words alone, so that rewrapped copies agree."""
    return hashlib.sha256(" ".join(text.split()).encode()).digest()


def _draw(text: str) -> float:
    """A number in [0, 1] that is the same for a text's copies."""
    # Words end at ASCII whitespace alone: published splits depend on that.
    return int.from_bytes(hashlib.sha256(b" ".join(text.encode().split())).digest()[:8]) / 2**64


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
