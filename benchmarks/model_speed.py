"""hRoPE's time over a stock Llama's, with derived ids, and a training run's share of peak speed.

python benchmarks/model_speed.py --threads 2
"""

import argparse
import contextlib
import io
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from hrope_hf import TrainConfig, convert, load_corpus, train
from hrope_hf.core.safe_writes import read_json
from hrope_hf.training.memory import keep_freed_memory
from hrope_hf.training.starting_point import make_model, make_tokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M"
DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
Job = Callable[[], Any]


def seconds(job: Job) -> float:
    start = time.perf_counter()
    job()
    if DEVICE.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter() - start


def report(name: str, stock: Job, hrope: Job, rounds: int) -> None:
    """Print the median ratio of neighbouring timings. The order alternates, so drift favours neither side."""
    stock(), hrope()
    pairs = []
    for number in range(rounds):
        times = {job: seconds(job) for job in ((stock, hrope) if number % 2 else (hrope, stock))}
        pairs.append((times[stock], times[hrope]))
    low, middle, high = statistics.quantiles(
        [ours / theirs for theirs, ours in pairs], n=4, method="inclusive"
    )
    stock_time = statistics.median(theirs for theirs, _ in pairs)
    print(
        f"| {name} | {stock_time * 1000:,.0f} ms | {middle:.3f} | {low:.3f} to {high:.3f} | {rounds} |",
        flush=True,
    )


def real_tokens(tokenizer: Any, documents: Any, rows: int, length: int) -> torch.Tensor:
    tokens = tokenizer("\n\n".join(documents["text"][:20]), verbose=False).input_ids
    return torch.tensor(tokens[: rows * length], device=DEVICE).view(rows, length)


def training_step(preset: str, documents: Any, rows: int, rounds: int) -> None:
    config = TrainConfig(data=documents, out="unused", preset=preset).resolved()
    tokenizer = make_tokenizer(config, documents)
    hrope = make_model(config, tokenizer, mean_paragraph_tokens=100)
    hrope.bind_tokenizer(tokenizer)
    stock = LlamaForCausalLM(
        LlamaConfig(**{key: getattr(hrope.config, key) for key in LlamaConfig.__annotations__})
    )
    input_ids = real_tokens(tokenizer, documents, rows, config.context)

    def step(model: Any) -> Job:
        optimizer = torch.optim.AdamW(model.to(DEVICE).train().parameters(), lr=1e-4, fused=True)

        def run() -> None:
            model(input_ids, labels=input_ids, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return run

    report(f"Training step, `{preset}`, {rows} × {config.context} tokens", step(stock), step(hrope), rounds)


@torch.no_grad()
def inference(documents: Any, length: int, rounds: int) -> None:
    stock = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).to(DEVICE)
    hrope, tokenizer = convert(stock)
    # One copy of the weights, so that where they lie in memory can't favour a side.
    stock.load_state_dict(hrope.state_dict(), strict=False, assign=True)
    input_ids = real_tokens(tokenizer, documents, 1, length + 20 * rounds + 1)
    prompt = input_ids[:, :length]

    def prefill(model: Any) -> Job:
        return lambda: model(prompt, logits_to_keep=1).cache

    def decode(model: Any) -> Job:
        cache, tokens = prefill(model)(), iter(input_ids[:, length:].split(1, dim=1))
        return lambda: model(next(tokens), cache=cache)

    def generate(model: Any) -> Job:
        return lambda: model.generate(prompt[:, :16], min_new_tokens=16, max_new_tokens=16, pad_token_id=0)

    report(f"Prefill, SmolLM2-135M, {length} tokens", prefill(stock), prefill(hrope), rounds)
    report("One cached token after that prompt", decode(stock), decode(hrope), 20 * rounds)
    report("`generate`, 16 tokens after 16", generate(stock), generate(hrope), rounds)


def share_of_peak(documents: Any, steps: int) -> None:
    """Counts 6 operations per weight and token, and causal attention. Padding counts as waste."""
    left, right = torch.randn(2, 2048, 2048, device=DEVICE)
    peak = 2 * 2048**3 / min(seconds(lambda: left @ right) for _ in range(10))
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        quiet = {"eval_strategy": "no", "disable_tqdm": True}
        config = TrainConfig(data=documents, out=folder, max_steps=steps, max_eval_windows=1, trainer=quiet)
        record = read_json(Path(train(config), "training.json"))
    settings = record["settings"]
    rate = record["epochs"] * record["density"]["tokens"] / record["train_seconds"]
    per_token = (
        6 * record["parameters"]
        + 6 * settings["num_hidden_layers"] * settings["hidden_size"] * settings["context"]
    )
    print(
        f"\n`train` at the `small` size: {rate:,.0f} tokens a second, {rate * per_token / 1e9:.0f} GFLOP/s, "
        f"which is {rate * per_token / peak:.0%} of the {peak / 1e9:.0f} GFLOP/s of a "
        "2048 × 2048 matrix product."
    )


def main() -> None:
    parts = ["small", "paper", "inference", "peak"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=10, help="pairs of timings for the slowest rows")
    parser.add_argument("--paper-batch", type=int, default=1, help="rows in the paper-size step")
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    keep_freed_memory()  # As `hrope train` does. Both sides gain alike.
    documents = load_corpus("python-stdlib", max_documents=100)

    print(f"On {DEVICE.type}, with {args.threads} threads, in float32.\n")
    print("| Work | Stock | hRoPE / stock | Quartiles | Pairs |\n|---|---|---|---|---|")
    if "small" in args.only:
        training_step("small", documents, 4, 6 * args.rounds)
    if "paper" in args.only:
        training_step("paper", documents, args.paper_batch, args.rounds)
    if "inference" in args.only:
        inference(documents, args.prompt, args.rounds)
    if "peak" in args.only:
        share_of_peak(documents, 8 * args.rounds)


if __name__ == "__main__":
    main()
