"""Borrow a model that the caller holds, and leave it as it was found."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel


def unwrap(model: Any) -> Any:
    """The transformers model inside PEFT, DDP and torch.compile wrappers. An adapter's layers stay in it."""
    if not isinstance(model, torch.nn.Module):
        raise ValueError(
            f"Expected a transformers model and got {type(model).__name__}. Load the model first."
        )
    model = extract_model_from_parallel(model, keep_torch_compile=False)
    if hasattr(model, "get_base_model"):
        if model.active_peft_config.is_prompt_learning:
            raise ValueError(
                "This adapter adds virtual tokens, which belong to no paragraph. Analyse its base model, "
                "or an adapter that changes the weights, such as LoRA."
            )
        model = model.get_base_model()
    if not hasattr(model, "base_model"):
        raise ValueError(f"{type(model).__name__} is not a transformers model. Give a PreTrainedModel.")
    return model


def backbone_of(model: Any) -> Any:
    """The model without its head, which would cost time and memory for logits that nobody reads."""
    return unwrap(model).base_model


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Eval mode without gradients. Each module gets its own mode back, since they may differ."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training
