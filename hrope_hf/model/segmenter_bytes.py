"""The rules as a table over UTF-8 bytes, because a token may hold only part of a character."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

import numpy as np

from .segmenter import NONE, PARAGRAPH
from .segmenter_alphabet import ALPHABET, CLOSE_QUOTE, EMOJI, IDEOGRAPH, QUOTE, SYMBOL, stand_in
from .segmenter_rules import CLOSED, MID_WORD, OPENED, RULES, START, UNSEEN, Rules, advance, coarsen

# Symbols beyond the 256 bytes: the end of each token, and the special tokens that begin and close a text.
TOKEN_END, BEGIN, CLOSE = 256, 257, 258

# A token that stops inside a character steps if every way to finish the character would. These bytes
# begin both punctuation and rare spaces, which would delay each paragraph that opens with a curly
# quote, so they are taken for the punctuation.
_GUESSES = {b"\xe2": CLOSE_QUOTE, b"\xe2\x80": QUOTE, b"\xe3": CLOSE_QUOTE, b"\xe3\x80": CLOSE_QUOTE}
_GUESSES |= {b"\xef": CLOSE_QUOTE}

_LANDMARKS = (START, CLOSED, OPENED, MID_WORD)
_START, _CLOSED, _OPENED, _MID_WORD = range(len(_LANDMARKS))

Move: TypeAlias = tuple[int, int]  # the next state and the step


@dataclass(frozen=True, eq=False)
class ByteMachine:
    """One rule set, free of any vocabulary. State 0 starts a text.

    Attributes:
        transitions: int32 [states, 259], the next state after each byte, TOKEN_END, BEGIN and CLOSE.
        steps: int8 [states, 259], the step there, or UNSEEN.
    """

    transitions: np.ndarray
    steps: np.ndarray


@dataclass(frozen=True, eq=False)
class _Unfinished:
    """The first bytes of a character: what each of the 64 continuation bytes leads to."""

    endings: tuple["str | _Unfinished", ...]
    kinds: frozenset[str]  # the members of ALPHABET that it is taken for


@cache
def _unfinished(endings: tuple[str | _Unfinished, ...], guess: str | None = None) -> _Unfinished:
    kinds = frozenset().union(*({end} if isinstance(end, str) else end.kinds for end in set(endings)))
    return _Unfinished(endings, frozenset({guess}) if guess else kinds)


@cache
def _first_bytes() -> list[str | _Unfinished]:
    """Return what each byte is, read between characters. A byte that can't be there is a symbol."""

    def block(start: int, prefix: bytes) -> _Unfinished:
        kinds = tuple(stand_in(chr(point)) for point in range(start, start + 64))
        return _unfinished(kinds, _GUESSES.get(prefix))

    def uniform(kind: str) -> _Unfinished:
        return _unfinished((_unfinished((kind,) * 64),) * 64)

    first: list[str | _Unfinished] = [stand_in(chr(byte)) for byte in range(128)]
    first += [SYMBOL] * 128
    for byte in range(0xC2, 0xE0):
        first[byte] = block((byte - 0xC0) << 6, bytes([byte]))
    for byte in range(0xE0, 0xF0):
        # Three bytes never encode a character below U+0800.
        starts = [max(0x800, (byte - 0xE0) << 12 | second << 6) for second in range(64)]
        blocks = tuple(block(start, bytes([byte, 0x80 + second])) for second, start in enumerate(starts))
        first[byte] = _unfinished(blocks, _GUESSES.get(bytes([byte])))
    first[0xF0] = _unfinished(tuple(uniform(EMOJI if second == 0x1F else IDEOGRAPH) for second in range(64)))
    first[0xF1:0xF5] = [_unfinished((uniform(IDEOGRAPH),) * 64)] * 4
    return first


def minimise(transitions: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find the states that no input tells apart. Return one state of each group, and each state's group."""
    groups = number_rows(outputs)
    while True:
        finer = number_rows(np.column_stack([groups, groups[transitions]]))
        if finer.max() == groups.max():
            return np.unique(groups, return_index=True)[1], groups
        groups = finer


def number_rows(rows: Iterable[np.ndarray]) -> np.ndarray:
    """Give equal rows one number, in order of first appearance."""
    numbers: dict[bytes, int] = {}
    return np.array([numbers.setdefault(row.tobytes(), len(numbers)) for row in rows], dtype=np.int32)


class _Builder:
    """Lists the contexts that the rules can reach, then adds the states inside a character."""

    def __init__(self, rules: Rules) -> None:
        contexts = list(_LANDMARKS)
        numbers = {context: number for number, context in enumerate(contexts)}
        self.moves: list[dict[str, Move]] = []
        self.coarse: list[int] = []
        for context in contexts:  # grows as it goes
            results = {character: advance(rules, context, character) for character in ALPHABET}
            coarse = coarsen(context)
            for found in [coarse, *(after for after, _ in results.values())]:
                if found not in numbers:
                    numbers[found] = len(contexts)
                    contexts.append(found)
            self.moves.append({key: (numbers[after], step) for key, (after, step) in results.items()})
            self.coarse.append(numbers[coarse])
        self.partial: dict[tuple[Move, ...], int] = {}
        self.known: dict[tuple[int, _Unfinished], Move] = {}

    def read(self, state: int, what: str | _Unfinished) -> Move:
        if isinstance(what, str):
            return self.moves[state][what]
        if (state, what) not in self.known:
            step = min(self.moves[state][kind][1] for kind in what.kinds)
            # The row's last move is TOKEN_END's. After a step there, the character is read in the new unit.
            settled = -1
            if step > NONE:
                settled = self.read(_START if step == PARAGRAPH else _OPENED, what)[0]
            moves = {ending: self.read(state, ending) for ending in dict.fromkeys(what.endings)}
            row = (*map(moves.__getitem__, what.endings), (settled, step))
            number = self.partial.setdefault(row, len(self.moves) + len(self.partial))
            self.known[state, what] = number, UNSEEN
        return self.known[state, what]

    def build(self) -> np.ndarray:
        """Return every move, [states, 259, 2]."""
        first = _first_bytes()
        whole = np.empty((len(self.moves), CLOSE + 1, 2), dtype=np.int32)
        for state in sorted(set(self.coarse)):
            whole[np.equal(self.coarse, state), 128:256] = [self.read(state, what) for what in first[128:]]
        columns = [ALPHABET.index(what) for what in first[:128]]
        whole[:, :128] = np.array([list(moves.values()) for moves in self.moves])[:, columns]
        whole[:, TOKEN_END] = whole[:, BEGIN] = [(state, UNSEEN) for state in range(len(whole))]
        whole[_CLOSED, BEGIN] = _START, PARAGRAPH
        whole[:, CLOSE] = _CLOSED, NONE
        whole[_START, CLOSE] = _START, NONE

        # A character that is broken off counts as part of a word.
        partial = np.repeat(whole[[_MID_WORD]], len(self.partial), axis=0)
        partial[:, [*range(0x80, 0xC0), TOKEN_END]] = list(self.partial)
        table = np.concatenate([whole, partial])
        staying = np.flatnonzero(table[:, TOKEN_END, 0] < 0)
        table[staying, TOKEN_END, 0] = staying
        return table


@cache
def build_machine(rules: Rules) -> ByteMachine:
    """Return the smallest byte machine that follows a rule set."""
    if rules not in RULES:
        raise ValueError(f"There are no rules called {rules!r}. Choose one of: {', '.join(RULES)}.")
    table = _Builder(rules).build()
    transitions, steps = table[..., 0], table[..., 1].astype(np.int8)
    kept, groups = minimise(transitions, steps)
    return ByteMachine(groups[transitions[kept]], steps[kept])
