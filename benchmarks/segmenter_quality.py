"""Sentence F1 of the `prose` rules through real tokenizers, beside three splitters that may look ahead.

    pip install sentencex blingfire pysbd
    python benchmarks/segmenter_quality.py DATA/boundaries

The folder holds files named LANGUAGE_*.jsonl.gz, with `text`, `sentence_starts` and `paragraph_starts`.
Only sentence starts inside paragraphs are scored, as exact character offsets. The splitters are given one
paragraph at a time and its language. The tokenizers are given whole documents.

A step is placed at the first visible character of the token that takes it. The byte pieces of a character
share its offset, so a step on any of them is placed at that character. The "first piece" score is stricter:
a step on a later piece counts as both a miss and a false boundary.
"""

import argparse
import gzip
import importlib.metadata
import json
import os
from collections.abc import Callable, Iterable
from functools import partial
from itertools import pairwise
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, TokenizersBackend

from hrope_hf import HRopeTokenizer
from hrope_hf.model.segmenter_offsets import token_spans

BYTE_FALLBACK = "T5 pieces with byte fallback"
TOKENIZERS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M", BYTE_FALLBACK]

Splitter = Callable[[str, str], Iterable[str]]  # (paragraph, language) -> its sentences


def with_byte_fallback(name: str) -> TokenizersBackend:
    """A SentencePiece vocabulary, with bytes for line ends and unknown characters, as in Llama 2."""
    backend = AutoTokenizer.from_pretrained(name).backend_tokenizer
    model = json.loads(backend.to_str())["model"]
    pieces = [*map(tuple, model["vocab"]), *((f"<0x{byte:02X}>", -100.0) for byte in range(256))]
    backend = Tokenizer(models.Unigram(pieces, model["unk_id"], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    return TokenizersBackend(tokenizer_object=backend)


def split_sentencex(text: str, language: str) -> Iterable[str]:
    import sentencex

    return sentencex.segment(language, text)


def split_blingfire(text: str, language: str) -> Iterable[str]:
    import blingfire

    return [text[start:end] for start, end in blingfire.text_to_sentences_and_offsets(text)[1]]


def split_pysbd(text: str, language: str) -> Iterable[str]:
    import pysbd

    return pysbd.Segmenter(language=language, clean=False).segment(text)


SPLITTERS = {"sentencex": split_sentencex, "blingfire": split_blingfire, "pysbd": split_pysbd}


def splitter_starts(split: Splitter, document: dict, language: str) -> set[float]:
    text, starts = document["text"], set()
    for start, end in pairwise([*document["paragraph_starts"], len(text)]):
        for sentence in filter(None, map(str.strip, split(text[start:end].strip(), language))):
            if (found := text.find(sentence, start, end)) >= 0:
                starts.add(found)
                start = found + len(sentence)
    return starts


def tokenizer_starts(
    tokenizer: HRopeTokenizer, first_piece: bool, document: dict, language: str
) -> set[float]:
    text, starts = document["text"], set()
    encoded = tokenizer(text, add_special_tokens=False, verbose=False)
    tokens = zip(encoded["sentence_ids"], token_spans(text, encoded.encodings[0]).tolist(), strict=True)
    for (before, (_, covered)), (sentence, (start, end)) in pairwise(tokens):
        if sentence > before:
            offset = end - len(text[start:end].lstrip())
            starts.add(offset + 0.5 if first_piece and covered > offset else offset)
    return starts


def score(find: Callable[[dict, str], set[float]], documents: list[dict], language: str) -> str:
    right = found = wanted = 0
    for document in documents:
        paragraphs = set(document["paragraph_starts"])
        predicted = {start for start in find(document, language) if int(start) not in paragraphs}
        gold = set(document["sentence_starts"]) - paragraphs
        right, found, wanted = right + len(predicted & gold), found + len(predicted), wanted + len(gold)
    return f"{2 * right / (found + wanted):.3f} ({right / max(found, 1):.3f}, {right / wanted:.3f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokenizers", nargs="+", default=TOKENIZERS)
    parser.add_argument("--max-documents", type=int, help="from each file, for a quick check")
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    os.environ["RAYON_NUM_THREADS"] = str(args.threads)

    sets = {}
    for path in sorted(args.folder.glob("*.jsonl.gz")):
        with gzip.open(path, "rt", encoding="utf-8") as lines:
            sets[path.name.removesuffix(".jsonl.gz")] = list(map(json.loads, lines))[: args.max_documents]
    if not sets:
        parser.error(f"{args.folder} holds no .jsonl.gz file")

    finders = {}
    for name in args.tokenizers:
        source = with_byte_fallback("google-t5/t5-small") if name == BYTE_FALLBACK else name
        tokenizer = HRopeTokenizer.wrap(source)
        finders[name] = partial(tokenizer_starts, tokenizer, False)
        finders[f"{name}, first piece"] = partial(tokenizer_starts, tokenizer, True)
    for name, split in SPLITTERS.items():
        try:
            finders[f"{name} {importlib.metadata.version(name)}"] = partial(splitter_starts, split)
        except importlib.metadata.PackageNotFoundError:
            print(f"{name} is not installed, and is left out.\n")

    print("| F1 (precision, recall) | " + " | ".join(sets) + " |\n" + "|---" * (len(sets) + 1) + "|")
    for name, find in finders.items():
        cells = [score(find, documents, key.split("_")[0]) for key, documents in sets.items()]
        print(f"| {name} | " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
