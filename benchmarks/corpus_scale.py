"""Time and memory of preparing a corpus (reading it, then cutting windows) as it grows.

    python benchmarks/corpus_scale.py                                            # 10 MB and 100 MB
    python benchmarks/corpus_scale.py --megabytes 0.1 0.2 --line-megabytes 0.05  # a smoke test

The corpus is the standard library, repeated to size in a JSON Lines file. Each row runs in its own process.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path

import psutil

CONTEXT = 512
VOCABULARY = 4096


@contextmanager
def heap_samples() -> Iterator[list[int]]:
    """Resident bytes over time. Linux reports mapped files, which it drops at need, so they are left out."""
    process, done = psutil.Process(), threading.Event()

    def heap() -> int:
        memory = process.memory_info()
        return memory.rss - getattr(memory, "shared", 0)

    def watch() -> None:
        while not done.wait(0.01):
            samples.append(heap())

    samples = [heap()]
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield samples
    finally:
        done.set()


def prepare(path: Path, tokenizer_folder: Path) -> tuple[float, float, float]:
    """CPU seconds for reading and for windows, and the peak rise of the heap in MB."""
    import warnings

    from hrope_hf import HRopeTokenizer
    from hrope_hf.data import CorpusWarning, load_corpus, make_windows

    warnings.simplefilter("ignore", CorpusWarning)
    tokenizer = HRopeTokenizer.from_pretrained(tokenizer_folder)
    make_windows(load_corpus(["A warm-up."]), tokenizer, CONTEXT)
    with heap_samples() as samples:
        start = time.process_time()
        documents = load_corpus(path)
        read = time.process_time()
        make_windows(documents, tokenizer, CONTEXT)
        end = time.process_time()
    return read - start, end - read, (max(samples) - samples[0]) / 1e6


def write_corpus(path: Path, texts: list[str], size: int) -> None:
    with path.open("w", encoding="utf-8") as file:
        for text in cycle(texts):
            size -= file.write(json.dumps({"text": text[:size]}) + "\n")
            if size <= 0:
                return


def refusal_seconds(path: Path) -> float:
    """How long a file of ten times the limit takes to refuse."""
    from hrope_hf.data import MAX_DOCUMENT_CHARACTERS, load_corpus

    with path.open("w") as file:
        file.writelines(["a few words " * 5 + "\n"] * (MAX_DOCUMENT_CHARACTERS // 6))
    start = time.process_time()
    try:
        load_corpus(path)
    except ValueError:
        return time.process_time() - start
    raise AssertionError("the oversized document was accepted")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--megabytes", type=float, nargs="+", default=[10, 100], help="sizes of the corpus")
    parser.add_argument("--line-megabytes", type=float, default=10, help="size of the one-line document")
    parser.add_argument("--threads", type=int, default=1, help="for the tokenizer")
    args = parser.parse_args()
    os.environ["RAYON_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = str(args.threads)

    from hrope_hf import HRopeTokenizer
    from hrope_hf.data import load_corpus
    from hrope_hf.training.starting_point import train_bpe

    library = load_corpus("python-stdlib")
    texts, line = list(library["text"]), int(args.line_megabytes * 1e6)
    odd_documents = {
        "One line": " ".join(" ".join(texts * 2).split())[:line],
        "Dots": "." * (line // 10),
        "Newlines": "a" + "\n" * (line // 10) + "b",
    }
    with tempfile.TemporaryDirectory() as name:
        folder, cases = Path(name), []
        HRopeTokenizer.wrap(train_bpe(library.select(range(100)), VOCABULARY)).save_pretrained(folder / "bpe")
        for megabytes in args.megabytes:
            cases.append(("JSON Lines", folder / f"{megabytes}.jsonl"))
            write_corpus(cases[-1][1], texts, int(megabytes * 1e6))
        for label, text in odd_documents.items():
            cases.append((label, folder / f"{label}.txt"))
            cases[-1][1].write_text(text, encoding="utf-8")

        print("| Input | MB | Reading, CPU s | Windows, CPU s | Time per MB, against row 1 | Heap rise, MB |")
        print("|---|---|---|---|---|---|")
        rates = []
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            for label, path in cases:
                reading, windows, heap = pool.submit(prepare, path, folder / "bpe").result()
                size = path.stat().st_size / 1e6
                rates.append((reading + windows) / size)
                cells = (
                    f"{size:.3g} | {reading:.2f} | {windows:.1f} | {rates[-1] / rates[0]:.2f}× | {heap:,.0f}"
                )
                print(f"| {label} | {cells} |", flush=True)
        print(
            f"\nA document of ten times the limit is refused in {refusal_seconds(folder / 'huge.txt'):.2f} s."
        )


if __name__ == "__main__":
    main()
