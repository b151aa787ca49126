"""`hrope segment`: show the paragraphs and sentences that the rules find."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
from transformers import AutoTokenizer

from hrope_hf.core.types import Fields
from hrope_hf.data import choose_rules, load_corpus
from hrope_hf.data.options import TextOptions
from hrope_hf.model.segmenter import PARAGRAPH, SENTENCE, Segmenter
from hrope_hf.model.segmenter_machines import build_machine
from hrope_hf.model.segmenter_offsets import character_offsets, first_visible, token_spans
from hrope_hf.model.segmenter_rules import Rules
from hrope_hf.model.tokenization_hrope import HRopeTokenizer

from .flags import parse_config

SCHEMA_VERSION = 1

# Control codes, and the characters that break a line or reverse its direction.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass
class SegmentConfig(TextOptions):
    """Show the paragraphs and sentences that the rules find."""

    file: str = field(metadata={"help": "a file, or any other source that --data takes", "positional": True})
    rules: Rules | None = field(
        default=None,
        metadata={"help": "prose, lines or code (default: a checkpoint's own, or else chosen from the text)"},
    )
    tokenizer: str | None = field(
        default=None,
        metadata={"help": "a Hub name or a folder, to see where its tokens put the boundaries"},
    )
    json: bool = field(
        default=False, metadata={"help": "print each text with its boundaries' offsets, as JSON"}
    )
    max_documents: int | None = field(default=None, metadata={"help": "stop after this many documents"})


def main(arguments: Sequence[str]) -> None:
    segment(parse_config(SegmentConfig, "segment", arguments))


def segment(config: SegmentConfig) -> None:
    """Print what the rules find in each document. Any boundaries that the source brings are ignored."""
    documents = load_corpus(config.file, **config.reading(), max_documents=config.max_documents)
    source = (
        AutoTokenizer.from_pretrained(config.tokenizer, trust_remote_code=False) if config.tokenizer else None
    )
    rules = config.rules or getattr(source, "rules", None) or choose_rules(documents)
    texts = (document["text"] for document in documents)
    starts = (
        _by_characters(texts, rules)
        if source is None
        else _by_tokens(texts, HRopeTokenizer.wrap(source, rules))
    )
    found = (
        {"id": document["id"], "text": document["text"], **boundaries}
        for document, boundaries in zip(documents, starts, strict=True)
    )
    if config.json:
        head = {"schema_version": SCHEMA_VERSION, "rules": rules, "tokenizer": config.tokenizer}
        print(json.dumps({**head, "documents": list(found)}))
        return

    paragraphs = sentences = 0
    for document in found:
        print("\n".join(_lines(document)), end="\n\n")
        paragraphs += len(document["paragraph_starts"])
        sentences += len(document["sentence_starts"])
    counts = f"Documents: {len(documents):,}. Paragraphs: {paragraphs:,}. Sentences: {sentences:,}."
    print(f"Rules: {rules}. {counts}")


def _by_characters(texts: Iterator[str], rules: str) -> Iterator[dict[str, list[int]]]:
    machine = build_machine(rules)
    segmenter = Segmenter(np.arange(256), machine.transitions, machine.steps.clip(min=0))
    for text in texts:
        data = text.encode()
        steps = segmenter.scan([np.frombuffer(data, dtype=np.uint8)])[0][0]
        offsets = character_offsets(data)
        yield {
            "paragraph_starts": [0, *offsets[steps == PARAGRAPH].tolist()],
            "sentence_starts": [0, *offsets[steps >= SENTENCE].tolist()],
        }


def _by_tokens(texts: Iterator[str], tokenizer: HRopeTokenizer) -> Iterator[dict[str, list[int]]]:
    for text in texts:
        encoded = tokenizer(text, add_special_tokens=False, verbose=False)
        spans = token_spans(text, encoded.encodings[0])
        offsets = np.maximum(first_visible(text, spans), spans[:, 0])
        yield {
            f"{level}_starts": [0, *offsets[np.diff(encoded[f"{level}_ids"], prepend=0) > 0].tolist()]
            for level in ("paragraph", "sentence")
        }


def _lines(document: Fields) -> Iterator[str]:
    """Yield a heading, then one line for each sentence with its ids."""
    text, paragraph_starts = document["text"], set(document["paragraph_starts"])
    yield f"== {_printable(document['id'])}"
    paragraph = -1
    for sentence, (start, end) in enumerate(pairwise([*document["sentence_starts"], len(text)])):
        label = ""
        if start in paragraph_starts:
            paragraph += 1
            label = f"P{paragraph}"
        yield f"{label:<6}{f'S{sentence}':<7} {_printable(text[start:end].strip())}"


def _printable(text: str) -> str:
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
