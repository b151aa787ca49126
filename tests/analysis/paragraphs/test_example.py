import numpy as np
import pytest
import torch
from planted import eager_attention
from support import tiny_model

from hrope_hf.analysis import Intervention, Result, run_analyses, single_example

TEXT = "The old river. A bird 語.\n\nStone road walks. A light.\n\nGreen house."


def test_attention_before_and_after_equals_eager(tokenizer):
    model = tiny_model(tokenizer)
    result = single_example(model, TEXT, select="road walks", to=5, tokenizer=tokenizer)
    start, stop = result.queries
    assert "".join(result.tokens) == TEXT
    assert "".join(result.tokens[start:stop]).strip() == "road walks"

    input_ids = torch.tensor([tokenizer(TEXT)["input_ids"]])
    coordinates = model.get_coordinates(input_ids)
    before = eager_attention(model, input_ids=input_ids).mean((0, 1, 2))
    coordinates[0, start:stop, 0] = 5
    after = eager_attention(model, input_ids=input_ids, coordinates=coordinates).mean((0, 1, 2))
    np.testing.assert_allclose(result.before, before, atol=1e-6)
    np.testing.assert_allclose(result.after, after, atol=1e-6)
    assert result.effect == pytest.approx((after / before).log()[start:stop, 1:start].mean().item(), abs=1e-5)
    assert abs(result.effect) > 1e-3
    assert Result.from_dict(result.to_dict()) == result


def test_the_default_edit_is_a_merge_of_the_first_two_paragraphs(tokenizer):
    model = tiny_model(tokenizer)
    default = single_example(model, TEXT, tokenizer=tokenizer)
    assert "".join(default.tokens[slice(*default.queries)]) == "Stone road walks. A light.\n\n"
    merged = single_example(
        model, TEXT, Intervention.merge(default.queries[0]).to_dict(), tokenizer=tokenizer
    )
    assert (merged.queries, merged.effect) == (default.queries, pytest.approx(default.effect))
    assert single_example(tiny_model(tokenizer, "flat"), TEXT, tokenizer=tokenizer).effect == 0

    found = run_analyses(model, [{"text": TEXT}], ["example"], tokenizer=tokenizer).results["example"]
    assert "".join(found.tokens) == TEXT.removesuffix("\n\nGreen house.")


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (TEXT, {"select": "absent"}, "doesn't hold"),
        (TEXT, {"select": "A "}, "more than once"),
        (TEXT, {"intervention": Intervention.split(2), "to": 1}, "Leave out"),
        (TEXT, {"intervention": Intervention.split(900)}, "reaches past"),
        (TEXT, {"queries": (4, 2)}, "queries"),
        (TEXT, {"context": 8}, "Shorten"),
        ("One paragraph.", {}, "single paragraph"),
        (" ", {}, "Give the text"),
    ],
)
def test_mistakes_are_explained(tokenizer, text, options, message):
    with pytest.raises(ValueError, match=message):
        single_example(tiny_model(tokenizer), text, tokenizer=tokenizer, **options)


@pytest.mark.parametrize(
    ("options", "rewritten", "last_query"),
    [
        ({}, TEXT.replace("\n\n", " ", 1), "A light."),
        ({"text_edit": "merge", "select": "Green"}, TEXT.replace("\n\nGreen", " Green"), "house."),
        ({"text_edit": "split", "select": "A light"}, TEXT.replace(" A light", "\n\nA light"), "light."),
    ],
)
def test_a_stock_model_gets_a_text_level_edit(stock, tokenizer, options, rewritten, last_query):
    model = stock("llama")
    result = single_example(model, TEXT, tokenizer=tokenizer, **options)
    assert (result.edited_text, "".join(result.tokens)) == (rewritten, TEXT)
    assert "".join(result.tokens[: result.queries[1]]).endswith(last_query)
    spelled = []
    for text, places, attention in (
        (TEXT, result.coordinates, result.before),
        (rewritten, result.edited_coordinates, result.after),
    ):
        input_ids, kept = torch.tensor([tokenizer(text)["input_ids"]]), places[:, 2]
        expected = eager_attention(model, input_ids=input_ids).mean((0, 1, 2)).numpy()
        np.testing.assert_allclose(attention, expected[np.ix_(kept, kept)], atol=1e-6)
        spelled.append([tokenizer.decode([token]).strip() for token in input_ids[0, kept]])
    assert spelled[0] == spelled[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text_edit": "split"}, "needs select"),
        ({"text_edit": "split", "select": "Green"}, "inside a paragraph"),
        ({"select": "A light"}, "start of a later paragraph"),
        ({"text_edit": "merge", "to": 1}, "changes no coordinate"),
        ({"to": 1}, "only token positions"),
    ],
)
def test_a_text_level_edit_that_makes_no_sense_is_refused(stock, tokenizer, options, message):
    with pytest.raises(ValueError, match=message):
        single_example(stock("llama"), TEXT, tokenizer=tokenizer, **options)
