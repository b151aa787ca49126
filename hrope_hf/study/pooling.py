"""Several folders' saved results as one, for `hrope report`."""

from collections.abc import Sequence

from hrope_hf.analysis import Results, Run, load_results
from hrope_hf.core.types import Record, StrPath
from hrope_hf.data.rule_choice import name_rules
from hrope_hf.results.origins import training_conditions

# Of the settings that folders record, those that decide which text is measured, and how.
_MEASURING = (
    "context",
    "max_documents",
    "max_windows_per_document",
    "baseline",
    "min_displacement",
    "max_displacement",
)


def pool_results(folders: Sequence[StrPath]) -> Results:
    """Runs of one name on one corpus become seeds of one another. Anything unlike is refused."""
    parts = {str(folder): load_results(folder) for folder in folders}
    first = next(iter(parts.values()))
    pooled = Results(settings=dict(first.settings), versions=dict(first.versions))
    corpus_from: dict[str, str] = {}
    runs_from: dict[tuple[str, str, int | None], list[tuple[str, Run]]] = {}
    for folder, part in parts.items():
        for name, corpus in part.corpora.items():
            other = corpus_from.setdefault(name, folder)
            _check_alike(
                f"The corpus {name!r}", {place: _measuring(parts[place], name) for place in (other, folder)}
            )
            pooled.corpora.setdefault(name, corpus).results.update(corpus.results)
        for run in part.runs:
            seeds = runs_from.setdefault((run.corpus, run.model, run.step), [])
            for other, earlier in seeds:
                _check_seeds(other, earlier, folder, run)
            seeds.append((folder, run))
        pooled.runs += part.runs
        pooled.seeds = sorted({*pooled.seeds, *part.seeds})
        _keep_shared(pooled, part)
    return pooled


def _measuring(results: Results, corpus: str) -> Record:
    settings, record = results.settings, results.corpora[corpus]
    trained = next((run.training for run in results.runs if run.corpus == corpus and run.training), {})
    own = {name: settings.get(name) for name in _MEASURING}
    own["context"] = own["context"] or trained.get("settings", {}).get("context")
    return {
        "its documents": record.data_hash[:16],
        "rules": name_rules(record.rules, record.paragraph_markers),
        "the release of hrope-hf": results.versions.get("hrope-hf"),
        "the seed of the sample": settings.get("analysis_seed", settings.get("seed")),
        **own,
        **{
            f"{name}[{analysis!r}]": settings.get(name, {}).get(analysis)
            for name in ("options", "window_limits")
            for analysis in settings.get("analyses") or ()
        },
    }


def _check_seeds(first_folder: str, first: Run, folder: str, run: Run) -> None:
    subject = f"The model {run.model!r} on {run.corpus!r}"
    if run.seed is None or first.seed is None or run.seed == first.seed:
        raise ValueError(
            f"{subject} is in both {first_folder} and {folder}, and not with two training seeds. "
            "Leave one out, or give the checkpoints other --names."
        )
    _check_alike(subject, {first_folder: _training(first), folder: _training(run)})
    if first.results.keys() != run.results.keys():
        raise ValueError(
            f"{subject} has other analyses in {first_folder} than in {folder}. Add the missing ones with "
            "`hrope study --resume --analyses ...`."
        )


def _training(run: Run) -> Record:
    return {"variant": run.variant, **training_conditions(run.training)}


def _check_alike(subject: str, records: dict[str, Record]) -> None:
    (first_folder, first), (folder, second) = next(iter(records.items())), next(reversed(records.items()))
    for name in first:
        if second.get(name, first[name]) != first[name]:
            raise ValueError(
                f"{subject} differs in {name}: {first[name]!r} in {first_folder}, and {second[name]!r} in "
                f"{folder}. Unlike runs can't be pooled, so make a report of each."
            )


def _keep_shared(pooled: Results, part: Results) -> None:
    """The report shows one table of settings, which must hold for every run."""
    sweep = {**pooled.settings.get("sweep", {}), **part.settings.get("sweep", {})}
    pooled.settings = {
        name: value for name, value in pooled.settings.items() if part.settings.get(name) == value
    }
    pooled.settings |= {"sweep": sweep} if sweep else {}
    for package, version in part.versions.items():
        known = pooled.versions.get(package, version).split(", ")
        pooled.versions[package] = ", ".join(dict.fromkeys([*known, version]))
