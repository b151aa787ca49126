"""Attention pooled by paragraph: where a paragraph's queries look, with no control for distance."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Unpack

import numpy as np
import torch

from hrope_hf.analysis.probes.attention import probing
from hrope_hf.analysis.probes.batches import Job, Lookahead
from hrope_hf.analysis.registry import register_analysis
from hrope_hf.analysis.subject.settings import Options
from hrope_hf.analysis.subject.subject import Subject, open_subject
from hrope_hf.core.options import check_count, checks_keywords
from hrope_hf.core.types import Checkpoint
from hrope_hf.data.sources import Source
from hrope_hf.results.base import CorpusResult
from hrope_hf.results.estimates import NOT_IDENTIFIABLE
from hrope_hf.results.intervals import MIN_DOCUMENTS
from hrope_hf.results.pairs import Arrays, add_on_device, summable

PARAGRAPHS = 8


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class PooledResult(CorpusResult):
    """The mean share of a query's attention that each of the text's paragraphs gets. Windows weigh equally.

    Paragraphs are counted from a window's start, and there is a row for each that enough documents reach.
    """

    kind = "pooled"

    # [query's paragraph][key's], zero above the diagonal
    shares: list[list[float]] = field(default_factory=list)
    first_token: list[float] = field(default_factory=list)  # the rest of each row: the attention sink's share
    documents: list[int] = field(default_factory=list)  # behind each row
    reason: str | None = None

    def describe(self) -> str:
        if not self.shares:
            return f"pooled attention {NOT_IDENTIFIABLE}: {self.reason}"
        return (
            f"queries in a window's paragraph {len(self.shares)} give {self.shares[-1][-1]:.1%} of their "
            f"attention to it, and {self.first_token[-1]:.1%} to the first token"
        )


@checks_keywords
def pooled_attention(
    checkpoint: Checkpoint, corpus: Source, *, paragraphs: int = PARAGRAPHS, **options: Unpack[Options]
) -> PooledResult:
    """Attention, averaged over layers and heads, among the first `paragraphs` paragraphs of each window."""
    with open_subject(checkpoint, corpus, **options) as subject:
        return measure_pooled(subject, paragraphs=paragraphs)


@register_analysis("pooled")
def measure_pooled(subject: Subject, *, paragraphs: int = PARAGRAPHS) -> PooledResult:
    """Attention pooled by paragraph."""
    check_count("paragraphs", paragraphs, 2)
    subject.require_paragraphs()

    def jobs(index: int) -> Iterator[Job[np.ndarray]]:
        for window in subject.windows(index):
            # Later tokens can't change these rows, so the pass stops short of them.
            length = int(np.searchsorted(window.paragraph_ids, paragraphs))
            inputs = {name: tensor[:, :length] for name, tensor in subject.inputs(window).items()}
            yield Job(window.paragraph_ids[:length], inputs)

    def measure(index: int, totals: Arrays) -> Arrays:
        record = {"sums": np.zeros((paragraphs, 1 + paragraphs)), "windows": np.zeros(paragraphs)}
        for job, attention in attend(index):
            # [T, 1 + paragraphs]: the first token is a group of its own, and no query.
            groups = np.eye(1 + paragraphs)[np.r_[0, 1 + job.item[1:]]]
            queries, weights = groups[:, 1:].sum(0), summable(attention).double()
            means, sums = (
                torch.as_tensor(part, device=weights.device)
                for part in (groups[:, 1:] / np.maximum(queries, 1), groups)
            )
            add_on_device(record, "sums", means.T @ weights @ sums)
            record["windows"] += queries > 0
        return record

    with probing(subject.model) as probe:
        attend = Lookahead(probe, jobs, subject.upcoming)
        records = list(subject.sweep(f"pooled-{paragraphs}", measure).documents.values())
    windows = np.stack([record["windows"] for record in records])
    documents = (windows > 0).sum(0)
    rows = int(np.cumprod(documents >= MIN_DOCUMENTS).sum())
    if rows < 2:
        return PooledResult(
            reason=f"fewer than {MIN_DOCUMENTS} documents have a window with two paragraphs. Use more."
        )
    means = np.sum([record["sums"][:rows] for record in records], axis=0) / windows.sum(0)[:rows, None]
    return PooledResult(
        shares=means[:, 1 : 1 + rows].tolist(),
        first_token=means[:, 0].tolist(),
        documents=documents[:rows].tolist(),
    )
