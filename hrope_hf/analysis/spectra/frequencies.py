"""Which frequencies dig the well: the compression curve with one paragraph pair silenced at a time."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from hrope_hf.analysis.paragraphs.depth import LABELS, measure_depths
from hrope_hf.analysis.paragraphs.interventions import level_column
from hrope_hf.analysis.probes.attention import no_coordinates
from hrope_hf.analysis.subject.settings import Options
from hrope_hf.analysis.subject.subject import NotApplicable, Subject, open_subject
from hrope_hf.core.options import choose_indices
from hrope_hf.results.base import Result
from hrope_hf.results.comparisons import compare
from hrope_hf.results.curves import curves
from hrope_hf.results.effects import DepthResult
from hrope_hf.results.estimates import Mean
from hrope_hf.results.intervals import draw_weights, simultaneous_band

from .results import FrequencyResult, Silenced

ROW = level_column("paragraph")


def well_by_frequency(
    checkpoint: Any,
    corpus: Any,
    *,
    pairs: Sequence[int] | None = None,
    group_by: str = "own",
    **options: Unpack[Options],
) -> FrequencyResult:
    """Each paragraph pair's part in U(k): the model's curve less its curve with that pair silenced.

    A silenced pair no longer turns with the paragraph coordinate, and keeps its content. The parts needn't
    add up, since the softmax and later layers are not linear, so all the pairs are also silenced together.
    Each curve costs one pass over the corpus.

    Args:
        checkpoint: An hRoPE model with a paragraph channel.
        corpus: Any source that `load_corpus` takes.
        pairs: The pairs to silence, as columns of `model.get_momenta()`. By default all that paragraphs turn.
        group_by: As in `compression_depth`.
        **options: The keywords common to all analyses; see docs/analysis.md.
    """
    with open_subject(checkpoint, corpus, **options) as subject:
        return _measure(subject, pairs, group_by)


def run_frequencies(
    subject: Subject, *, pairs: Sequence[int] | None = None, group_by: str = "own"
) -> dict[str, Result]:
    return {"frequencies": _measure(subject, pairs, group_by)}


@contextmanager
def silencing(backbone: Any, pairs: list[int]) -> Iterator[None]:
    """Zero the paragraph momenta of `pairs`, and put them back to the bit afterwards."""
    fixed = backbone.rotary_emb.momenta
    saved = fixed.clone()
    try:
        # A learned M is this buffer plus a parameter, which stays as it is.
        fixed[ROW, pairs] -= backbone.get_momenta()[ROW, pairs].to(fixed.device)
        yield
    finally:
        fixed.copy_(saved)


def _measure(subject: Subject, pairs: Sequence[int] | None, group_by: str) -> FrequencyResult:
    if group_by not in LABELS:
        raise ValueError(f'group_by is {group_by!r}. Choose "own" or "text".')
    if not subject.is_hrope:
        raise NotApplicable(no_coordinates(subject.model))
    frequencies = subject.backbone.get_momenta()[ROW].cpu().numpy()
    turning = np.flatnonzero(frequencies).tolist()
    if not turning:
        raise NotApplicable(
            "The paragraph coordinate turns none of this model's pairs, so there is none to silence."
        )
    chosen = turning if pairs is None else choose_indices("pairs", pairs, len(frequencies))
    if idle := [pair for pair in chosen if pair not in turning]:
        raise ValueError(f"The paragraph coordinate doesn't turn pair {idle[0]}. Choose from {turning}.")

    # First, so that a resume folder is tied to the model as it is.
    whole = measure_depths(subject, "own", [group_by])[group_by]
    silenced, together = [], None
    if whole.depth is not None:
        for pair in sorted(chosen, key=lambda pair: -abs(frequencies[pair])):
            silenced.append(_silence(subject, whole, [pair], float(frequencies[pair])))
        together = silenced[0] if len(turning) == 1 else _silence(subject, whole, turning, None)
    return FrequencyResult(
        curve=whole.curve,
        band=whole.band,
        depth=whole.depth,
        depth_at=whole.depth_at,
        reason=whole.reason,
        silenced=silenced,
        all_silenced=together,
        group_by=group_by,
        documents=whole.documents,
    )


def _silence(subject: Subject, whole: DepthResult, pairs: list[int], frequency: float | None) -> Silenced:
    # The same subject, but with its own names for saved work: a resume must not find the unsilenced pass.
    name = f"silenced-{pairs[0] if len(pairs) == 1 else 'all'}"
    view: Any = copy.copy(subject)
    view.settings = replace(subject.settings, by_head=False)
    view.sweep = lambda inner, measure: subject.sweep(f"{name}-{inner}", measure)
    with silencing(subject.backbone, pairs):
        quiet = measure_depths(view, "own", [whole.group_by])[whole.group_by]

    ks = [k for k in whole.curve if k in quiet.curve]
    weights = draw_weights(whole.documents, whole.draws, whole.seed)
    before, after = (
        curves(r.sums[0], weights, [whole.baseline])[whole.baseline][:, ks] for r in (whole, quiet)
    )
    gap = compare(whole, quiet, draws=whole.draws, seed=whole.seed)
    return Silenced(
        pairs=pairs,
        frequency=frequency,
        curve=quiet.curve,
        part=dict(zip(ks, (before - after)[0].tolist(), strict=True)),
        part_band=dict(zip(ks, simultaneous_band((before - after)[None]), strict=True)) if ks else {},
        depth=quiet.depth,
        depth_at=quiet.depth_at,
        depth_part=Mean(gap.gap, gap.interval),
    )
