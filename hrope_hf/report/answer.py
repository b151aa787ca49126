"""Does structure help on this text? The answer in plain words, each of which follows from an interval."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import get_args

from hrope_hf.analysis import GapResult, SubstitutionResult, average
from hrope_hf.analysis.benefit.loss import Positions
from hrope_hf.data.cross_references import CROSS_REFERENCES
from hrope_hf.results.estimates import decimals, describe_estimate

from .evidence import Evidence, Missing
from .findings import Findings

# In nats a token, about 1% of perplexity: the least gap, or rise in loss, that the advice bothers with.
SMALL = 0.01
ENOUGH_SEEDS = 3
OPEN, UNKNOWN = "Not shown", "Can't tell"
_NATS = "nats a token"


@dataclass(frozen=True)
class Finding:
    question: str
    verdict: str
    detail: str


@dataclass(frozen=True)
class Answer:
    corpus: str
    model: str
    conclusion: str
    findings: list[Finding]
    next_steps: list[str]


def answers(findings: Findings) -> list[Answer]:
    """One for each corpus, and each model that is given the text's paragraphs."""
    arms = dict.fromkeys(
        (run.corpus, run.model) for run in findings.runs if (run.variant or "").startswith("hrope_")
    )
    return [_answer(Evidence(findings, corpus, model)) for corpus, model in arms]


def _answer(evidence: Evidence) -> Answer:
    gaps: dict[str, GapResult] = {}

    def loss_against(variant: str) -> tuple[str, str]:
        gaps[variant] = evidence.gap(variant, evidence.losses)
        return _lower(gaps[variant], evidence.other(variant))

    questions: dict[str, Callable[[], tuple[str, str]]] = {
        "Is the loss lower than with ordinary RoPE?": partial(loss_against, "flat"),
        "Is it lower than with random paragraphs?": partial(loss_against, evidence.control_variant),
        "Does it do better than ordinary RoPE past the trained length?": partial(_past_the_window, evidence),
        "Does the model use its paragraph channel?": partial(_use_of_channel, evidence),
        "Does the drop in attention across paragraphs need the channel?": partial(_need_of_channel, evidence),
    }
    found = []
    for question, ask in questions.items():
        try:
            found.append(Finding(question, *ask()))
        except ValueError as error:  # what is missing, or can't be paired
            found.append(Finding(question, UNKNOWN, str(error)))
    overfitting = _overfitting(evidence)
    found += [Finding("Did training overfit?", "Yes", " ".join(overfitting))] if overfitting else []
    steps = _next_steps(evidence, gaps) + ["Train for fewer steps, or on more text."] * bool(overfitting)
    conclusion = _conclusion(gaps.get("flat"), gaps.get(evidence.control_variant))
    if evidence.findings.results.corpora[evidence.corpus].source == CROSS_REFERENCES:
        conclusion += " This text is made to need paragraphs, so that says nothing of real text."
    return Answer(evidence.corpus, evidence.model, conclusion, found, steps)


def _sign(gap: GapResult | None) -> int:
    """-1 or 1 where the interval lies wholly below or above zero, and else 0."""
    return int(math.copysign(1, gap.gap or 0)) if gap and gap.excludes_zero else 0


def _verdict(gap: GapResult) -> str:
    word = {-1: "Yes", 0: OPEN, 1: "No"}[_sign(gap)]
    return f"{word}, on one seed" if _sign(gap) and gap.seeds == 1 else word


def _conclusion(baseline: GapResult | None, control: GapResult | None) -> str:
    if baseline is None or baseline.interval is None:
        return "Can't tell: that takes the held-out loss of this model and of flat, trained alike."
    size = f"{_size(baseline.gap)} {_NATS}"
    if baseline.seeds == 1:
        seen = {
            -1: f"lower than ordinary RoPE's by {size}",
            0: "not shown to differ from ordinary RoPE's",
            1: f"higher than ordinary RoPE's by {size}",
        }[_sign(baseline)]
        return f"Not settled. On one seed the loss is {seen}, and another seed may say otherwise."
    if _sign(baseline) > 0:
        return f"No. Ordinary RoPE's loss is lower, by {size}. At this size and budget, keep it."
    if not _sign(baseline):
        return (
            f"No benefit is shown. At this size and budget a gain would be {_size(baseline.interval[0])} "
            f"{_NATS} at most. Keep ordinary RoPE, unless so much would matter."
        )
    if control and control.seeds > 1 and _sign(control) < 0:
        word = "Yes" if baseline.interval[0] <= -SMALL else "Yes, slightly"
        return f"{word}. The loss is {size} below ordinary RoPE's, and random paragraphs don't do as well."
    return (
        f"Partly. The loss is {size} below ordinary RoPE's, but the text's paragraphs aren't shown to be why."
    )


def _lower(gap: GapResult, other: str) -> tuple[str, str]:
    detail = f"The loss is {gap.a:.3f} against {other}'s {gap.b:.3f}, a gap of {_gap(gap)} {_NATS}."
    return _verdict(gap), detail + _power(gap)


def _size(value: float | None) -> str:
    return f"{abs(value or 0):.{decimals(value or 0)}f}"


def _gap(gap: GapResult) -> str:
    return describe_estimate(gap.gap, gap.interval)


def _power(gap: GapResult) -> str:
    if gap.excludes_zero or gap.detectable is None:
        return ""
    return f" A gap of {_size(gap.detectable)} would have been shown 80% of the time."


def _past_the_window(evidence: Evidence) -> tuple[str, str]:
    inside, past = (average(evidence.losses(evidence.model, part)) for part in get_args(Positions))
    if inside.loss is None or past.loss is None:
        raise Missing(
            f"The model, or its source, was trained on {past.trained_length:,} tokens, and windows of "
            f"{past.context:,} scored none past that. Use longer texts, or --options 'loss={{reach: N}}'."
        )
    own = (
        f"Its loss is {inside.loss:.3f} up to token {past.trained_length:,}, and {past.loss:.3f} from there "
        f"to {past.context:,}."
    )
    try:
        gap = evidence.gap("flat", partial(evidence.losses, positions="past"))
    except ValueError as error:
        return UNKNOWN, f"{own} {error}"
    there = f"There {evidence.other('flat')} has {gap.b:.3f}, a gap of {_gap(gap)}."
    return _verdict(gap), f"{own} {there}{_power(gap)}"


def _use_of_channel(evidence: Evidence) -> tuple[str, str]:
    result = average(evidence.seeds(evidence.model, "substitute", SubstitutionResult, "substitute"))
    if result.uses_channel is None:
        raise Missing(f"It can't be told: {result.reason}")
    cost = f"{result.costs['constant']:+.4f} [{{:+.4f}}, {{:+.4f}}]".format(*result.intervals["constant"])
    detail = f"Giving every token one paragraph index changes the loss by {cost} {_NATS}."
    if result.uses_channel and result.indexing == "nested":
        return UNKNOWN, f"{detail} Under nested indexing that also gives different tokens one position."
    if result.uses_channel:
        return "Yes, slightly" if result.intervals["constant"][1] < SMALL else "Yes", detail
    return "No" if result.intervals["constant"][1] < SMALL else OPEN, detail


def _need_of_channel(evidence: Evidence) -> tuple[str, str]:
    gap = evidence.gap("flat", evidence.depths)
    assert gap.a is not None and gap.b is not None
    detail = (
        f"On the text's paragraphs its depth is {gap.a:+.3f}, and that of {evidence.other('flat')}, which "
        f"has no such channel, {gap.b:+.3f}: a gap of {_gap(gap)}."
    )
    if not average(evidence.depths(evidence.model)).has_compression:
        return "No drop is shown", detail
    if _sign(gap) < 0 and gap.a < 0:
        detail += f" About {max(gap.b / gap.a, 0):.0%} of the depth needs no channel."
    return _verdict(gap), detail + _power(gap)


def _overfitting(evidence: Evidence) -> list[str]:
    models, rises = [evidence.model], []
    for variant in ("flat", evidence.control_variant):
        with suppress(Missing):
            models.append(evidence.other(variant))
    for model in models:
        if curve := evidence.held_out_curve(model):
            best, last = min(curve, key=curve.__getitem__), max(curve)
            if curve[last] - curve[best] >= SMALL:
                rises.append(
                    f"{model}'s held-out loss rose from {curve[best]:.3f} at step {best:,} "
                    f"to {curve[last]:.3f}."
                )
    return rises


def _next_steps(evidence: Evidence, gaps: dict[str, GapResult]) -> list[str]:
    """What would settle the comparisons of loss that are open."""
    steps, seeds = [], min((gap.seeds for gap in gaps.values()), default=0)
    wanted = ENOUGH_SEEDS if seeds == 1 else seeds
    if seeds == 1:
        steps.append("With one seed, the intervals leave out how much training itself varies.")
    for variant, gap in gaps.items():
        size = max(abs(gap.gap or 0), SMALL)
        if seeds > 1 and not gap.excludes_zero and (needed := gap.needed(size)).limit:
            wanted = max(wanted, needed.seeds or 0)
            present = f"{gap.documents:,} documents and {gap.seeds} seeds"
            steps.append(f"Against {variant}, {needed!r}. This study has {present}.")
            if (needed.documents or 0) > gap.documents:
                steps.append("More documents take a new study, with a higher --max-documents.")
    used = [run.seed for run in evidence.runs(evidence.model) if run.seed is not None]
    if used and wanted > seeds and "preset" in evidence.findings.results.settings:
        more = range(max(used) + 1, max(used) + 1 + min(wanted - seeds, ENOUGH_SEEDS))
        steps.append(
            f"To add seeds: hrope study --resume --out STUDY_FOLDER --seeds {' '.join(map(str, more))}"
        )
    return list(dict.fromkeys(steps))
