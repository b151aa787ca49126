"""Steps from character offsets: the caller's own boundaries, and tokenizers that discard whitespace."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np

from .segmenter import NONE, PARAGRAPH
from .segmenter_bytes import TOKEN_END, ByteMachine
from .segmenter_compile import ORDINARY, Spelling
from .segmenter_rows import ID_NAMES, as_rows, samples_by_row
from .segmenter_rules import UNSEEN

_WHITESPACE = np.array([chr(point).isspace() for point in range(0x3002)])


def check_starts(name: str, starts: Any, text: str | Sequence[str]) -> list[np.ndarray | None]:
    """Return the caller's boundaries as one array for each text, or say what is wrong with them."""
    texts, lists = ([text], [starts]) if isinstance(text, str) else (text, starts)
    if lists is None:
        return [None] * len(texts)
    if len(lists) != len(texts):
        raise ValueError(
            f"{name} has {len(lists)} entries for {len(texts)} texts. Give one list for each text."
        )
    return [None if one is None else _check_offsets(name, one, texts[at]) for at, one in enumerate(lists)]


def _check_offsets(name: str, starts: Any, text: str) -> np.ndarray:
    offsets = np.asarray(starts)
    if offsets.ndim != 1 or (offsets.size and offsets.dtype.kind not in "iu"):
        raise ValueError(f"{name} must be a list of whole numbers: character offsets into the text.")
    offsets = offsets.astype(np.int64)
    outside = offsets[(offsets < 0) | (offsets > len(text))]
    if outside.size:
        raise ValueError(
            f"{name} holds {outside[0]}, but the text has {len(text)} characters. "
            "Give offsets in characters from 0, not in bytes or tokens."
        )
    if (np.diff(offsets) < 0).any():
        raise ValueError(f"{name} must be in ascending order. Sort the offsets.")
    return offsets


def structured_steps(
    encoded: Any,
    texts: Sequence[str],
    paragraph_starts: Sequence[np.ndarray | None],
    sentence_starts: Sequence[np.ndarray | None],
) -> list[np.ndarray]:
    """Return each row's steps under the caller's boundaries. A level that is None keeps the rules' steps."""
    visible = [visible_characters(text) for text in texts]
    rows = []
    for encoding, sample, *ruled in zip(
        encoded.encodings,
        samples_by_row(encoded),
        *(as_rows(encoded[name]) for name in ID_NAMES),
        strict=True,
    ):
        places = first_visible(visible[sample], encoding.offsets)
        opens_paragraph, opens_sentence = (
            np.diff(ids, prepend=0) > 0 if starts is None else opens_unit(places, starts)
            for ids, starts in zip(ruled, (paragraph_starts[sample], sentence_starts[sample]), strict=True)
        )
        rows.append(np.where(opens_paragraph, PARAGRAPH, opens_sentence))
    return rows


def visible_characters(text: str) -> np.ndarray:
    """Return the offsets of the characters that aren't whitespace, followed by the text's length."""
    points = np.frombuffer(text.encode("utf-32-le"), dtype="<u4")
    return np.append(np.flatnonzero(~_WHITESPACE.take(points, mode="clip")), len(text))


def first_visible(visible: np.ndarray, offsets: Sequence[tuple[int, int]]) -> np.ndarray:
    """Return the offset of each token's first visible character, or -1 where it has none."""
    spans = np.fromiter(chain.from_iterable(offsets), np.int64, 2 * len(offsets)).reshape(-1, 2)
    places = visible.take(np.searchsorted(visible, spans[:, 0]), mode="clip")
    return np.where(places < spans[:, 1], places, -1)


def opens_unit(places: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Mark the tokens, placed by `first_visible`, that are the first at or after one of `starts`."""
    tokens = np.flatnonzero(places >= 0)
    units = np.searchsorted(starts, places[tokens], side="right")
    opens = np.zeros(len(places), dtype=bool)
    opens[tokens[1:]] = np.diff(units) > 0
    return opens


class TextReader:
    """Runs the byte machine over the text under each token, and the whitespace that was dropped before it."""

    def __init__(self, machine: ByteMachine, controls: Mapping[int, Spelling]) -> None:
        self._transitions, self._steps = machine.transitions.tolist(), machine.steps.tolist()
        self._controls = controls
        self._read = lru_cache(maxsize=1 << 16)(self._read_token)

    def _read_token(self, state: int, owed: int, piece: str | Spelling) -> tuple[int, int, int]:
        """Return the next state, the step still owed and the token's step, as `compile_segmenter` does."""
        first, later = UNSEEN, NONE
        for symbol in (*(piece.encode() if isinstance(piece, str) else piece), TOKEN_END):
            step, state = self._steps[state][symbol], self._transitions[state][symbol]
            if first == UNSEEN:
                first = step
            elif step > later:
                later = step
        return (state, owed, NONE) if first == UNSEEN else (state, later, max(first, owed))

    def steps(self, encoding: Any, texts: Sequence[Any]) -> list[int]:
        """Return the steps of one row. `texts` is the text and its pair, each a string or a list of words."""
        read, steps = self._read, []
        state = owed = 0
        for piece in self._pieces(encoding, texts):
            state, owed, step = read(state, owed, piece)
            steps.append(step)
        return steps

    def _pieces(self, encoding: Any, texts: Sequence[Any]) -> Iterator[str | Spelling]:
        controls, ids, mask = self._controls, encoding.ids, encoding.attention_mask
        sources = encoding.sequence_ids
        if not isinstance(texts[0], str):  # offsets count from the start of each word
            sources = [
                None if word is None else (at, word)
                for at, word in zip(sources, encoding.word_ids, strict=True)
            ]
        text, current, done = "", None, 0
        for token, live, source, (start, end) in zip(ids, mask, sources, encoding.offsets, strict=True):
            if not live:
                yield ""
            elif source is None:
                yield controls.get(token, ORDINARY)
            elif source != current:
                text = texts[source] if isinstance(source, int) else texts[source[0]][source[1]]
                current, done = source, end
                yield controls.get(token) or " " + text[start:end]
            else:
                yield controls.get(token) or text[done:end]
                done = end
