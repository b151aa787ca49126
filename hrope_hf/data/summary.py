"""What a corpus is like: the rules that suit it, its density, and the line that commands print."""

import math
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from datasets import Dataset

from .corpus import NOTES_PREFIX, load_corpus
from .documents import STRUCTURE_COLUMNS, CorpusWarning
from .sources import Source

_SAMPLE_DOCUMENTS = 200
_SAMPLE_CHARACTERS = 20_000
_PYTHON_FILE = re.compile(r"\.py(\.gz)?(#\d+)?$")
_LONGEST_CODE_LINE = 160
_CODE_LINE = re.compile(
    r"^(def |class \w+[(:]|import [\w.]+$|from [\w.]+ import |#include|[\w.\[\]]+ [-+:]?= )"
    r"|[{}]$|\w\(.*\)[;:]?$"
)
_CODE_LINE_SHARE = 0.3


@dataclass(frozen=True)
class Density:
    """Counts over windows, where a unit that a window's edge cuts counts once.

    Each mean is the number of places where a unit could open (every token but a window's first) over the
    number where one does. Opening a paragraph with probability 1 / `mean_paragraph_tokens` thus matches
    the windows' rate of boundaries. A mean is infinite where no window holds a boundary.
    """

    tokens: int
    paragraphs: int
    sentences: int
    mean_paragraph_tokens: float
    mean_sentence_tokens: float


def measure_density(windows: Iterable[Mapping[str, Any]]) -> Density:
    """Count the rows of `make_windows` or `iter_windows`."""
    count = tokens = paragraph_steps = sentence_steps = cut_paragraphs = cut_sentences = 0
    for window in windows:
        count += 1
        tokens += len(window["paragraph_ids"])
        paragraph_steps += int(window["paragraph_ids"][-1])
        sentence_steps += int(window["sentence_ids"][-1])
        cut_paragraphs += bool(window.get("first_cut"))
        cut_sentences += bool(window.get("starts_mid_sentence"))
    if count == 0:
        raise ValueError("There are no windows to measure. Use a corpus with longer texts.")
    return Density(
        tokens=tokens,
        paragraphs=paragraph_steps + count - cut_paragraphs,
        sentences=sentence_steps + count - cut_sentences,
        mean_paragraph_tokens=(tokens - count) / paragraph_steps if paragraph_steps else math.inf,
        mean_sentence_tokens=(tokens - count) / sentence_steps if sentence_steps else math.inf,
    )


def choose_rules(
    source: Source, *, text_column: str | None = None, config: str | None = None, streaming: bool = False
) -> str:
    """Return "code" if most of the first 200 documents are source code, and otherwise "prose".

    A paragraph per line can't be told from hard wrapping for sure, so "lines" is suggested in a warning.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", CorpusWarning)  # the real reading reports what it skips
        sample = load_corpus(
            source,
            text_column=text_column,
            config=config,
            streaming=streaming,
            max_documents=_SAMPLE_DOCUMENTS,
        )
    if 2 * sum(map(_is_code, sample)) > len(sample):
        return "code"
    warn_if_lines(sample)
    return "prose"


def _is_code(document: Mapping[str, Any]) -> bool:
    if _PYTHON_FILE.search(document["id"]):
        return True
    lines = [line.strip() for line in document["text"][:_SAMPLE_CHARACTERS].split("\n") if line]
    code = sum(len(line) <= _LONGEST_CODE_LINE and bool(_CODE_LINE.search(line)) for line in lines)
    return code > _CODE_LINE_SHARE * len(lines)


def warn_if_lines(documents: Iterable[Mapping[str, Any]]) -> None:
    """Warn where the prose rules would take most documents of several lines for one paragraph."""
    with_lines = without_blank = 0
    for document in documents:
        if document.get("paragraph_starts") is None and "\n" in document["text"]:
            with_lines += 1
            without_blank += "\n\n" not in document["text"]
    if 2 * without_blank > with_lines:
        warnings.warn(
            "The text has line ends but no blank lines, so the 'prose' rules take a whole document for one "
            "paragraph. If each line is a paragraph, use --rules lines (rules='lines' in Python).",
            CorpusWarning,
            stacklevel=1,  # one location, so that Python shows it once however many callers there are
        )


def describe_corpus(documents: Dataset | Sequence[Mapping[str, Any]], rules: str, density: Density) -> str:
    """One line with the rules, the counts, and whatever the reading skipped or assumed."""
    own = [name for name in STRUCTURE_COLUMNS if name in documents[0]]
    given = f", with the given {' and '.join(own)}" if own else ""
    counts = {
        "document": len(documents),
        "paragraph": density.paragraphs,
        "sentence": density.sentences,
        "token": density.tokens,
    }
    sizes = ", ".join(f"{count:,} {unit}{'' if count == 1 else 's'}" for unit, count in counts.items())
    description = documents.info.description if isinstance(documents, Dataset) else ""
    notes = description.removeprefix(NOTES_PREFIX) if description.startswith(NOTES_PREFIX) else "none skipped"
    return f"Rules: {rules}{given}. {sizes}; {notes}."
