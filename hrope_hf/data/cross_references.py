"""Generated text that can only be predicted by counting paragraphs: a positive control, never evidence."""

import random
from functools import cache

CROSS_REFERENCES = "cross-references"
DOCUMENTS = {"train": 1000, "validation": 100, "test": 100}
PARAGRAPHS = 48  # in a document, which is then about 1,000 tokens
BACK = 3

_HEADINGS = (
    "Amber Birch Cedar Delta Ember Fjord Grove Heron Inlet Jade Kelp Larch Maple North Otter Pearl "
    "Quartz Raven Slate Thorn Umber Vale Wren Xenon Yarrow Zinc Acorn Brook Coral Dune Elm Flint"
)


@cache
def cross_references(split: str) -> tuple[str, ...]:
    """Each paragraph opens with a heading, and closes with the one three paragraphs back."""
    # Of its methods, only `random` gives the same numbers in every Python.
    draw = random.Random(f"{CROSS_REFERENCES} {split}").random
    names = _HEADINGS.split()

    def document() -> str:
        headings = [names[int(draw() * len(names))] for _ in range(PARAGRAPHS)]
        paragraphs = []
        for number, heading in enumerate(headings):
            # Its length varies, so neither tokens nor sentences tell how far back another paragraph is.
            # Every sentence repeats the heading: with one mention, small models are slow to learn to copy.
            words = [heading, "comes", "next."] * 8
            body = " ".join(words[: 3 + int(draw() * 22)]).removesuffix(".")
            paragraphs.append(f"{body} see {headings[number - BACK]}" if number >= BACK else body)
        return "\n\n".join(paragraphs)

    return tuple(document() for _ in range(DOCUMENTS[split]))
