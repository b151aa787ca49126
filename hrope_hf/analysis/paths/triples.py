"""Triples of sentences around an ambiguous word: the caller's own, or the built-in set."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TypeAlias

from hrope_hf.core.types import StrPath

TripleSource: TypeAlias = StrPath | Iterable[Mapping[str, str]]

BUILT_IN = "built-in, model-written"

# Model-written, and not checked by people: (word, sentence, cue, neutral edit). Both edits are one word in
# the same place, before the ambiguous word, so that they shift it alike and a causal model sees them.
_FRAMES = (
    ("bank", "They walked down to the {}bank before lunch.", "river", "other"),
    ("bat", "He found a {}bat behind the shed.", "baseball", "small"),
    ("crane", "We could see a {}crane in the distance.", "construction", "single"),
    ("spring", "Nobody had told her about the {}spring until then.", "steel", "last"),
    ("seal", "The children stared at the {}seal for a while.", "wax", "big"),
    ("match", "There was only one {}match left.", "tennis", "good"),
    ("pitch", "She was unhappy with the {}pitch that day.", "sales", "second"),
    ("mouse", "There was a {}mouse under the desk.", "wireless", "little"),
    ("bass", "He talked about the {}bass all evening.", "electric", "same"),
    ("club", "She took a look at the {}club and nodded.", "chess", "new"),
    ("plant", "They wanted to move the {}plant next year.", "nuclear", "whole"),
    ("cell", "The picture showed a {}cell from above.", "prison", "typical"),
    ("key", "He could not find the {}key at first.", "piano", "right"),
    ("ring", "Everyone was looking at the {}ring by then.", "boxing", "other"),
    ("file", "Please hand me the {}file on the table.", "nail", "large"),
    ("court", "They met outside the {}court at nine.", "basketball", "old"),
    ("trunk", "The boy touched the {}trunk with one hand.", "tree", "huge"),
    ("scale", "She asked about the {}scale once more.", "musical", "usual"),
    ("bark", "What he remembered was the {}bark and little else.", "birch", "strange"),
    ("port", "We had trouble with the {}port last week.", "serial", "first"),
    ("chip", "A {}chip had fallen on the floor.", "potato", "tiny"),
    ("jam", "They complained about the {}jam again.", "traffic", "awful"),
    ("bow", "The {}man picked up his bow and waited.", "hunting", "tall"),
    ("pupil", "The {}doctor looked closely at the pupil.", "eye", "young"),
    ("organ", "The {}team examined the organ on Monday.", "transplant", "entire"),
    ("note", "The {}student missed a note near the end.", "violin", "new"),
    ("draft", "The {}officer mentioned the draft twice.", "army", "other"),
    ("mine", "The {}crew reached the mine at dusk.", "bomb", "second"),
    ("star", "The {}magazine had a story about a star.", "astronomy", "latest"),
    ("table", "The {}expert made a table for us.", "database", "local"),
    ("charge", "The {}teacher explained the charge to them.", "physics", "older"),
    ("suit", "The {}firm lost the suit in March.", "law", "small"),
    ("bill", "The {}members argued over the bill for hours.", "senate", "remaining"),
    ("interest", "The {}manager spoke about interest at length.", "loan", "former"),
    ("root", "The {}class had to find the root by Friday.", "algebra", "whole"),
    ("sentence", "The {}report quoted the sentence in full.", "trial", "final"),
)


@dataclass(frozen=True)
class Triple:
    """One word in three sentences."""

    word: str
    with_cue: str
    without_cue: str
    neutral: str

    def span(self, sentence: str) -> tuple[int, int]:
        """The characters of the word's last occurrence, in any case."""
        # Scripts that put no space between words have no word boundary to look for.
        spaced = ord(self.word[0]) < 0x0E00
        pattern = rf"(?<!\w){re.escape(self.word)}(?!\w)" if spaced else re.escape(self.word)
        matches = list(re.finditer(pattern, sentence, re.IGNORECASE))
        if not matches:
            raise ValueError(
                f"The word {self.word!r} is not in {sentence!r}. It must stand as a whole word in all three "
                "sentences of its triple."
            )
        return matches[-1].span()


def read_triples(source: TripleSource | None) -> list[Triple]:
    """The built-in set for None; else mappings with `Triple`'s keys, or a JSON or JSON Lines file of them."""
    if source is None:
        return [
            Triple(word, frame.format(f"{cue} "), frame.format(""), frame.format(f"{neutral} "))
            for word, frame, cue, neutral in _FRAMES
        ]
    rows = _read_file(Path(source)) if isinstance(source, str | os.PathLike) else source
    names = [field.name for field in fields(Triple)]
    triples: list[Triple] = []
    for row in rows if isinstance(rows, Iterable) and not isinstance(rows, Mapping) else [rows]:
        if not isinstance(row, Mapping) or not all(
            isinstance(row.get(n), str) and row[n].strip() for n in names
        ):
            raise ValueError(
                f"Triple {len(triples) + 1} is {row!r:.100}. Give a mapping with text under each of "
                f"{', '.join(names)}."
            )
        triple = Triple(row["word"].strip(), *(row[name] for name in names[1:]))
        for sentence in (triple.with_cue, triple.without_cue, triple.neutral):
            triple.span(sentence)
        triples.append(triple)
    if not triples:
        raise ValueError("There are no triples. Give at least one, or leave them out for the built-in set.")
    return triples


def _read_file(path: Path) -> list[object]:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file of triples at {path}. Give a JSON or JSON Lines file.")
    try:
        text = path.read_text(encoding="utf-8-sig")
        if text.lstrip().startswith("["):
            return json.loads(text)
        return [json.loads(line) for line in text.split("\n") if line.strip()]
    except ValueError as error:
        raise ValueError(
            f"{path} can't be read ({error}). Give UTF-8 JSON: a list of triples, or one on each line."
        ) from error
