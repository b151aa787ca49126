"""What `hrope study` and `hrope analyze` share: the analysis settings, and measuring a checkpoint once."""

import dataclasses
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from inspect import signature
from pathlib import Path
from typing import Any

from hrope_hf.analysis import ANALYSES, Result, Results, Run, load_results, run_analyses
from hrope_hf.analysis.subject.settings import Settings
from hrope_hf.core.options import check_list, option
from hrope_hf.core.processes import processes
from hrope_hf.core.public_names import without_paths
from hrope_hf.report.headlines import summary_text
from hrope_hf.report.page import write_report
from hrope_hf.results.results_file import RESULTS_FILE

PER_ANALYSIS = ("analyses", "options", "window_limits")
_SAME_NAME = (
    "max_documents",
    "max_windows_per_document",
    "baseline",
    "min_displacement",
    "max_displacement",
    "draws",
    "by_head",
    "device",
    "dtype",
    "progress",
)
# These change how the work is done, and not what comes of it.
_NOT_RECORDED = ("out", "resume", "dry_run", "workers", "progress", "trust_remote_code")
# These read no model, so one run on each corpus is enough.
_OF_THE_CORPUS = ("corpus_statistics",)


@dataclass(kw_only=True)
class MeasuringConfig:
    """The fields that `StudyConfig` and `AnalyzeConfig` have in common."""

    out: str | Path = field(metadata={"help": "the folder for the results and the report"})
    resume: bool = option("continue interrupted work in the same folder", False)
    analyses: list[str] | None = field(default=None, metadata={"help": f"any of: {', '.join(ANALYSES)}"})
    options: dict[str, Any] = field(
        default_factory=dict,
        metadata={"help": "one analysis's own options, such as merge='{level: sentence}'"},
    )
    max_documents: int | None = option("measure a seeded sample of at most this many documents")
    max_windows_per_document: int | None = option("measure at most this many windows of each document")
    window_limits: dict[str, int] = field(
        default_factory=dict, metadata={"help": "that limit for one analysis, such as depth=16"}
    )
    baseline: str = option("same_paragraph (the default), all_pairs or linear", Settings.baseline)
    min_displacement: int = option("the first k of the curve (1)", Settings.min_displacement)
    max_displacement: int = option("the last k of the curve (6)", Settings.max_displacement)
    draws: int = option("bootstrap draws behind each interval (2000)", Settings.draws)
    by_head: bool = option("also give depth and effects by layer and head", False)
    example: str | None = option("also draw this text's attention before and after a fake merge")
    text_column: str | None = option("the column that holds the text")
    rules: str | None = option("prose, lines or code; by default the model's own, or chosen from the corpus")
    device: str | None = option("where the analyses run; by default a GPU if there is one")
    dtype: str | None = option("the analyses' precision; by default half on a GPU, else float32")
    progress: bool = option("show the analyses' progress bars", True)

    def __post_init__(self) -> None:
        if self.analyses is not None:
            check_list("analyses", self.analyses)
        for name in (*(self.analyses or ()), *self.options, *self.window_limits):
            if name not in ANALYSES:
                raise ValueError(f"Unknown analysis {name!r}. Choose from: {', '.join(ANALYSES)}.")
        for name, given in self.options.items():
            known = list(signature(ANALYSES[name].load()).parameters)[1:]
            if not isinstance(given, Mapping) or not set(given) <= set(known):
                raise ValueError(
                    f"The options of {name} are {given!r}. Give a mapping with any of: "
                    f"{', '.join(known) or 'nothing'}."
                )
        for limit in self.window_limits.values():
            Settings(max_windows_per_document=limit)
        Settings(**{name: getattr(self, name) for name in _SAME_NAME})

    def analysis_keywords(self) -> dict[str, Any]:
        """The keywords for `measure` that these fields set. Call it on a resolved config."""
        keywords = {name: getattr(self, name) for name in (*PER_ANALYSIS, *_SAME_NAME)}
        if self.example is not None:
            keywords["analyses"] = list(dict.fromkeys([*keywords["analyses"], "example"]))
            own = {**self.options.get("example", {}), "text": self.example}
            keywords["options"] = {**self.options, "example": own}
        if unused := [name for name in self.options if name not in keywords["analyses"]]:
            raise ValueError(f"There are options for {unused[0]}, which won't run. Add it to --analyses.")
        return keywords

    def to_dict(self) -> dict[str, Any]:
        """The settings that decide the results, as JSON data with no local paths."""
        names = [item.name for item in dataclasses.fields(self) if item.name not in _NOT_RECORDED]
        return without_paths({name: getattr(self, name) for name in names}, inputs=True)


def measure(checkpoint: Any, documents: Any, folder: Path, run: Run, keywords: Mapping[str, Any]) -> Results:
    """Results that hold `run` with its analyses, kept in `folder` so that they are never made twice."""
    if (folder / RESULTS_FILE).exists():
        return load_results(folder)
    common = {name: value for name, value in keywords.items() if name not in PER_ANALYSIS}
    by_limit: dict[int | None, list[str]] = {}
    for name in keywords["analyses"]:
        limit = keywords["window_limits"].get(name, keywords["max_windows_per_document"])
        by_limit.setdefault(limit, []).append(name)
    found: dict[str, Result] = {}
    for limit, names in by_limit.items():
        common.update(max_windows_per_document=limit, resume_dir=folder / "partial" / names[0])
        output = run_analyses(checkpoint, documents, names, options=keywords["options"], **common)
        found |= output.results
    run = dataclasses.replace(run, variant=output.variant, results=found)
    results = Results(settings={"context": output.context}, corpora={run.corpus: output.corpus}, runs=[run])
    if processes()[0] == 0:
        results.save(folder)
        shutil.rmtree(folder / "partial", ignore_errors=True)
    return results


def without_corpus_analyses(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords for each run on a corpus but the first."""
    analyses = [name for name in keywords["analyses"] if name not in _OF_THE_CORPUS]
    return {**keywords, "analyses": analyses or keywords["analyses"]}


def move_corpus_results(results: Results) -> None:
    """File what was measured on a corpus alone under the corpus, and not under the run that measured it."""
    for run in results.runs:
        for name in run.results.keys() & _OF_THE_CORPUS:
            results.corpora[run.corpus].results[name] = run.results.pop(name)


def measure_steps(
    checkpoint: Path, documents: Any, folder: Path, run: Run, keywords: Mapping[str, Any]
) -> list[Run]:
    """The depth at each checkpoint that Trainer kept in `checkpoint`, but for the one that ends the run."""
    last = (run.training or {}).get("settings", {}).get("max_steps")
    keywords = {**keywords, "analyses": ["depth"], "by_head": False}
    runs = []
    for step, path in saved_steps(checkpoint).items():
        if step != last:
            at_step = dataclasses.replace(run, step=step, training=None)
            runs += measure(path, documents, folder / f"step-{step}", at_step, keywords).runs
    return runs


def saved_steps(folder: Path) -> dict[int, Path]:
    """Trainer's whole checkpoints in `folder`, in order. It writes its state last."""
    states = folder.glob("checkpoint-*/trainer_state.json")
    found = {
        int(m[1]): path.parent
        for path in states
        if (m := re.fullmatch(r"checkpoint-(\d+)", path.parent.name))
    }
    return dict(sorted(found.items()))


def finish(results: Results, out: Path) -> None:
    """Write the results, then the report, and print the main figures."""
    results.save(out)
    report = write_report(results, out)
    print(f"\n{summary_text(results)}\n\nReport: {report}", flush=True)
