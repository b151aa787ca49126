"""Time and memory of the analyses, each beside what it is judged against.

    python benchmarks/analysis_speed.py --data DATA/wikitext2
    python benchmarks/analysis_speed.py --layers 1 --context 256 --repeats 1    # a smoke test

TransformerLens and nnsight are timed too if they can be imported; docs/analysis.md says how to install them.
"""

import argparse
import multiprocessing
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from importlib import metadata
from typing import Any

import numpy as np
import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import logging

from hrope_hf import HRopeTokenizer, analysis, convert
from hrope_hf.analysis.paragraphs.edits import site_effects
from hrope_hf.analysis.paragraphs.heads import HeadCells
from hrope_hf.analysis.paragraphs.sites import find_sites
from hrope_hf.analysis.probes.attention import probing
from hrope_hf.data import iter_windows, load_corpus
from hrope_hf.results.curves import CurveOptions
from hrope_hf.results.depth import depth_from_sums
from hrope_hf.results.pairs import PairSums

Rows = Iterator[tuple[str, str, str]]  # what was measured, the figure, the target


class Bench:
    """The model, and documents that each fill one window."""

    def __init__(self, args: argparse.Namespace, layers: int | None) -> None:
        torch.set_num_threads(args.threads)
        torch.set_grad_enabled(False)
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        self.args, self.layers = args, layers
        # On one thread, CPU time is the same measure, and other programs disturb it less.
        self.clock = time.process_time if args.threads == 1 else time.perf_counter
        self.model = self.load("sdpa")
        self.tokenizer = HRopeTokenizer.wrap(args.model)
        self.documents = self.fill(10, args.context)
        self.window = max(
            self.windows(self.documents, args.context), key=lambda row: row["paragraph_ids"][-1]
        )
        self.tokens = torch.tensor([self.window["input_ids"]])
        self.model.base_model(input_ids=self.tokens[:, :64])

    def load(self, backend: str) -> Any:
        config = AutoConfig.from_pretrained(self.args.model)
        config.num_hidden_layers = self.layers or config.num_hidden_layers
        return AutoModelForCausalLM.from_pretrained(
            self.args.model, config=config, dtype=torch.float32, attn_implementation=backend
        )

    def fill(self, count: int, context: int) -> list[dict[str, str]]:
        """The corpus's first `count` documents that reach `context` tokens, cut down to one window."""
        documents = []
        for document in load_corpus(self.args.data):
            offsets = self.tokenizer(
                document["text"], return_offsets_mapping=True, verbose=False
            ).offset_mapping
            if len(offsets) >= context:
                documents.append({"id": document["id"], "text": document["text"][: offsets[context - 3][1]]})
            if len(documents) == count:
                return documents
        raise SystemExit(f"The corpus has fewer than {count} documents of {context} tokens.")

    def windows(self, documents: list[dict[str, str]], context: int) -> list[dict[str, Any]]:
        return list(iter_windows(documents, self.tokenizer, context))

    def time(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[float, Any]:
        started = self.clock()
        result = function(*args, **kwargs)
        return self.clock() - started, result

    def bare(self) -> float:
        return self.time(self.model.base_model, input_ids=self.tokens, use_cache=False)[0]

    def depth(self, documents: list[dict[str, str]], **options: Any) -> tuple[float, Any]:
        options = {"context": self.args.context, "tokenizer": self.tokenizer, "progress": False, **options}
        return self.time(analysis.compression_depth, self.model, documents, **options)


@contextmanager
def memory() -> Iterator[dict[str, float]]:
    """The resident memory in MB: its `peak` while the block runs, and the `extra` above its start."""
    process, done = psutil.Process(), threading.Event()
    start = process.memory_info().rss / 1e6
    seen = {"peak": start}

    def watch() -> None:
        while not done.wait(0.01):
            seen["peak"] = max(seen["peak"], process.memory_info().rss / 1e6)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield seen
    finally:
        done.set()
        seen["extra"] = seen["peak"] - start


def attention(bench: Bench) -> Rows:
    def by_head() -> None:
        cells = HeadCells(np.array(bench.window["paragraph_ids"]), CurveOptions())
        with probing(bench.model) as probe:
            probe([cells], input_ids=bench.tokens)
        cells.add_to({}, "")

    # Ours goes first, so that it can't reuse memory that another side has freed.
    with memory() as ours:
        mean = analysis.mean_attention(bench.model, input_ids=bench.tokens)
    rounds = [
        (
            bench.time(analysis.mean_attention, bench.model, input_ids=bench.tokens)[0],
            bench.bare(),
            bench.time(by_head)[0],
        )
        for _ in range(bench.args.repeats)
    ]
    probed, bare, heads = np.array(rounds).T
    yield "The bare backbone's forward pass", f"{np.median(bare):.2f} s", ""
    yield "Mean attention / forward pass", f"{np.median(probed / bare):.2f}×", "≤ 1.2×"
    yield "With sums by layer and head / forward pass", f"{np.median(heads / bare):.2f}×", "≤ 1.6×"
    yield "Mean attention, extra memory", f"{ours['extra']:.0f} MB", "≤ a tenth of the next"

    for name, package, prepare in RIVALS:
        try:
            version = metadata.version(package)
        except metadata.PackageNotFoundError:
            yield name, "not installed", ""
            continue
        run = prepare(bench, bench.load("eager"))
        run(bench.tokens[:, :64])
        with memory() as theirs:
            seconds, result = bench.time(run, bench.tokens)
        figure = f"{seconds / np.median(probed):.1f}×, {theirs['extra']:.0f} MB extra"
        figure += f", equal to {(result - mean).abs().max():.0e}"
        yield f"{name} {version} / mean attention", figure, "≥ 2.5×" if package == "transformers" else ""


def with_transformers(bench: Bench, model: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    def run(tokens: torch.Tensor) -> torch.Tensor:
        layers = model.base_model(input_ids=tokens, output_attentions=True, use_cache=False).attentions
        return sum(layer.mean(1) for layer in layers) / len(layers)

    return run


def with_transformer_lens(bench: Bench, model: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    """Hooks that reduce each layer as it comes, with the unembedding skipped: its best case."""
    from transformer_lens.model_bridge import TransformerBridge

    bridge = TransformerBridge.boot_transformers(bench.args.model, hf_model=model, device="cpu")
    layers = model.config.num_hidden_layers

    def run(tokens: torch.Tensor) -> torch.Tensor:
        total = torch.zeros(1, tokens.shape[1], tokens.shape[1])

        def add(pattern: torch.Tensor, hook: Any) -> None:
            total.add_(pattern.mean(1))

        hooks = [(f"blocks.{layer}.attn.hook_pattern", add) for layer in range(layers)]
        bridge.run_with_hooks(tokens, return_type=None, stop_at_layer=layers, fwd_hooks=hooks)
        return total / layers

    return run


def with_nnsight(bench: Bench, model: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    from nnsight import NNsight

    traced = NNsight(model.base_model)

    def run(tokens: torch.Tensor) -> torch.Tensor:
        total = torch.zeros(1, tokens.shape[1], tokens.shape[1])
        with traced.trace(tokens, use_cache=False):
            for layer in traced.layers:
                total.add_(layer.self_attn.output[1].mean(1))
        return total / model.config.num_hidden_layers

    return run


RIVALS = [
    ("`output_attentions=True`, transformers", "transformers", with_transformers),
    ("TransformerLens", "transformer_lens", with_transformer_lens),
    ("nnsight", "nnsight", with_nnsight),
]


def depth(bench: Bench) -> Rows:
    """From text to intervals. The windows are equally long, so a few bare passes stand for them all."""
    before = [bench.bare() for _ in range(bench.args.repeats)]
    seconds, result = bench.depth(bench.documents)
    bare = statistics.median(before + [bench.bare() for _ in range(bench.args.repeats)])
    name = f"Whole depth analysis of {result.windows} windows / their forward passes"
    yield name, f"{seconds / (bare * result.windows):.2f}×", "≤ 1.3×"


def loss(bench: Bench) -> Rows:
    """From text to intervals, against as many plain passes of the whole model."""

    def bare() -> list[float]:
        return [bench.time(bench.model, bench.tokens, use_cache=False)[0] for _ in range(bench.args.repeats)]

    options = {"context": bench.args.context, "tokenizer": bench.tokenizer, "progress": False}
    passes: list[None] = []
    embeddings = bench.model.get_input_embeddings()
    for measure, documents in (
        (analysis.held_out_loss, bench.documents),
        (analysis.recall, bench.documents[:2]),
    ):
        before = bare()
        passes.clear()
        with embeddings.register_forward_hook(lambda *_: passes.append(None)):
            seconds, _ = bench.time(measure, bench.model, documents, **options)
        count = len(passes) - 1  # one pass of four tokens asks whether the model is causal
        ratio = seconds / (statistics.median(before + bare()) * count)
        yield (
            f"Whole {measure.__name__} of {count} passes / plain passes with logits",
            f"{ratio:.2f}×",
            "≤ 1.1×",
        )


def edits(bench: Bench) -> Rows:
    model, _ = convert(bench.model, tokenizer=bench.tokenizer)
    # A fresh conversion barely turns with the paragraph, and any two ways to measure nothing would agree.
    model.base_model.rotary_emb.momenta[0] *= 100
    labels, sentences = (np.array(bench.window[name]) for name in ("paragraph_ids", "sentence_ids"))
    chosen = [
        (edit, site)
        for edit in ("merge", "split")
        for site in find_sites(edit, labels, first_cut=False, last_cut=False, inner=sentences).usable
    ]
    inputs = {"input_ids": bench.tokens, "coordinates": model.get_coordinates(bench.tokens)}
    with probing(model) as probe:
        cached, effects = bench.time(list, site_effects(probe, chosen, "paragraph", **inputs))
        unedited, before = bench.time(probe, **inputs)
        passes, errors = [], []
        checked = effects[:: max(1, len(effects) // bench.args.repeats)][: bench.args.repeats]
        for edit, site, effect, _ in checked:
            edited = getattr(analysis.Intervention, edit)(site.at).apply(inputs["coordinates"])
            seconds, after = bench.time(probe, input_ids=bench.tokens, coordinates=edited)
            passes.append(seconds)
            errors.append(abs((after / before)[0, site.queries, site.keys].log().mean().item() - effect))
    naive = unedited + statistics.mean(passes) * len(chosen)
    name = f"A full pass for each of {len(chosen)} merges and splits ({len(passes)} of them run) / cached"
    yield name, f"{naive / cached:.1f}×, equal to {max(errors):.0e}", "≥ 4×"


def bootstrap(bench: Bench) -> Rows:
    """Made-up sums, at every distance that the context allows: the most that there can be."""
    generator = np.random.default_rng(0)
    counts = generator.integers(1, 50, (1000, 8, bench.args.context), dtype=np.int32)
    sums = PairSums(
        documents=np.arange(1000),
        distances=np.arange(1, bench.args.context + 1),
        sums=counts * (generator.standard_normal(counts.shape, np.float32) - 7),
        counts=counts,
        moments=generator.random((1000, 5)),
    )
    seconds, _ = bench.time(depth_from_sums, [sums], CurveOptions(), draws=2000, seed=0)
    yield "2,000 draws over 1,000 documents, all baselines and checks", f"{seconds:.1f} s", "seconds"


def scale(bench: Bench) -> Rows:
    """On one layer, where whatever grows with the documents shows most."""
    few, many = (in_fresh_process(bench.args, 1, count, bench.args.context) for count in (10, 100))
    yield "100 documents / 10, on one layer: time", f"{many[0] / few[0]:.1f}×", "≤ 11×"
    yield "100 documents / 10, on one layer: peak memory", f"{many[1] / few[1]:.2f}×", "≤ 1.15×"


def long(bench: Bench) -> Rows:
    context = 4 * bench.args.context
    _, peak = in_fresh_process(bench.args, bench.layers, 1, context)
    yield f"Peak memory of the process at {context:,} tokens", f"{peak / 1000:.1f} GB", "≤ 4 GB"


def in_fresh_process(*arguments: Any) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure_depth, *arguments).result()


def measure_depth(
    args: argparse.Namespace, layers: int | None, count: int, context: int
) -> tuple[float, float]:
    """The seconds and the peak MB of one depth analysis."""
    bench = Bench(args, layers)
    documents = bench.fill(count, context)
    with memory() as seen:
        seconds, _ = bench.depth(documents, context=context)
    return seconds, seen["peak"]


PARTS = {part.__name__: part for part in (attention, depth, loss, edits, bootstrap, scale, long)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a Llama-like checkpoint")
    parser.add_argument(
        "--data", default="python-stdlib", help="a corpus with 100 documents that fill a window"
    )
    parser.add_argument("--context", type=int, default=2048)
    parser.add_argument("--layers", type=int, help="keep only the model's first so many layers")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    args = parser.parse_args()

    bench = Bench(args, args.layers)
    layers = bench.model.config.num_hidden_layers
    print(f"{args.model}, {layers} layers, {args.context:,} tokens, float32, threads: {args.threads}\n")
    print("| Measure | Result | Target |\n|---|---|---|")
    for part in args.parts:
        for row in PARTS[part](bench):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
