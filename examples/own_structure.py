"""Train, analyse and generate with your own paragraphs: Markdown sections and Python functions.

    python examples/own_structure.py --out runs/own                  # the standard library's functions
    python examples/own_structure.py --data my-project --out runs/own  # a folder of .md and .py files

A splitter that looks ahead can leak the next token: see docs/structure.md.
"""

import argparse
import ast
import re
from itertools import accumulate
from pathlib import Path

from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from hrope_hf import TrainConfig, analysis, train
from hrope_hf.data import load_corpus, load_held_out

HEADING = re.compile(r" {0,3}#{1,6}(\s|$)")
FENCE = re.compile(r"\s*(`{3,}|~{3,})")
PROMPT = "def one():\n    return 1\ndef two():\n    return"
TINY = {
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "hidden_size": 32,
    "vocab_size": 400,
    "context": 256,
}


def markdown_sections(text: str) -> list[int]:
    """The lines, from 0, that hold a # heading outside a code block."""
    headings, open_fence = [], None
    for number, line in enumerate(text.split("\n")):
        fence = FENCE.match(line)
        if open_fence is not None:
            if fence and fence[1].startswith(open_fence):
                open_fence = None
        elif fence:
            open_fence = fence[1]
        elif HEADING.match(line):
            headings.append(number)
    return headings


def python_functions(text: str) -> list[int]:
    """The lines, from 0, on which a function or a class starts, with its decorators."""
    # Classes count too: otherwise a boundary at "@" would give away that "def" comes next.
    kinds = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
    definitions = [node for node in ast.walk(ast.parse(text)) if isinstance(node, kinds)]
    return [min(part.lineno for part in [node, *node.decorator_list]) - 1 for node in definitions]


def paragraph_starts(name: str, text: str) -> list[int]:
    """Character offsets of the paragraphs. Anything but a .py file is read as Markdown."""
    try:
        lines = (
            python_functions(text) if name.removesuffix(".gz").endswith(".py") else markdown_sections(text)
        )
    except SyntaxError as error:
        raise ValueError(f"{name} is not valid Python: {error}. Mend it or leave it out.") from None
    offsets = [0, *accumulate(len(line) + 1 for line in text.split("\n"))]
    return sorted({0, *(offsets[line] for line in lines)})


def with_structure(documents: Dataset) -> Dataset:
    # There is no sentence_starts column, so sentences follow the rules.
    return documents.map(lambda row: {"paragraph_starts": paragraph_starts(row["id"], row["text"])})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", default="python-stdlib", help="a folder of .md and .py files")
    parser.add_argument("--out", type=Path, required=True, help="a new folder for the checkpoint")
    parser.add_argument("--max-steps", type=int, default=100, help="training steps")
    parser.add_argument("--max-documents", type=int, default=200, help="at most so many of each split")
    parser.add_argument("--tiny", action="store_true", help="a toy model, to check that the script runs")
    args = parser.parse_args()

    try:
        corpus = {
            "train": with_structure(load_corpus(args.data, "train", max_documents=args.max_documents)),
            "validation": with_structure(load_held_out(args.data, max_documents=args.max_documents)),
        }
        size = TINY if args.tiny else {}
        checkpoint = train(
            TrainConfig(data=corpus, out=args.out, preset="demo", max_steps=args.max_steps, **size)
        )
        # The checkpoint requires your boundaries: the analysis needs the same column, and a prompt its ids.
        print(analysis.compression_depth(checkpoint, corpus, max_windows_per_document=4))
        model, tokenizer = (
            auto.from_pretrained(checkpoint) for auto in (AutoModelForCausalLM, AutoTokenizer)
        )
        prompt = tokenizer.encode_structured(PROMPT, paragraph_starts("a.py", PROMPT), return_tensors="pt")
        print(tokenizer.decode(model.generate(**prompt, max_new_tokens=20)[0]))
    except (ValueError, OSError) as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
