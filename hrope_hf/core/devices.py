"""Where a model runs, and in what precision."""

import os

import torch
from transformers import PreTrainedModel

from .options import check_among
from .types import Device, DType

DTYPES = {name: getattr(torch, name) for name in ("float32", "float64", "bfloat16", "float16")}


def best_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def parse_device(device: Device | None) -> torch.device | None:
    if device in (None, "auto"):
        return None
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise ValueError(f"The device {device!r} is not available. Use cpu, or leave it unset.") from error


def parse_dtype(dtype: DType | None) -> torch.dtype | None:
    if dtype in (None, "auto"):
        return None
    name = str(dtype).removeprefix("torch.")
    check_among("dtype", name, DTYPES)
    return DTYPES[name]


def cast_weights(model: PreTrainedModel, dtype: torch.dtype | None) -> PreTrainedModel:
    """Cast the weights alone, as loading does: `.to(bfloat16)` would round the rotary frequencies too."""
    for name, parameter in model.named_parameters() if dtype else ():
        if parameter.is_floating_point() and "rotary_emb" not in name:
            parameter.data = parameter.data.to(dtype)
    return model
