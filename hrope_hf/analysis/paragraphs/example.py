"""One text's attention before and after an edit of its coordinates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Unpack

import numpy as np
import torch
from transformers import BatchEncoding

from hrope_hf.analysis.probes.attention import probing
from hrope_hf.analysis.registry import register_analysis
from hrope_hf.analysis.subject.passages import Passage, read_passages
from hrope_hf.analysis.subject.settings import Options
from hrope_hf.analysis.subject.subject import Subject, open_subject
from hrope_hf.core.types import Checkpoint, Fields
from hrope_hf.model.segmenter_offsets import token_spans
from hrope_hf.results.base import Result
from hrope_hf.results.estimates import describe_estimate

from .interventions import Intervention, Level, level_column

_SHORTEST_OPENING = 60  # characters


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ExampleResult(Result):
    """Attention, averaged over layers and heads, around one intervention. This result holds its text."""

    kind = "example"

    tokens: list[str]  # each token's characters, so that they join to the text; empty for an added BOS
    intervention: Intervention
    queries: tuple[int, int]  # the start and stop of the tokens whose attention is drawn on the text
    coordinates: np.ndarray  # int64 [T, 3]
    edited_coordinates: np.ndarray
    before: np.ndarray  # float32 [T, T]
    after: np.ndarray
    effect: float | None  # the mean change in log attention from the queries to earlier tokens, sink aside

    def describe(self) -> str:
        effect = describe_estimate(self.effect, None, "only the first token comes before them")
        return (
            f"tokens {self.queries[0]} to {self.queries[1] - 1} of {len(self.tokens)}, "
            f"change in log attention to earlier tokens {effect}"
        )


def single_example(
    checkpoint: Checkpoint,
    text: str,
    intervention: Intervention | Fields | None = None,
    *,
    select: str | None = None,
    to: int | None = None,
    level: Level = "paragraph",
    queries: Sequence[int] | None = None,
    **options: Unpack[Options],
) -> ExampleResult:
    """Relabel some tokens of `text` for an hRoPE model, and keep its attention before and after.

    Args:
        intervention: The edit, by positions in `tokenizer(text)`. Or leave it out, and use the next three.
        select: Words that occur once in the text. By default, the whole of the second paragraph or sentence.
        to: The index that they get; by default that of the paragraph or sentence before theirs.
        level: "paragraph" or "sentence".
        queries: (start, stop) of the tokens whose attention is drawn; by default those that are relabelled.
    """
    _check_text(text)
    with open_subject(checkpoint, [{"text": text}], **options) as subject:
        return measure_example(
            subject, text=text, intervention=intervention, select=select, to=to, level=level, queries=queries
        )


@register_analysis("example")
def measure_example(
    subject: Subject,
    *,
    text: str | None = None,
    intervention: Intervention | Fields | None = None,
    select: str | None = None,
    to: int | None = None,
    level: Level = "paragraph",
    queries: Sequence[int] | None = None,
) -> ExampleResult:
    """One text's attention before and after a relabelling.

    Without `text`, the example is the first two paragraphs of a window of the corpus.
    """
    subject.require_coordinates()
    level_column(level)
    if intervention is not None and (select, to, level) != (None, None, "paragraph"):
        raise ValueError("An intervention says what to edit by itself. Leave out select, to and level.")
    text, encoded = _encode(subject, text)
    spans = token_spans(text, encoded.encodings[0])
    ids = {name: torch.tensor([encoded[name]]) for name in ("input_ids", "paragraph_ids", "sentence_ids")}
    ids = {name: tensor.to(subject.model.device) for name, tensor in ids.items()}
    coordinates = subject.model.get_coordinates(**ids)[0]

    if intervention is None:
        start, stop = _second_unit(encoded, level) if select is None else _find(text, select, spans)
        index = int(coordinates[start, level_column(level)]) - 1 if to is None else to
        intervention = Intervention.relabel(start, stop, to=index, level=level)
    elif not isinstance(intervention, Intervention):
        intervention = Intervention.from_dict(intervention)
    edited = intervention.apply(coordinates)
    start, stop = _choose_queries(queries, intervention, coordinates.cpu().numpy())

    with probing(subject.model) as probe:
        before, after = (
            probe(input_ids=ids["input_ids"], coordinates=placed[None])[0].float().cpu()
            for placed in (coordinates, edited)
        )
    change = after[start:stop, 1:start].log() - before[start:stop, 1:start].log()
    change = change[change.isfinite()]
    ends = np.maximum.accumulate(spans[:, 1]).tolist()
    return ExampleResult(
        tokens=[text[first:last] for first, last in zip([0, *ends], [*ends[:-1], None], strict=False)],
        intervention=intervention,
        queries=(start, stop),
        coordinates=coordinates.cpu().numpy(),
        edited_coordinates=edited.cpu().numpy(),
        before=before.numpy(),
        after=after.numpy(),
        effect=change.double().mean().item() if len(change) else None,
    )


def _check_text(text: object) -> None:
    if not isinstance(text, str) or not text.strip():
        raise ValueError(f"The example's text is {text!r}. Give the text itself, as one string.")


def _encode(subject: Subject, text: str | None) -> tuple[str, BatchEncoding]:
    if text is None:
        passage = _choose_passage(subject)
        text = passage.text[: [*passage.paragraph_starts, None][2]].rstrip()
        paragraphs, sentences = (
            [start for start in starts if start < len(text)]
            for starts in (passage.paragraph_starts, passage.sentence_starts)
        )
        passage = replace(passage, text=text, paragraph_starts=paragraphs, sentence_starts=sentences)
        return text, passage.encode(subject.tokenizer, truncation=True, max_length=subject.context)
    _check_text(text)
    encoded = subject.tokenizer(text, verbose=False)
    if len(encoded["input_ids"]) > subject.context:
        raise ValueError(
            f"The example has {len(encoded['input_ids'])} tokens, and the context is {subject.context}. "
            "Shorten the text or raise the context."
        )
    return text, encoded


def _choose_passage(subject: Subject) -> Passage:
    """The first with two paragraphs; if possible one that opens with more than a heading to attend to."""
    fallback = None
    for index in range(len(subject.keys)):
        for passage in read_passages(subject, index):
            if len(passage.paragraph_starts) > 1:
                if passage.paragraph_starts[1] >= _SHORTEST_OPENING:
                    return passage
                fallback = fallback or passage
    if fallback is None:
        raise ValueError("No window shows two paragraphs. Give the example a text.")
    return fallback


def _second_unit(encoded: BatchEncoding, level: Level) -> tuple[int, int]:
    tokens = np.flatnonzero(np.array(encoded[f"{level}_ids"]) == 1)
    if not len(tokens):
        raise ValueError(f"The example is a single {level}. Add another, or choose words with select.")
    return int(tokens[0]), int(tokens[-1]) + 1


def _find(text: str, words: str, spans: np.ndarray) -> tuple[int, int]:
    """The tokens that overlap `words`."""
    first = text.find(words) if isinstance(words, str) and words.strip() else -1
    if first < 0:
        raise ValueError(f"The example doesn't hold the words {words!r}. Copy them from its text exactly.")
    if first != text.rfind(words):
        raise ValueError(
            f"The example holds {words!r} more than once. Select more words, to tell them apart."
        )
    tokens = np.flatnonzero((spans[:, 0] < first + len(words)) & (spans[:, 1] > first))
    return int(tokens[0]), int(tokens[-1]) + 1


def _choose_queries(
    queries: Sequence[int] | None, intervention: Intervention, coordinates: np.ndarray
) -> tuple[int, int]:
    """The caller's span, or else the first step's: to its stop, or to the end of the unit where it starts."""
    if not intervention.steps:
        raise ValueError("The intervention has no steps. Make one with Intervention.relabel, for example.")
    if queries is None:
        step = intervention.steps[0]
        ids = coordinates[step.start :, level_column(step.level)]
        return step.start, step.stop or step.start + int(np.cumprod(ids == ids[0]).sum())
    match queries:
        case [int() as start, int() as stop] if 0 <= start < stop <= len(coordinates):
            return start, stop
    raise ValueError(
        f"queries is {queries!r}. Give (start, stop) with 0 <= start < stop <= {len(coordinates)}."
    )
