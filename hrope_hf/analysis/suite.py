"""Several named analyses of one checkpoint on one corpus, loaded once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Unpack

from hrope_hf.core.options import checks_keywords
from hrope_hf.core.types import Checkpoint, Fields
from hrope_hf.data.sources import Source
from hrope_hf.results.base import Result, Skipped
from hrope_hf.results.results_file import CorpusRecord

from .errors import NotApplicable
from .registry import ANALYSES, check_analyses, least_need
from .subject.settings import Options
from .subject.subject import open_subject


@dataclass(frozen=True, kw_only=True)
class SuiteOutput:
    """The results by name, and what a `Results` file records about their making."""

    results: dict[str, Result]
    corpus: CorpusRecord
    variant: str | None  # None for a stock model
    context: int


@checks_keywords
def run_analyses(
    checkpoint: Checkpoint,
    corpus: Source,
    analyses: Sequence[str] = ("depth", "merge", "split"),
    *,
    options: Mapping[str, Fields] | None = None,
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
    check_analyses(names, options)
    if not names:
        raise ValueError(f"No analysis was named. Choose from {', '.join(ANALYSES)}.")

    results: dict[str, Result] = {}
    with open_subject(checkpoint, corpus, needs=least_need(names), **common) as subject:
        while names:
            analysis, own = ANALYSES[names[0]], options.get(names[0], {})
            together = [name for name in names if name in analysis.names and options.get(name, {}) == own]
            names = [name for name in names if name not in together]
            try:
                results |= analysis.run(subject, together, own)
            except NotApplicable as error:
                results |= dict.fromkeys(together, Skipped(reason=str(error)))
        variant = subject.model.config.variant_name if subject.is_hrope else None
        return SuiteOutput(
            results=results, corpus=subject.corpus_record(), variant=variant, context=subject.context
        )
