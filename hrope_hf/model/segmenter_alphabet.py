"""What the rules know about characters and words.

The rules read a small alphabet. Each character is replaced by one that stands for all of its kind.
"""

import string
import unicodedata

SPACE, SILENT, ACCENT = " ", "\u200b", "\u0301"
DOT, MARK, WIDE_STOP, ELLIPSIS = ".", "!", "。", "…"
COMMA, COLON, DASH, BULLET, STAR = ",", ":", "-", "•", "*"
QUOTE, OPEN_QUOTE, CLOSE_QUOTE = '"', "“", "”"
DIGIT, SYMBOL, EMOJI = "0", "$", "😀"
# Letters outside ASCII. A script without case counts as capitals, as any of its words may open a sentence.
SMALL, CAPITAL, IDEOGRAPH = "é", "É", "中"

SMALL_LETTERS = frozenset(string.ascii_lowercase + SMALL)
LETTERS = frozenset(string.ascii_letters + SMALL + CAPITAL)

_KINDS = {
    SILENT: "\u00ad\u200b\u200c\u200d\u200e\u200f\u2060\ufe0e\ufe0f\ufeff",
    DOT: ".",
    MARK: "!?．‼‽⁇⁈⁉؟۔",
    WIDE_STOP: "。｡！？।॥",
    ELLIPSIS: "…",
    # A stop inside a Chinese title's brackets belongs to the title, so they go on like a comma.
    COMMA: ",，、،؛；：》〉",
    COLON: ":;",
    DASH: "-‐‑‒–—―",
    BULLET: "•‣⁃",
    STAR: "*",
    QUOTE: "\"'`_’",
    OPEN_QUOTE: "“‘„‚«‹「『《〈¿¡",
    # Raised digits and daggers are note marks, which trail a stop as a closing quote does.
    CLOSE_QUOTE: "”»›」』¹²³⁰⁴⁵⁶⁷⁸⁹†‡",
    DIGIT: string.digits + "０１２３４５６７８９",
    "(": "({（【",
    ")": ")}）】",
    "[": "[",
    "]": "]",
    "\n": "\n",
    "\r": "\r",
}
_STAND_INS = {character: kind for kind, characters in _KINDS.items() for character in characters}
_STAND_INS |= {letter: letter for letter in string.ascii_letters}

ALPHABET = (*_KINDS, *string.ascii_letters, SPACE, ACCENT, SYMBOL, EMOJI, SMALL, CAPITAL, IDEOGRAPH)


def stand_in(character: str) -> str:
    """Return the member of ALPHABET that stands for a character."""
    if character in _STAND_INS:
        return _STAND_INS[character]
    if character.isspace():
        return SPACE
    point = ord(character)
    if 0x300 <= point < 0x370:
        return ACCENT
    if 0x2600 <= point < 0x27C0 or 0x2B00 <= point < 0x2B80 or 0x1F000 <= point < 0x20000:
        return EMOJI
    if point < 0xC0 or 0x2000 <= point < 0x3040:
        return SYMBOL
    if point >= 0x3040 or 0x1100 <= point < 0x1200:  # the second is decomposed Hangul
        return IDEOGRAPH
    # Case is kept for Latin, Greek and Cyrillic. Each further script would add states to every table.
    cased = point < 0x250 or 0x370 <= point < 0x480 or 0x1E00 <= point < 0x1F00
    return SMALL if cased and unicodedata.category(character) == "Ll" else CAPITAL


def _spellings(words: str) -> frozenset[str]:
    """A word listed in lower case may be capitalised too. Case after the first letter is ignored."""
    return frozenset(spelling for word in words.split() for spelling in (word, word.capitalize()))


# A full stop after one of these never ends a sentence: a name, an example or a list's item follows.
TITLES = _spellings(
    "mr mrs dr prof Ms Messrs Mme Mlle St Mt Ft Rev Fr Hon Gov Sen Rep Pres Gen Col Maj Capt Lt Sgt Adm"
    " v vs cf viz e.g i.e Ph a b c d e f"
)
# A full stop after one of these ends a sentence only before a capital or an opening quote.
ABBREVIATIONS = _spellings(
    "etc al inc ltd co corp bros dept univ jr sr esq ave blvd rd st a.m p.m"
    " no nos vol vols pp ch sec fig figs eq eqs ref ed eds op ca approx est esp incl ext tel"
    " ft lb lbs oz sq min hr hrs jan feb Mar apr jun jul aug sep sept oct nov dec I"
)
