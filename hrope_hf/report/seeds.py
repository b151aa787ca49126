"""For sections whose results the summary doesn't average: their seeds, and the model to measure against."""

from collections.abc import Sequence

from .findings import Findings, Kind


def by_model(
    findings: Findings, kind: type[Kind], name: str | None = None
) -> dict[tuple[str, str], list[Kind]]:
    """Each seed's result, by (corpus, model)."""
    groups: dict[tuple[str, str], list[Kind]] = {}
    for run, result in findings.each(kind, name):
        groups.setdefault((run.corpus, run.model), []).append(result)
    return groups


def reference_model(findings: Findings, models: Sequence[str], *, like: str = "") -> str:
    """The first `hrope_axial` of `models`, else the first: at the indexing and frequency of `like`."""
    return min(
        models, key=lambda model: (findings.variant(model) != "hrope_axial", findings.unlike(model, like))
    )


def row_name(findings: Findings, corpus: str, model: str) -> str:
    return f"{corpus}: {model}" if len(findings.corpora) > 1 else model
