"""The `markdown` rules. In the model-written examples, ¦ marks a new sentence and ¶ a new paragraph."""

import re
import runpy
from pathlib import Path

import pytest

from hrope_hf import HRopeTokenizer

BENCHMARK = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "segmenter_quality.py"))

# On these the rules and CommonMark agree.
EXAMPLES = {
    "headings": "# One. Two? Three\n¦text. ¦More\n¶## 1. Next\n¦[a](b)\n   ¶### Last\n\n¶“Quoted.”",
    "no headings": "Use C#\n    # not one\n\n¶#5 is open. ¦Yes",
    "underlines": "Title\n=====\n¦text\n\n¶Part\n¦----\n¦more\n¦***\n¦end",
    "bullets": "Fruit\n¦- apples. ¦Red\n  and `ripe`\n  `ones`\n  ¦* nested\n¦+ pears\n\n¶- loose",
    "numbers": "Steps\n¦1. see a.b/c\n¦2) Mix. ¦Stir\n¦10. eat",
    "tables": "Sizes\n¦| a. B | c |\n¦|---|---|\n¦| Dr. | 2! X |\n\n¶After",
    "fences": "Run:\n¦```py\n¦a = 1. B\n\n\n¦# note\n  ¦é = 2\n¦```\n¦after\n\n¶Next",
    "tildes": "~~~ `a`\n¦```\n\n¦x\n¦~~~~  \n\n¶~~old~~ text\n\n¶Next",
    "longer fences": "````md\n¦```\n\n¦x\n¦```\n\n¦````\n\n¶Next",
    "lines that close nothing": "```\n¦```py\n\n    ¦```\n\n¦`` `\n\n¦```\n\n¶Next",
    "inline code": "```a``` is code. ¦Yes\n\n¶``b`` too\n\n¶Next",
    "in lists": "1. Do:\n    ¦```\n    ¦a\n\n    ¦b\n    ¦```\n¦2. ```\n   ¦c\n\n   ¦d\n   ¦```\n\n¶Next",
    "an unclosed fence": "```\n¦a\n\n¦# b",
}


def unmark(marked):
    return re.sub("[¦¶]", "", marked)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", " \n"])
@pytest.mark.parametrize("name", EXAMPLES)
def test_each_construct(wrapped, name, line_end):
    marked = EXAMPLES[name].replace("\n", line_end)
    encoded = wrapped("bytes", "markdown")(unmark(marked))
    for marks, ids in (("¶", encoded.paragraph_ids), ("¦¶", encoded.sentence_ids)):
        units = [unmark(unit).encode() for unit in re.split(f"[{marks}]", marked)]
        assert ids == [number for number, unit in enumerate(units) for _ in unit]


def test_the_examples_agree_with_a_commonmark_parser(wrapped):
    counts = BENCHMARK["markdown_agreement"](wrapped("bytes", "markdown"), map(unmark, EXAMPLES.values()))
    assert counts["paragraph starts"].tolist() == ["".join(EXAMPLES.values()).count("¶")] * 3
    assert counts["lines of fenced code"].tolist() == [23] * 3
    assert counts["list items and table rows"][[0, 2]].tolist() == [10, 10]


def test_text_without_block_syntax_gets_the_ids_of_prose(wrapped, messy_texts):
    for text in (re.sub(r"(?m)(^|\r)[ \t]*(?=[-\d])", r"\1x", text) for text in messy_texts):
        assert wrapped("words", "markdown")(text).data == wrapped("words")(text).data


def test_the_end_of_a_text_ends_its_fence(wrapped):
    assert wrapped("bytes", "markdown")("```\na</s>b\n\nc").paragraph_ids == [0] * 6 + [1, 1, 1, 2]


def test_with_markers_a_heading_opens_only_a_sentence(sources):
    encoded = HRopeTokenizer.wrap(sources["bytes"], "markdown", paragraph_markers=["@"])("a\n# b\nc@d")
    assert encoded.paragraph_ids == [0, 0, 0, 0, 0, 0, 0, 1, 1]
    assert encoded.sentence_ids == [0, 0, 1, 1, 1, 1, 2, 3, 3]


@pytest.mark.slow
def test_real_readmes_agree_with_the_parser_and_the_tables_stay_small(tmp_path):
    tokenizer = HRopeTokenizer.wrap("openai-community/gpt2", "markdown")
    counts = BENCHMARK["markdown_agreement"](tokenizer, BENCHMARK["installed_readmes"]().values())
    for kind in ("paragraph starts", "lines of fenced code"):
        both, found, wanted = counts[kind]
        assert both > 0.98 * max(found, wanted) > 500
    assert len(tokenizer.get_segmenter().steps) < 3000
    tokenizer.save_pretrained(tmp_path)
    assert (tmp_path / "segmenter.json").stat().st_size < 1_500_000
