"""The ratio of two jobs' times, as a row of a Markdown table."""

import statistics
import time
from collections.abc import Callable

import torch

Job = Callable[[], object]
LEAST_PAIRS = 4


def heading(ours: str) -> str:
    return f"| Work | Stock | {ours} / stock | Quartiles | Pairs |\n|---|---|---|---|---|"


def time_of(job: Job, device: torch.device) -> float:
    start = time.perf_counter()
    job()
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter() - start


def compare(
    name: str, stock: Job, ours: Job, device: torch.device, seconds: float, warm_ups: int = 3
) -> None:
    """Print the median ratio of neighbouring timings. The order alternates, so drift favours neither."""
    for job in (stock, ours) * warm_ups:  # Compilation, and then the recording of CUDA graphs.
        time_of(job, device)
    pairs, end = [], time.perf_counter() + seconds
    while len(pairs) < LEAST_PAIRS or time.perf_counter() < end:
        for order in ((stock, ours), (ours, stock)):
            times = {job: time_of(job, device) for job in order}
            pairs.append((times[stock], times[ours]))
    low, middle, high = statistics.quantiles([new / old for old, new in pairs], method="inclusive")
    typical = 1000 * statistics.median(old for old, _ in pairs)
    print(
        f"| {name} | {typical:,.1f} ms | {middle:.3f} | {low:.3f} to {high:.3f} | {len(pairs)} |", flush=True
    )
