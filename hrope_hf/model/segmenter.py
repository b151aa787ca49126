"""The tables that turn token ids into paragraph and sentence ids, and the scan that runs them.

The tokenizer and the model both run a `Segmenter`, which is why they can't disagree.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

# A token's step. PARAGRAPH steps the sentence too.
NONE, SENTENCE, PARAGRAPH = 0, 1, 2


@dataclass(frozen=True, eq=False)
class Segmenter:
    """A finite-state machine over token ids.

    Attributes:
        token_classes: int32 [vocabulary]. Tokens of one class act alike. Class 0 is an ordinary word piece.
        transitions: int32 [states, classes], the next state. State 0 starts a text, and never steps.
        steps: uint8 [states, classes], the step that a token of that class takes in that state.
    """

    token_classes: np.ndarray
    transitions: np.ndarray
    steps: np.ndarray

    def __eq__(self, other: object) -> bool:
        # No isinstance: the other side may come from a checkpoint's own copy of this file.
        return all(np.array_equal(table, getattr(other, name, ())) for name, table in vars(self).items())

    def scan(
        self,
        input_ids: ArrayLike,
        mask: ArrayLike | None = None,
        restarts: ArrayLike | None = None,
        state: ArrayLike | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each token's step, uint8 [batch, T], and the state after it, int32 [batch, T].

        Args:
            input_ids: [batch, T]. An id past the vocabulary counts as an ordinary word piece.
            mask: [batch, T]. A token whose mask is 0 takes no step and keeps the state.
            restarts: [batch, T]. Where true, the state is 0 before that token.
            state: [batch], the state before the first token. Left out, each row starts a text.
        """
        tokens = np.asarray(input_ids, dtype=np.int64)
        if tokens.ndim != 2:
            raise ValueError(f"input_ids must have the shape [batch, tokens], not {list(tokens.shape)}.")
        known = (tokens >= 0) & (tokens < len(self.token_classes))
        classes = np.where(known, self.token_classes.take(tokens, mode="clip"), 0)
        live = np.ones(tokens.shape, bool) if mask is None else np.asarray(mask, dtype=bool)
        fresh = np.zeros(tokens.shape, bool) if restarts is None else np.asarray(restarts, dtype=bool)
        first = np.zeros(len(tokens), np.int32) if state is None else np.asarray(state, dtype=np.int32)

        steps = np.zeros(tokens.shape, np.uint8)
        states = np.zeros(tokens.shape, np.int32)
        for row in range(len(tokens)):
            current = int(first[row])
            for position, token_class in enumerate(classes[row].tolist()):
                if fresh[row, position]:
                    current = 0
                if live[row, position]:
                    steps[row, position] = self.steps[current, token_class]
                    current = self.transitions[current, token_class]
                states[row, position] = current
        return steps, states

    def ids(self, input_ids: Sequence[int]) -> tuple[list[int], list[int]]:
        """Return the paragraph ids and sentence ids of one unpadded row, counted from 0."""
        steps = self.scan([input_ids])[0][0]
        return np.cumsum(steps == PARAGRAPH).tolist(), np.cumsum(steps != NONE).tolist()
