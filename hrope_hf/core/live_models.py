"""Look into a model that the caller holds, and leave it as it was found."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from accelerate.utils import extract_model_from_parallel
from transformers import PreTrainedConfig, PreTrainedModel


def unwrap(model: torch.nn.Module) -> PreTrainedModel:
    """The transformers model inside PEFT, DDP and torch.compile wrappers. An adapter's layers stay in it."""
    if not isinstance(model, torch.nn.Module):
        raise ValueError(
            f"Expected a transformers model and got {type(model).__name__}. Load the model first."
        )
    inner: PreTrainedModel = extract_model_from_parallel(model, keep_torch_compile=False)
    if hasattr(inner, "get_base_model"):
        if inner.active_peft_config.is_prompt_learning:
            raise ValueError(
                "This adapter adds virtual tokens, which belong to no paragraph. Analyse its base model, "
                "or an adapter that changes the weights, such as LoRA."
            )
        inner = inner.get_base_model()
    if not hasattr(inner, "base_model"):
        raise ValueError(f"{type(inner).__name__} is not a transformers model. Give a PreTrainedModel.")
    return inner


def backbone_of(model: torch.nn.Module) -> PreTrainedModel:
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


def context_limit(config: PreTrainedConfig) -> int | None:
    """The most tokens that the model takes, or None if it has no limit."""
    config = config.get_text_config()
    return getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)


def is_causal(model: PreTrainedModel) -> bool:
    """Whether a later token leaves earlier states alone. Asking the model beats trusting its class."""
    if getattr(model.config, "is_encoder_decoder", False) or model.main_input_name != "input_ids":
        return False
    if hasattr(model, "get_coordinates"):
        return True
    tokens = torch.tensor([[3, 4, 5, 6], [3, 4, 7, 8]], device=model.device)
    with evaluating(model):
        states = model.base_model(input_ids=tokens, attention_mask=torch.ones_like(tokens))[0].float()
    change = (states[0] - states[1]).norm(dim=-1)
    # Well above rounding, and well below what even an untrained encoder shows.
    return not bool(change[:2].max() > torch.finfo(model.dtype).eps ** 0.6 * states[0, :2].norm())


def model_hash(model: PreTrainedModel) -> str:
    """Of the config and the weights."""
    config = {key: value for key, value in model.config.to_dict().items() if not key.startswith("_")}
    return weights_hash(model, repr(sorted(config.items())))


def weights_hash(model: PreTrainedModel, prefix: str = "") -> str:
    """Of a thin sample of every tensor: any training changes it, and it is quick."""
    digest = hashlib.sha256(prefix.encode())
    for tensor in model.state_dict().values():
        if not tensor.is_meta:
            digest.update(tensor.flatten()[:: tensor.numel() // 1000 + 1].cpu().double().numpy().tobytes())
    return digest.hexdigest()[:16]
