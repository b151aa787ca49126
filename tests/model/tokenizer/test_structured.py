"""The caller's own boundaries."""

import random

import numpy as np
import pytest


def test_given_boundaries_replace_the_rules(wrapped):
    encoded = wrapped("bytes").encode_structured("ab\n\nc d", [0, 1], [6])
    assert encoded.paragraph_ids == [0, 1, 1, 1, 1, 1, 1]
    assert encoded.sentence_ids == [0, 1, 1, 1, 1, 1, 2]


def test_a_level_left_out_follows_the_rules(wrapped):
    tokenizer, text = wrapped("bytes"), "a! bc\n\nd"
    own_paragraphs = tokenizer.encode_structured(text, paragraph_starts=[4])
    assert own_paragraphs.paragraph_ids == [0, 0, 0, 0, 1, 1, 1, 1]
    assert own_paragraphs.sentence_ids == [0, 0, 0, 1, 2, 2, 2, 3]
    own_sentences = tokenizer.encode_structured(text, sentence_starts=[])
    assert own_sentences.paragraph_ids == own_sentences.sentence_ids == [0, 0, 0, 0, 0, 0, 0, 1]
    assert tokenizer.encode_structured(text) == tokenizer(text)


def test_whitespace_stays_behind_and_empty_units_are_skipped(wrapped):
    encoded = wrapped("bytes").encode_structured(" a  b ", [0, 1, 2, 3, 5, 6], [])
    assert encoded.paragraph_ids == [0, 0, 0, 0, 1, 1]


@pytest.mark.parametrize("name", ["words", "merged", "wordpiece"])
def test_a_token_belongs_to_the_unit_of_its_first_visible_character(wrapped, messy_texts, name):
    rng = random.Random(0)
    for text in messy_texts[:60]:
        starts = sorted(rng.choices(range(len(text)), k=4))
        encoded = wrapped(name).encode_structured(text, starts, return_offsets_mapping=True)
        units, expected = [], []
        for start, end in encoded.offset_mapping:
            if visible := text[start:end].lstrip():
                units.append(sum(one <= end - len(visible) for one in starts))
            expected.append(max(len(set(units)) - 1, 0))
        assert encoded.paragraph_ids == expected


def test_fallback_bytes_are_placed_at_their_own_characters(wrapped):
    # The tokenizer gives all nine bytes one span. Before them come BOS and the prefix space.
    tokenizer = wrapped("fallback")
    assert tokenizer.encode_structured("世界中", [1, 2]).paragraph_ids == [0, 0, 0, 0, 0, 1, 1, 1, 2, 2, 2]
    rows = tokenizer.encode_structured(
        "世界中", [1, 2], truncation=True, max_length=6, return_overflowing_tokens=True
    )
    assert rows.paragraph_ids == [[0, 0, 0, 0, 0, 1], [0, 0, 0, 1, 1, 1]]


def test_batches_pad_and_overflow(wrapped):
    options = {"truncation": True, "max_length": 3, "return_overflowing_tokens": True, "return_tensors": "pt"}
    encoded = wrapped("bytes").encode_structured(
        ["abcde", "f\n\ng"], [np.array([1, 3, 4]), None], padding=True, padding_side="left", **options
    )
    assert encoded.paragraph_ids.tolist() == [[0, 1, 1], [0, 0, 1], [0, 0, 0], [0, 0, 0]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("abc", [4]), "has 3 characters"),
        (("abc", [-1]), "holds -1"),
        (("abc", None, [2, 1]), "sentence_starts must be in ascending order"),
        (("abc", [1.5]), "whole numbers"),
        (("abc", 1), "whole numbers"),
        ((["a", "b"], [[0]]), "one list for each text"),
        ((["a", "b"], [0, 1]), "whole numbers"),
    ],
)
def test_bad_boundaries(wrapped, arguments, message):
    with pytest.raises(ValueError, match=message):
        wrapped("bytes").encode_structured(*arguments)


def test_pairs_are_refused(wrapped):
    with pytest.raises(ValueError, match="Join the pair"):
        wrapped("bytes").encode_structured("a", [0], text_pair="b")
