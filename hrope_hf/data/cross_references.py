"""Generated text that can only be predicted by counting paragraphs: a positive control, never evidence."""

import random
from functools import cache

CROSS_REFERENCES = "cross-references"
DOCUMENTS = {"train": 1000, "validation": 100, "test": 100}
PARAGRAPHS = 48  # in a document, which is then about 1,100 tokens
BACK = 3

_HEADINGS = (
    "Amber Birch Cedar Delta Ember Fjord Grove Heron Inlet Jade Kelp Larch Maple North Otter Pearl "
    "Quartz Raven Slate Thorn Umber Vale Wren Xenon Yarrow Zinc Acorn Brook Coral Dune Elm Flint"
)
# A paragraph takes the first 2 to 23 words, so neither tokens nor sentences tell how far back another began.
_WORDS = (
    "comes first. Then rain falls. Rivers slowly rise. Boats leave port. Wind fills sails. "
    "Night hides land. Stars guide crews. Morning brings home"
)


@cache
def cross_references(split: str) -> tuple[str, ...]:
    """Each paragraph opens with a heading, and closes with the one three paragraphs back, in brackets."""
    # Of its methods, only `random` gives the same numbers in every Python.
    draw = random.Random(f"{CROSS_REFERENCES} {split}").random
    names, words = _HEADINGS.split(), _WORDS.split()

    def document() -> str:
        headings = [names[int(draw() * len(names))] for _ in range(PARAGRAPHS)]
        paragraphs = []
        for number, heading in enumerate(headings):
            body = " ".join(words[: 2 + int(draw() * (len(words) - 1))]).removesuffix(".")
            citation = f" ({headings[number - BACK]})" if number >= BACK else ""
            paragraphs.append(f"{heading} {body}{citation}.")
        return "\n\n".join(paragraphs)

    return tuple(document() for _ in range(DOCUMENTS[split]))
