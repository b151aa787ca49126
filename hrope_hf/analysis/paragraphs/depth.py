"""The compression curve of a checkpoint."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Literal, Unpack, get_args

import numpy as np

from hrope_hf.analysis.probes.attention import probing
from hrope_hf.analysis.probes.batches import Job, Lookahead
from hrope_hf.analysis.probes.layers import find_layers
from hrope_hf.analysis.registry import register_analysis
from hrope_hf.analysis.subject.sampling import Window
from hrope_hf.analysis.subject.settings import Options
from hrope_hf.analysis.subject.subject import Subject, open_subject
from hrope_hf.analysis.subject.sweeps import Sweep, prefixed
from hrope_hf.core.options import checks_keywords
from hrope_hf.core.types import Checkpoint
from hrope_hf.data.sources import Source
from hrope_hf.results import pairs
from hrope_hf.results.base import Result
from hrope_hf.results.paragraphs.curves import BASELINES, CurveOptions
from hrope_hf.results.paragraphs.depth import DepthResult, depth_from_documents, not_identifiable

from .heads import HeadCells, head_depths

Labels = Literal["own", "text"]
LABELS: tuple[Labels, ...] = get_args(Labels)
PERIODIC = (
    "the periodic control's own paragraph displacement is nearly a function of distance. "
    'Use group_by="text".'
)


@checks_keywords
def compression_depth(
    checkpoint: Checkpoint,
    corpus: Source,
    *,
    rotate_by: Labels = "own",
    group_by: Labels = "own",
    **options: Unpack[Options],
) -> DepthResult:
    """How much less a model attends across k paragraphs than inside one, at equal token distance.

    Args:
        checkpoint: A Hub name, a folder, a PEFT adapter or a live causal model, hRoPE or stock.
        corpus: Any source that `load_corpus` takes.
        rotate_by: The paragraph ids that the model is given: its "own" (a control's are not the text's), or
            the "text"'s.
        group_by: The paragraph ids that define k, from the same two.
        **options: The keywords common to all analyses; see docs/analysis.md.
    """
    check_labels(rotate_by=rotate_by, group_by=group_by)
    with open_subject(checkpoint, corpus, **options) as subject:
        return subject.stamp(measure_depths(subject, rotate_by, [group_by])[group_by])


@register_analysis("depth")
def measure_depth(subject: Subject, *, rotate_by: Labels = "own") -> dict[str, Result]:
    """The depth on the model's own labels and on the text's, from one pass."""
    check_labels(rotate_by=rotate_by)
    depths = measure_depths(subject, rotate_by, LABELS)
    return {"depth": depths["own"], "depth_text": depths["text"]}


def check_labels(**choices: str) -> None:
    for name, labels in choices.items():
        if labels not in LABELS:
            raise ValueError(f'{name} is {labels!r}. Choose "own" or "text".')


def measure_depths(
    subject: Subject, rotate_by: Labels, group_by: Sequence[Labels], *, altered: str = ""
) -> dict[Labels, DepthResult]:
    """A result for each entry of `group_by`.

    `altered` names a passing change to the model. Such a pass is saved apart, and is never by head.
    """
    subject.require_paragraphs()
    # For all but the controls, "own" and "text" are one labelling, which is measured once.
    sources = {labels: subject.paragraph_source if labels == "own" else "text" for labels in LABELS}
    measurable = sorted({sources[labels] for labels in group_by} - {"periodic"})
    blank = DepthResult(
        **asdict(CurveOptions.of(subject.settings)),
        documents=len(subject.keys),
        baseline_depths=dict.fromkeys(BASELINES),
        baseline_intervals=dict.fromkeys(BASELINES),
    )
    results = {"periodic": not_identifiable(blank, PERIODIC)}
    if measurable:
        sweep = _sweep(subject, sources[rotate_by], measurable, altered)
        results |= {source: _estimate(subject, sweep, source) for source in measurable}
    return {
        labels: replace(results[sources[labels]], rotate_by=rotate_by, group_by=labels) for labels in group_by
    }


def paragraph_labels(subject: Subject, window: Window, source: str) -> np.ndarray:
    """A window's paragraph ids [T], from the text or from the model's control."""
    if source == "text":
        return window.paragraph_ids
    return subject.inputs(window, source)["coordinates"][0, :, 0].cpu().numpy()


def _sweep(subject: Subject, rotation: str, sources: Sequence[str], altered: str) -> Sweep:
    options, by_head = CurveOptions.of(subject.settings), subject.settings.by_head and not altered

    def jobs(index: int) -> Iterator[Job[tuple[dict[str, np.ndarray], dict[str, HeadCells]]]]:
        for window in subject.windows(index):
            labels = {source: paragraph_labels(subject, window, source) for source in sources}
            heads = {source: HeadCells(labels[source], options) for source in sources if by_head}
            yield Job((labels, heads), subject.inputs(window, rotation), [*heads.values()])

    def measure(index: int, totals: pairs.Arrays) -> pairs.Arrays:
        documents: dict[str, pairs.Arrays] = {source: {} for source in sources}
        for job, attention in attend(index):
            (labels, heads), y = job.item, attention.log_()
            pairs.add_to_mean_map(totals, y)
            for source, document in documents.items():
                pairs.add_window(document, y, labels[source], options.max_displacement)
            for source, cells in heads.items():
                cells.add_to(totals, f"heads/{source}/")
        record: pairs.Arrays = {}
        for source, document in documents.items():
            record |= prefixed(f"{source}/", pairs.close_document(document))
        return record

    with probing(subject.model) as probe:
        attend = Lookahead(probe, jobs, subject.upcoming)
        return subject.sweep(f"depth{altered}-{rotation}-by-{'-'.join(sources)}", measure)


def _estimate(subject: Subject, sweep: Sweep, source: str) -> DepthResult:
    settings = subject.settings
    documents = sweep.part(f"{source}/").documents
    result = depth_from_documents(
        documents,
        sweep.totals,
        CurveOptions.of(settings),
        draws=settings.draws,
        seed=settings.seed,
        device=subject.device,
    )
    heads = sweep.part(f"heads/{source}/").totals
    if not heads or result.depth is None:
        return result
    layers = len(find_layers(subject.backbone))
    return replace(result, **head_depths(heads, result, CurveOptions.of(settings), layers))
