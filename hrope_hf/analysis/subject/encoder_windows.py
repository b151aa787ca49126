"""Windows for any model. An encoder's also end in special tokens, such as BERT's [SEP]."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from .sampling import Window, seeded_sample
from .subject import Subject

_IDS = ("input_ids", "paragraph_ids", "sentence_ids")


def any_windows(subject: Subject, index: int) -> list[Window]:
    """`subject.windows(index)`, for an encoder too."""
    if subject.is_causal:
        return subject.windows(index)
    tokenizer, document = subject.tokenizer, subject.documents[index]
    structure = {name: document.get(name) for name in ("paragraph_starts", "sentence_starts")}
    encoding = tokenizer.encode_structured(
        document["text"], **structure, add_special_tokens=False, verbose=False
    )
    frame = tokenizer("a", return_special_tokens_mask=True)
    marks = frame["special_tokens_mask"]
    prefix, suffix = (
        frame["input_ids"][: marks.index(0)],
        frame["input_ids"][len(marks) - marks[::-1].index(0) :],
    )
    room = token_limit(subject) - len(prefix) - len(suffix)
    starts = range(0, len(encoding["input_ids"]), room)
    windows = []
    for number in seeded_sample(
        len(starts), subject.settings.max_windows_per_document, subject.seed_of(index)
    ):
        tokens, *levels = (encoding[name][starts[number] : starts[number] + room] for name in _IDS)
        padded = (np.pad(np.subtract(ids, ids[0]), (len(prefix), len(suffix)), "edge") for ids in levels)
        windows.append(whole_window(subject, prefix + tokens + suffix, *padded))
    return windows


def text_window(subject: Subject, text: str) -> tuple[Window, np.ndarray]:
    """A short text as one window, and each token's span of characters, [T, 2]."""
    subject.require_rules()
    encoding = subject.tokenizer(text, return_offsets_mapping=True, verbose=False)
    if len(encoding["input_ids"]) > token_limit(subject):
        raise ValueError(
            f"The text that begins {text[:30]!r} has {len(encoding['input_ids'])} tokens, and the context is "
            f"{token_limit(subject)}. Shorten it, or raise the context."
        )
    return whole_window(subject, *(encoding[name] for name in _IDS)), np.array(encoding["offset_mapping"])


def token_limit(subject: Subject) -> int:
    # RoBERTa's config counts two positions that no token can have. Its tokenizer knows the true limit.
    return subject.context if subject.is_causal else min(subject.context, subject.tokenizer.model_max_length)


def ordinary_tokens(subject: Subject, window: Window) -> np.ndarray:
    """Which tokens to measure, bool [T]: neither special ones, nor a causal model's first.

    That one is the attention sink. Its states are so unlike any other's that it would sway a mean by itself.
    """
    ordinary = ~np.isin(window.input_ids, subject.special_ids)
    ordinary[:1] &= not subject.is_causal
    return ordinary


def whole_window(
    subject: Subject, tokens: Sequence[int], paragraphs: ArrayLike, sentences: ArrayLike
) -> Window:
    vocabulary = subject.model.config.get_text_config().vocab_size
    if max(tokens, default=0) >= vocabulary:
        raise ValueError(
            f"The text has a token beyond the model's {vocabulary}. Use the model's own tokenizer."
        )
    # No analysis edits these windows, so nothing reads where they were cut.
    flags = ("first_cut", "last_cut", "starts_mid_sentence", "opens_document", "closes_document")
    return Window(
        np.array(tokens),
        np.array(paragraphs),
        np.array(sentences),
        labels=None,
        **dict.fromkeys(flags, False),
    )
