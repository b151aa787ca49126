"""The segmenter's tables as buffers, so that they are saved with the weights."""

from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import initialization as init

from .segmenter import Segmenter

# Marks tables that a config announced and no checkpoint filled.
EMPTY = -1


class SegmenterTables(nn.Module):
    token_classes: torch.Tensor | None
    transitions: torch.Tensor | None
    steps: torch.Tensor | None

    def __init__(self, shape: list[int] | None) -> None:
        """`shape` is [vocabulary, states, classes], or None for an unbound model."""
        super().__init__()
        self.register_buffer("token_classes", torch.zeros(shape[0], dtype=torch.int32) if shape else None)
        self.register_buffer(
            "transitions", torch.full(shape[1:], EMPTY, dtype=torch.int32) if shape else None
        )
        self.register_buffer("steps", torch.zeros(shape[1:], dtype=torch.uint8) if shape else None)
        # A host copy, made on first use. A Segmenter builds its look-up lists once, so it is worth keeping.
        self._segmenter: Segmenter | None = None

    def initialize(self) -> None:
        self._segmenter = None
        if self.transitions is not None:
            init.zeros_(self.token_classes)
            init.constant_(self.transitions, EMPTY)
            init.zeros_(self.steps)

    @property
    def shape(self) -> list[int] | None:
        if self.token_classes is None or self.transitions is None:
            return None
        return [len(self.token_classes), *self.transitions.shape]

    def get(self) -> Segmenter | None:
        """The segmenter, or None if the model is unbound."""
        if self._segmenter is None and self.transitions is not None and self.transitions[0, 0] != EMPTY:
            self._segmenter = Segmenter(**{name: table.cpu().numpy() for name, table in self.named_buffers()})
        return self._segmenter

    def set(self, segmenter: Segmenter | None, vocab_size: int, device: torch.device) -> None:
        """Store the tables, cut or padded to `vocab_size`. Class 0 is an ordinary word piece."""
        self._segmenter = None
        if segmenter is None:
            self.token_classes = self.transitions = self.steps = None
            return
        classes = segmenter.token_classes[:vocab_size]
        classes = np.pad(classes, (0, vocab_size - len(classes)))
        self.token_classes = torch.tensor(classes, dtype=torch.int32, device=device)
        self.transitions = torch.tensor(segmenter.transitions, dtype=torch.int32, device=device)
        self.steps = torch.tensor(segmenter.steps, dtype=torch.uint8, device=device)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._segmenter = None
        super()._load_from_state_dict(*args, **kwargs)
