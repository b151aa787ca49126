"""From tokens and ids to coordinates: derivation, the two controls and nested indexing.

Everything here is causal, and a row can be continued from its last token's `Trace`. So one routine serves a
full pass, a chunk of a prompt and a single decoded token. It is NumPy because the segmenter is sequential.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .configuration_hrope import HRopeConfig
from .controls import ControlInputs
from .running import carry, previous, total
from .segmenter import NONE, PARAGRAPH, Segmenter
from .variants import SOURCES

# A segmenter state that can't be known, because the tokens or the tables were missing.
UNKNOWN_STATE = -1

UNBOUND_MESSAGE = (
    "This model has no segmenter, so it can't derive paragraphs and sentences from input_ids. Pass "
    "paragraph_ids and sentence_ids for every token, or call model.bind_tokenizer(tokenizer)."
)


class Trace(NamedTuple):
    """What is known after each token, as int64 [batch, T]. Padding repeats the token before it."""

    seen: np.ndarray  # real tokens of this document so far
    paragraph: np.ndarray
    sentence: np.ndarray
    state: np.ndarray
    digest: np.ndarray  # the control's memory
    control: np.ndarray  # the control's paragraph
    paragraph_origin: np.ndarray  # `sentence` at the start of the paragraph
    sentence_origin: np.ndarray  # `seen` at the start of the sentence


@dataclass(frozen=True)
class Chunk:
    """The tokens of one forward call, as arrays [batch, T]."""

    tokens: np.ndarray | None
    real: np.ndarray
    positions: np.ndarray
    # The caller's ids. In generation they may cover only the first columns, and the rest are derived.
    paragraph_ids: np.ndarray | None = None
    sentence_ids: np.ndarray | None = None


def _text_structure(
    chunk: Chunk, starts: np.ndarray, before: Trace, segmenter: Segmenter | None, keep_state: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The true paragraph ids, sentence ids and segmenter states."""
    shape = chunk.real.shape
    given = 0 if chunk.paragraph_ids is None else chunk.paragraph_ids.shape[1]
    obstacle = None
    if segmenter is None:
        obstacle = UNBOUND_MESSAGE
    elif chunk.tokens is None or (before.state == UNKNOWN_STATE).any():
        obstacle = (
            "Paragraphs and sentences can't be derived from inputs_embeds, now or earlier in the cache. "
            "Pass input_ids, or paragraph_ids and sentence_ids for every token."
        )
    if obstacle and given < shape[1]:
        raise ValueError(obstacle)

    if obstacle or (given == shape[1] and not keep_state):
        steps, states = np.full(shape, NONE), np.full(shape, UNKNOWN_STATE)
    else:
        assert segmenter is not None and chunk.tokens is not None
        steps, states = segmenter.scan(chunk.tokens, chunk.real, starts, before.state[:, 0])

    fixed = starts.copy()
    fixed[:, :given] = chunk.real[:, :given]
    paragraph_values, sentence_values = np.zeros((2, *shape), dtype=np.int64)
    if given:
        paragraph_values[:, :given], sentence_values[:, :given] = chunk.paragraph_ids, chunk.sentence_ids
    paragraph = total(steps == PARAGRAPH, fixed, paragraph_values, before.paragraph)
    sentence = total(steps != NONE, fixed, sentence_values, before.sentence)
    if given and ((before.seen > 0) & ~starts[:, :1] & (sentence[:, :1] < before.sentence)).any():
        raise ValueError(
            "The given ids fall below those in the cache, as ids of a separately tokenized continuation do. "
            "Leave them out, so that the model carries on from the cache, or tokenize the whole text."
        )
    return paragraph, sentence, states.astype(np.int64)


def compute_coordinates(
    chunk: Chunk,
    config: HRopeConfig,
    segmenter: Segmenter | None,
    *,
    paragraph_source: str,
    before: Trace | None = None,
    salt: int | None = None,
    keep_state: bool = False,
) -> tuple[np.ndarray, Trace]:
    """The coordinates [batch, T, 3] of a chunk, and its trace.

    Args:
        before: The trace [batch, 1] of the token before the chunk, if there is one.
        salt: Draws the random control from this number, as in training, and not from the tokens.
        keep_state: Runs the segmenter even where ids are given, so that later tokens can be derived.
    """
    real = chunk.real
    zeros = np.zeros(real.shape, dtype=np.int64)
    if before is None:
        before = Trace(*[zeros[:, :1]] * len(Trace._fields))
    # A document starts at a row's first real token, and wherever packed positions return to 0.
    starts = real & ((chunk.positions == 0) | (before.seen + np.cumsum(real, axis=1) == 1))
    count = total(real, starts, 1, before.seen)
    paragraph, sentence, states = _text_structure(chunk, starts, before, segmenter, keep_state)

    columns = [paragraph, sentence, chunk.positions]
    digest = control = paragraph_origin = sentence_origin = zeros
    if make_ids := SOURCES[paragraph_source].control:
        if config.mean_paragraph_tokens is None:
            raise ValueError(
                f"The {paragraph_source} control needs config.mean_paragraph_tokens. Set it to the corpus's "
                "mean paragraph length in tokens; `hrope train` measures it."
            )
        settings = config.mean_paragraph_tokens, config.control_seed, salt
        inputs = ControlInputs(chunk.tokens, real, starts, count, before.control, before.digest, *settings)
        control, digest = make_ids(inputs)
        columns[0] = control
    if config.indexing == "nested":
        new_paragraph = starts | (paragraph != previous(paragraph, before.paragraph))
        new_sentence = new_paragraph | (sentence != previous(sentence, before.sentence))
        paragraph_origin = carry(sentence, new_paragraph, before.paragraph_origin)
        sentence_origin = carry(count, new_sentence, before.sentence_origin)
        columns[1:] = sentence - paragraph_origin, count - sentence_origin

    trace = Trace(count, paragraph, sentence, states, digest, control, paragraph_origin, sentence_origin)
    return np.stack(columns, axis=-1), trace
