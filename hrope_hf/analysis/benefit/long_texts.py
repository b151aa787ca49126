"""Texts of one length, on which to compare how far models read."""

from collections.abc import Iterable

from transformers import PreTrainedTokenizerBase

MOST_CHARACTERS = 16  # for a token, on average; the rest of a document is never tokenized


def long_texts(
    texts: Iterable[str], tokenizer: PreTrainedTokenizerBase, length: int, count: int
) -> tuple[list[str], int]:
    """The first `count` texts that reach `length` tokens, or else the longest, cut to it; and that length."""
    chosen: list[str] = []
    longest = 0
    for text in texts:
        ends = tokenizer(
            text[: MOST_CHARACTERS * length], truncation=True, max_length=length, return_offsets_mapping=True
        )["offset_mapping"]
        if len(ends) > longest:
            chosen, longest = [], len(ends)
        if ends and len(ends) == longest and (cut := text[: max(end for _, end in ends)]) not in chosen:
            chosen.append(cut)
        if longest == length and len(chosen) == count:
            break
    return chosen[:count], longest
