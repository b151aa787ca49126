"""The one definition of the `prose`, `lines` and `code` rules: a finite-state machine over characters.

A boundary is never placed at a stop. The machine remembers the stop, and decides when it reads the first
character of what follows. So no decision needs a later character.
"""

from enum import IntEnum
from typing import Literal, NamedTuple, TypeAlias, get_args

from .segmenter import NONE, PARAGRAPH, SENTENCE
from .segmenter_alphabet import (
    ABBREVIATIONS,
    ACCENT,
    BULLET,
    CAPITAL,
    CLOSE_QUOTE,
    COLON,
    COMMA,
    DASH,
    DIGIT,
    DOT,
    ELLIPSIS,
    EMOJI,
    IDEOGRAPH,
    LETTERS,
    MARK,
    OPEN_QUOTE,
    QUOTE,
    SILENT,
    SMALL,
    SMALL_LETTERS,
    SPACE,
    STAR,
    TITLES,
    WIDE_STOP,
)

Rules: TypeAlias = Literal["prose", "lines", "code"]
RULES: tuple[Rules, ...] = get_args(Rules)

# In place of a step: the character can't be seen, so it doesn't decide its token's ids.
UNSEEN = -1


class Gap(IntEnum):
    """The whitespace since the last visible character."""

    NONE = 0
    SPACE = 1
    LINE = 2
    PARAGRAPH = 3
    START = 4  # nothing visible yet


class Stop(IntEnum):
    """Closing punctuation that waits for the next character, by what may open a sentence after it."""

    NONE = 0
    FULL = 1  # anything, after whitespace
    LOOSE = 2  # the same, but set off by a space as in WikiText, where a closing quote is set off too
    QUOTED = 3  # inside a quote or bracket: anything but a small letter or a dash ("Why?" he asked)
    DOUBTFUL = 4  # an abbreviation or an ellipsis: a capital or an opening quote
    WIDE = 5  # CJK or Devanagari: anything, with or without whitespace


# What the current word is, where it isn't the first letters of an abbreviation.
BETWEEN, PLAIN, INITIAL = "", "<plain>", "<initial>"
FIRST = "<first>"  # nothing yet in the sentence or since a colon: the place for a list marker
LABEL, LONG_LABEL, MARKER = "<1>", "<12>", "<1.>"
AFTER_DOT, AFTER_COLON = "<.>", "<:>"
BRACKET, CITATION = "<[>", "<[1>"

_PREFIXES = frozenset(word[:end] for word in TITLES | ABBREVIATIONS for end in range(1, len(word) + 1))
_STOPS = frozenset({DOT, MARK, WIDE_STOP, ELLIPSIS})
_CLOSERS = frozenset({CLOSE_QUOTE, ")", "]"})
_NEVER_OPEN = _STOPS | _CLOSERS | {COMMA, COLON, EMOJI, ACCENT}


class Context(NamedTuple):
    """All that the machine remembers."""

    word: str = FIRST
    stop: Stop = Stop.NONE
    gap: Gap = Gap.NONE
    in_list: bool = False  # a list marker has come, and no stop since
    after_cr: bool = False


START = Context(gap=Gap.START)
CLOSED = Context(gap=Gap.PARAGRAPH)
OPENED = Context()  # just after a sentence's step
MID_WORD = Context(PLAIN)


def advance(rules: Rules, context: Context, character: str) -> tuple[Context, int]:
    """Read one member of ALPHABET. Return the new context, and the character's step or UNSEEN."""
    if character == SILENT:
        return context, UNSEEN
    if character in (SPACE, "\n", "\r"):
        return _read_whitespace(rules, context, character), UNSEEN
    if context.gap >= Gap.PARAGRAPH:
        step = PARAGRAPH if context.gap == Gap.PARAGRAPH else NONE
        context = START
    elif context.gap == Gap.LINE if rules == "code" else _opens_sentence(context, character):
        step = SENTENCE
        context = OPENED
    else:
        step = NONE
    return MID_WORD if rules == "code" else _read_visible(context, character), step


def coarsen(context: Context) -> Context:
    """Forget what only ASCII can continue. Done before any other character, it keeps the tables small."""
    word, stop, gap, in_list, _ = context
    if word == BRACKET:
        word, gap = BETWEEN, max(gap, Gap.SPACE)
    elif word in LETTERS:
        word = INITIAL
    elif word not in (FIRST, BETWEEN, INITIAL, CITATION):
        word = PLAIN
    return Context(word, stop, gap, in_list)


def _read_whitespace(rules: Rules, context: Context, character: str) -> Context:
    if context.gap >= Gap.PARAGRAPH:
        return context
    word, stop, gap, in_list, after_cr = context
    if character == "\r" or (character == "\n" and not after_cr):
        if rules == "lines" or gap == Gap.LINE:
            return CLOSED
        gap = Gap.LINE
    in_list |= word == MARKER and rules == "prose"
    if word in (FIRST, AFTER_COLON, MARKER):
        word = FIRST
    elif word not in (BRACKET, CITATION):
        word = BETWEEN
    return Context(word, stop, max(gap, Gap.SPACE), in_list, character == "\r")


def _opens_sentence(context: Context, character: str) -> bool:
    word, stop, gap, in_list, _ = context
    if gap == Gap.LINE and in_list and character in (DIGIT, DASH, STAR, BULLET):
        return True
    if not stop or word == CITATION or character in _NEVER_OPEN:
        return False
    if word == BRACKET:
        # The bracket was held back in case it began a citation. It didn't.
        return character != DIGIT and stop != Stop.DOUBTFUL
    if character == "[":
        return False
    if stop == Stop.WIDE:
        return gap != Gap.NONE or character not in (QUOTE, STAR)
    if gap == Gap.NONE:
        # Decimals, addresses and file names go on. Chinese puts no space after a Latin stop.
        return stop == Stop.FULL and character == IDEOGRAPH
    if stop == Stop.DOUBTFUL:
        return character.isupper() or character in (IDEOGRAPH, QUOTE, OPEN_QUOTE)
    if stop == Stop.QUOTED:
        return character not in SMALL_LETTERS and character != DASH
    return stop == Stop.FULL or character != QUOTE


def _read_visible(context: Context, character: str) -> Context:
    if character in _STOPS:
        word, stop = _read_stop(context, character)
    elif context.stop and (trailing := _read_trailing(context, character)):
        word, stop = trailing
    elif context.word == AFTER_COLON and character == ")":
        word, stop = PLAIN, Stop.DOUBTFUL  # a smiley often stands in for a full stop
    else:
        word, stop = _extend_word(context.word, character), Stop.NONE
    return Context(word, stop, Gap.NONE, context.in_list and not stop)


def _read_stop(context: Context, character: str) -> tuple[str, Stop]:
    word, stop, gap, _, _ = context
    if character == WIDE_STOP or stop == Stop.WIDE:
        return PLAIN, Stop.WIDE
    if character == ELLIPSIS or (character == DOT and stop and (gap or word == AFTER_DOT)):
        return AFTER_DOT, Stop.DOUBTFUL
    if gap and word == BETWEEN:
        return AFTER_DOT, Stop.LOOSE
    if character == MARK:
        return PLAIN, Stop.FULL
    if word in (LABEL, LONG_LABEL):
        return MARKER, Stop.NONE
    # A letter straight after a short form starts a new word, so that each letter of U.S.A. is an initial.
    dotted = word + DOT if word + DOT in _PREFIXES else BETWEEN
    if word in TITLES:
        return dotted, Stop.NONE
    if word in ABBREVIATIONS or word in SMALL_LETTERS:
        return dotted, Stop.DOUBTFUL
    if word == INITIAL or word in LETTERS:
        return dotted, Stop.NONE
    return AFTER_DOT, Stop.FULL


def _read_trailing(context: Context, character: str) -> tuple[str, Stop] | None:
    """Read what may trail a stop without cancelling it. Return None for anything else."""
    word, stop, gap, _, _ = context
    if word == CITATION:
        return PLAIN if character == "]" else CITATION, stop
    if word == BRACKET and character == DIGIT:
        return CITATION, stop
    if character == "[":
        return BRACKET if gap else CITATION, Stop.FULL if stop in (Stop.LOOSE, Stop.QUOTED) else stop
    if character == COLON and gap:
        return AFTER_COLON, stop
    if word == AFTER_COLON and character in "-()DP":
        return AFTER_COLON if character == DASH else PLAIN, stop
    if character in (EMOJI, STAR):
        return PLAIN, stop
    if character in _CLOSERS or character in (QUOTE, OPEN_QUOTE):
        return PLAIN, Stop.QUOTED if stop in (Stop.FULL, Stop.LOOSE) else stop
    return None


def _extend_word(word: str, character: str) -> str:
    starts = word in (BETWEEN, FIRST)
    if character in LETTERS:
        if word + character.lower() in _PREFIXES and not starts:
            return word + character.lower()
        if starts or word.endswith(DOT):
            return INITIAL if character in (SMALL, CAPITAL) else character
        return PLAIN
    if character == ACCENT:
        return INITIAL if word == INITIAL or word in LETTERS else PLAIN
    if character == DIGIT:
        return {FIRST: LABEL, MARKER: LABEL, LABEL: LONG_LABEL}.get(word, PLAIN)
    if word == FIRST and character in (DASH, STAR, BULLET):
        return MARKER
    if word in (LABEL, LONG_LABEL, MARKER) and character == ")":
        return MARKER
    if character == COLON:
        return AFTER_COLON
    if character in (DASH, COMMA, OPEN_QUOTE, "(", "[") or (starts and character in (QUOTE, STAR)):
        return BETWEEN
    return PLAIN
