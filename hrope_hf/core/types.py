"""The aliases that signatures all over the package share."""

import os
from collections.abc import Mapping
from typing import Any, TypeAlias

import torch
from transformers import PreTrainedTokenizerBase

StrPath: TypeAlias = str | os.PathLike[str]
# A Hub name, a folder, a PEFT adapter, or a live model, which PEFT, DDP or torch.compile may wrap.
Checkpoint: TypeAlias = StrPath | torch.nn.Module
TokenizerSource: TypeAlias = StrPath | PreTrainedTokenizerBase
Device: TypeAlias = str | int | torch.device
DType: TypeAlias = str | torch.dtype
# A JSON object, or settings by name: the key decides its value's type.
Record: TypeAlias = dict[str, Any]
Fields: TypeAlias = Mapping[str, Any]
