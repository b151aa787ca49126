"""WikiText's lines, regrouped into articles."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise

from hrope_hf.data.documents import MAX_DOCUMENT_CHARACTERS, Document, too_long

_WIKITEXT_TITLE = re.compile(r" = [^=\s][^\r\n]* =")
_WIKITEXT_LOOKAHEAD = 10


def sniff_wikitext(lines: Iterator[Document]) -> tuple[bool, Iterator[Document]]:
    """Whether the first visible line is a WikiText title, and all of the lines again."""
    head = []
    for line in lines:
        head.append(line)
        if line.text.strip() or len(head) == _WIKITEXT_LOOKAHEAD:
            break
    found = bool(head) and _is_title(head[-1].text) and head[-1].paragraph_starts is None
    return found, chain(head, lines)


def regroup_wikitext(lines: Iterable[Document], name: str) -> Iterator[Document]:
    """Make an article of each title and the lines under it, and a paragraph of each line.

    Formulas and table legends can look like titles, but a real one has a blank line on both sides. In a
    copy whose blank lines were filtered out, as seen after its first title, the look alone has to do.
    """
    paragraphs: list[str] = []
    number, size, place = 0, 0, ""
    after_blank = has_blanks = True
    for line, following in pairwise(chain(lines, [Document("", "", "")])):
        text, before_blank = line.text.strip(), not following.text.strip()
        if text and not paragraphs:
            has_blanks, place = before_blank, line.place
        elif _is_title(line.text) and ((after_blank and before_blank) or not has_blanks):
            yield Document(f"{name}#{number}", "\n\n".join(paragraphs), place)
            paragraphs, number, size, place = [], number + 1, 0, line.place
        if text:
            paragraphs.append(text)
            size += len(text)
            if size > MAX_DOCUMENT_CHARACTERS:
                raise too_long(place)
        after_blank = not text
    yield Document(f"{name}#{number}", "\n\n".join(paragraphs), place)


def _is_title(line: str) -> bool:
    return _WIKITEXT_TITLE.fullmatch(line.rstrip()) is not None
