"""`hrope segment`."""

import json

import pytest

from hrope_hf import HRopeTokenizer
from hrope_hf.cli import run_command

TEXT = "Dr. Who sat. 你好。世界\nThe cat.\n\nThe end."


@pytest.fixture
def file(tmp_path):
    (tmp_path / "story.txt").write_text(TEXT, encoding="utf-8")
    return str(tmp_path / "story.txt")


def run(capsys, *arguments):
    assert run_command("segment", arguments) == 0
    return capsys.readouterr().out


def test_one_sentence_a_line(file, capsys):
    assert run(capsys, file).splitlines()[1:] == [
        "P0    S0      Dr. Who sat.",
        "      S1      你好。",
        r"      S2      世界\nThe cat.",
        "P1    S3      The end.",
        "",
        "Rules: prose. Documents: 1. Paragraphs: 2. Sentences: 4.",
    ]


def test_json_has_offsets_into_its_text(file, capsys):
    result = json.loads(run(capsys, file, "--json", "--rules", "lines"))
    (document,) = result["documents"]
    assert (result["rules"], document["text"]) == ("lines", TEXT)
    assert document["paragraph_starts"] == [0, 19, 29]
    assert document["sentence_starts"] == [0, 13, 16, 19, 29]


def test_a_saved_tokenizer_brings_its_rules(tokenizer, file, capsys, tmp_path):
    HRopeTokenizer.wrap(tokenizer, "lines").save_pretrained(tmp_path / "tokenizer")
    result = json.loads(run(capsys, file, "--json", "--tokenizer", str(tmp_path / "tokenizer")))
    assert result["rules"] == "lines"
    assert result["documents"][0]["sentence_starts"] == [0, 13, 16, 19, 29]


@pytest.mark.parametrize("flags", [(), ("--json",)])
def test_control_characters_are_escaped(tmp_path, capsys, flags):
    record = {"id": "a\x1b[2J", "text": "Red \x1b[31m bell \x07 csi \x9b flip \u202e del \x7f end."}
    (tmp_path / "data.jsonl").write_text(json.dumps(record))
    output = run(capsys, str(tmp_path / "data.jsonl"), *flags)
    assert output.replace("\n", "").isprintable()
    assert r"flip \u202e del" in output


def test_unknown_rules_are_named(file, capsys):
    assert run_command("segment", [file, "--rules", "poetry"]) == 1
    assert "prose, lines, code" in capsys.readouterr().err
