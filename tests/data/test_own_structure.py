"""The example that takes Markdown sections and Python functions as paragraphs."""

import json
import runpy
import sys
from pathlib import Path

import pytest
from transformers import AutoConfig

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_structure.py"


@pytest.mark.parametrize(
    ("name", "paragraphs"),
    [
        ("a.md", ["Intro\n\n", "# One\n\n````\n```\n# code\n````\n#tag\n", "## Two\ntext"]),
        ("a.py", ["s = '''é\ndef no(): ...'''\n\n", "@d\nclass A:\n", "    async def f():\n\n        pass"]),
    ],
)
def test_the_splitters(name, paragraphs):
    text = "".join(paragraphs)
    starts = runpy.run_path(str(EXAMPLE))["paragraph_starts"](name, text)
    assert [text[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)] == paragraphs


def test_the_sections_reach_training_and_the_analysis(tmp_path, monkeypatch, capsys):
    (tmp_path / "notes").mkdir()
    for number in range(10):  # no blank line, so the rules alone would find one paragraph in each
        (tmp_path / f"notes/{number}.md").write_text(f"# Part {number}\nSome words.\n" * 5)
    flags = ["--data", str(tmp_path / "notes"), "--out", str(tmp_path / "run"), "--max-steps", "2", "--tiny"]
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), *flags])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    record = json.loads((tmp_path / "run/training.json").read_text())
    assert record["density"]["paragraphs"] == 5 * record["documents"]
    assert AutoConfig.from_pretrained(tmp_path / "run").rules is None
    assert "not identifiable" in capsys.readouterr().out  # one held-out document
