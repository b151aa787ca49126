"""How a fake merge or split deflects the paths of the tokens after it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Unpack

import numpy as np
import torch
from transformers import DynamicCache

from hrope_hf.analysis.paragraphs.edits import EDITS, Edit, window_sites
from hrope_hf.analysis.paragraphs.interventions import Intervention, Level, level_column
from hrope_hf.analysis.paragraphs.sites import SKIP_CAUSES, Site
from hrope_hf.analysis.probes.hidden_states import Tracer
from hrope_hf.analysis.registry import register_analysis
from hrope_hf.analysis.subject.settings import Options
from hrope_hf.analysis.subject.subject import Subject, open_subject
from hrope_hf.core.options import checks_keywords
from hrope_hf.core.precision import in_float32
from hrope_hf.core.types import Checkpoint
from hrope_hf.data.sources import Source
from hrope_hf.results.base import CorpusResult, Result
from hrope_hf.results.estimates import Estimate, describe_number, tally
from hrope_hf.results.pairs import Arrays, add_padded

from .geometry import MEASURES, defined_mean, measure_deflection


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class EditDeflectionResult(CorpusResult):
    """How far a fake merge or split moves the paths of the tokens after it. Intervals are over documents."""

    kind = "edit_deflection"

    edit: str
    level: str
    measures: dict[str, Estimate]  # as in DeflectionResult; sites weigh equally
    by_layer: list[Estimate]
    sites: int
    skipped: dict[str, int]
    documents: int  # those with a site
    last_state: str

    def describe(self) -> str:
        figures = ", ".join(f"{name}={describe_number(mean.value)}" for name, mean in self.measures.items())
        return f"fake {self.level} {self.edit}: {figures}, sites={self.sites}"


@checks_keywords
def edit_deflection(
    checkpoint: Checkpoint,
    corpus: Source,
    *,
    edit: Edit = "merge",
    level: Level = "paragraph",
    final_norm: bool = False,
    **options: Unpack[Options],
) -> EditDeflectionResult:
    """The four measures of `deflection` between an hRoPE model's paths with and without a fake `edit`.

    The sites are those of `fake_merge` and `fake_split`, and the tokens followed are their queries: the later
    paragraph of a merge, and the second half of a split. See `curvature` for `final_norm`.
    """
    if edit not in EDITS:
        raise ValueError(f'edit is {edit!r}. Choose "merge" or "split".')
    level_column(level)
    with open_subject(checkpoint, corpus, **options) as subject:
        return _measure(subject, edit, level, final_norm)


@register_analysis("edit_deflection")
def measure_edit_deflections(
    subject: Subject, *, level: Level = "paragraph", final_norm: bool = False
) -> dict[str, Result]:
    """How a fake merge, and a fake split, move tokens' paths."""
    return {f"{edit}_deflection": _measure(subject, edit, level, final_norm) for edit in EDITS}


def _measure(subject: Subject, edit: str, level: Level, final_norm: bool) -> EditDeflectionResult:
    subject.require_coordinates()
    if (edit, level) == ("merge", "paragraph"):
        subject.require_paragraphs()
    tracer = Tracer(subject.backbone, final_norm=final_norm)

    def measure(index: int, totals: Arrays) -> Arrays:
        record: Arrays = {}
        for window in subject.windows(index):
            inputs = subject.inputs(window)
            sites = window_sites(subject, window, inputs["coordinates"], edit, level)
            counts = np.array([len(sites.usable), *sites.skipped.values()])
            totals["sites"] = add_padded(totals.get("sites"), counts)
            for measures in _site_deflections(tracer, sites.usable, edit, level, **inputs):
                for name, values in measures.items():
                    tally(record, name, defined_mean(values, -1)[..., None], by_row=name == "by_layer")
        return record

    with in_float32(subject.model):
        sweep = subject.sweep(f"deflection-{level}-{edit}{'-normed' * final_norm}", measure)
    sites, *skipped = sweep.totals.get("sites", np.zeros(1 + len(SKIP_CAUSES), int)).tolist()
    bootstrap = subject.bootstrap(sweep)
    return EditDeflectionResult(
        edit=edit,
        level=level,
        measures={name: bootstrap.mean(name) if sites else Estimate() for name in MEASURES},
        by_layer=bootstrap.means("by_layer") if sites else [],
        sites=sites,
        skipped=dict(zip(SKIP_CAUSES, skipped, strict=True)),
        documents=len(bootstrap.records),
        last_state=tracer.last_state,
    )


def _site_deflections(
    tracer: Tracer,
    sites: Sequence[Site],
    edit: str,
    level: Level,
    *,
    input_ids: torch.Tensor,
    coordinates: torch.Tensor,
) -> Iterator[dict[str, np.ndarray]]:
    """The measures at each site of a window. As in `edits.site_effects`, an edit runs only its own tokens."""
    if not sites:
        return
    cache = DynamicCache()
    unedited = tracer(input_ids=input_ids, coordinates=coordinates, cache=cache, use_cache=True).states
    # Where this level turns no pair an edit changes no angle, and a second pass would add only rounding.
    is_blind = not tracer.backbone.get_momenta()[level_column(level)].any()
    for site in reversed(sites):
        before = after = [state[site.queries] for state in unedited]
        if not is_blind:
            edited = getattr(Intervention, edit)(site.at, level=level).apply(coordinates)
            cache.crop(site.at - cache.get_seq_length())
            inputs = {"input_ids": input_ids[:, site.queries], "coordinates": edited[:, site.queries]}
            after = tracer(**inputs, cache=cache, use_cache=True).states
        yield measure_deflection(before, after)
