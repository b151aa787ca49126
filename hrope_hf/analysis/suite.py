"""Several named analyses of one checkpoint on one corpus, loaded once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

from hrope_hf.results.base import Result
from hrope_hf.results.effects import Skipped
from hrope_hf.results.results_file import CorpusRecord

from .registry import ANALYSES
from .subject.settings import Options
from .subject.subject import NotApplicable, open_subject


@dataclass(frozen=True, kw_only=True)
class SuiteOutput:
    """The results by name, and what a `Results` file records about their making."""

    results: dict[str, Result]
    corpus: CorpusRecord
    variant: str | None  # None for a stock model
    context: int


def run_analyses(
    checkpoint: Any,
    corpus: Any,
    analyses: Sequence[str] = ("depth", "merge", "split"),
    *,
    options: Mapping[str, Mapping[str, Any]] | None = None,
    **common: Unpack[Options],
) -> SuiteOutput:
    """Run the analyses named in `ANALYSES`. One that doesn't apply to the model gives a `Skipped` result.

    Args:
        options: Keywords for single analyses, such as `{"merge": {"level": "sentence"}}`.
        **common: The keywords common to all analyses. With `resume_dir`, partial work is kept in that
            folder, and the same call picks it up after an interruption.
    """
    names = [analyses] if isinstance(analyses, str) else list(dict.fromkeys(analyses))
    options = options or {}
    if unknown := [name for name in (*names, *options) if name not in ANALYSES]:
        raise ValueError(f"Unknown analysis {unknown[0]!r}. Choose from {', '.join(ANALYSES)}.")
    if not names:
        raise ValueError(f"No analysis was named. Choose from {', '.join(ANALYSES)}.")

    # A model that is not causal is an error, and not a page of skips, unless something can measure it.
    needs = "encoder" if any(ANALYSES[name].needs == "encoder" for name in names) else "backbone"
    results: dict[str, Result] = {}
    with open_subject(checkpoint, corpus, needs=needs, **common) as subject:
        subject.requested = {name: options.get(name, {}) for name in names}
        for name in names:
            try:
                subject.require(ANALYSES[name].needs)
                results |= ANALYSES[name].load()(subject, **subject.requested[name])
            except NotApplicable as error:
                results[name] = Skipped(reason=str(error))
        variant = subject.model.config.variant_name if subject.is_hrope else None
        return SuiteOutput(
            results=results, corpus=subject.corpus_record(), variant=variant, context=subject.context
        )
