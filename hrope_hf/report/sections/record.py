"""What was left out or has no section of its own, and what a reader needs to repeat the work."""

import json

from hrope_hf.data.rule_choice import name_rules
from hrope_hf.report.blocks import Cell, Chart, Section, Table
from hrope_hf.report.findings import Findings
from hrope_hf.report.registry import PLOTS, SECTIONS, register_section
from hrope_hf.results.base import Skipped


def _leftovers(findings: Findings) -> list[Section]:
    presented = tuple(kind for entry in SECTIONS for kind in entry.presents)
    charts: list[Chart] = []
    everything = [(run.corpus, run.model, run.seed, run.results) for run in findings.runs]
    other: list[list[Cell]] = []
    skipped: list[list[Cell]] = []
    for corpus, model, seed, results in [
        *everything,
        *((name, "", None, corpus.results) for name, corpus in findings.results.corpora.items()),
    ]:
        for name, result in results.items():
            if not isinstance(result, (Skipped, *presented)):
                other.append([corpus, model, seed, name, result.describe()])
                if draw := PLOTS.get(type(result)):
                    title = ", ".join(
                        filter(None, [name, model, corpus, "" if seed is None else f"seed {seed}"])
                    )
                    charts.append(Chart(f"other {len(charts) + 1}", title, result.describe(), draw(result)))
            elif isinstance(result, Skipped) and [model, name, result.reason] not in skipped:
                skipped.append([model, name, result.reason])
    tables = [
        Table(
            "other",
            "Results without a section",
            "results.json has each of these in full.",
            ["Corpus", "Model", "Seed", "Analysis", "Result"],
            other,
        ),
        Table(
            "skipped",
            "Not measured",
            "These analyses were asked for, and don't apply to the model.",
            ["Model", "Analysis", "Why"],
            skipped,
        ),
    ]
    return (
        [Section("Other analyses", [*charts, *(table for table in tables if table.rows)])]
        if other or skipped
        else []
    )


@register_section(1000)
def sections(findings: Findings) -> list[Section]:
    results = findings.results
    corpora = Table(
        "corpora",
        "Corpora",
        "Models are comparable only on the same documents, which the hash identifies.",
        ["Corpus", "Source", "Split", "Rules", "Documents", "Hash"],
        [
            [
                name,
                corpus.source,
                corpus.split,
                name_rules(corpus.rules, corpus.paragraph_markers),
                corpus.documents,
                corpus.data_hash[:16],
            ]
            for name, corpus in results.corpora.items()
        ],
    )
    settings = Table(
        "settings",
        "Settings and versions",
        "results.json holds these too, with every run's training record.",
        ["Name", "Value"],
        [
            [name, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)]
            for name, value in {**results.settings, **results.versions}.items()
            if value not in (None, {}, [])
        ],
        folded=True,
    )
    return [*_leftovers(findings), Section("Data and settings", [corpora, settings])]
