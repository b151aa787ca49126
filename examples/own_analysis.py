"""An analysis of your own, with its figure. Once imported, it can be named wherever a built-in one can."""

from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from hrope_hf.analysis import Result, Subject, mean_attention, register_analysis
from hrope_hf.report import register_plot


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SinkResult(Result):
    kind = "sink"

    shares: list[float]  # by the query's position

    def describe(self) -> str:
        return f"query {len(self.shares)} gives the first token {self.shares[-1]:.1%} of its attention"


@register_analysis("sink")
def measure_sink(subject: Subject, *, queries: int = 16) -> SinkResult:
    """How much attention a window's first token gets."""

    def measure(index: int, totals: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        windows = [window for window in subject.windows(index) if len(window.input_ids) >= queries]
        maps = (mean_attention(subject.model, **subject.inputs(window)) for window in windows)
        return {"shares": np.array([one[0, :queries, 0].tolist() for one in maps]).reshape(-1, queries)}

    # A sweep brings progress, resuming and several processes. Its name must hold every option.
    records = subject.sweep(f"sink-{queries}", measure).records
    return SinkResult(shares=np.concatenate([record["shares"] for record in records]).mean(0).tolist())


@register_plot(SinkResult)
def plot_sink(result: SinkResult) -> Figure:
    figure = Figure(figsize=(5, 3), layout="constrained")
    figure.subplots(subplot_kw={"xlabel": "query's position", "ylabel": "share"}).plot(result.shares)
    return figure
