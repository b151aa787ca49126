"""Checks on the structure arguments of a forward call, and their move to the host."""

import numpy as np
import torch

from .coordinates import Chunk


def check_ids(paragraph_ids: object, sentence_ids: object, shape: tuple[int, ...]) -> None:
    """Raise unless both are absent, or both are integer tensors of the tokens' shape."""
    if paragraph_ids is None and sentence_ids is None:
        return
    for name, ids in (("paragraph_ids", paragraph_ids), ("sentence_ids", sentence_ids)):
        if ids is None:
            raise ValueError(
                f"{name} is missing. Pass both paragraph_ids and sentence_ids, or neither to derive them."
            )
        if not isinstance(ids, torch.Tensor):
            raise ValueError(
                f"{name} must be a tensor, not {type(ids).__name__}. Tokenize with return_tensors='pt'."
            )
        if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
            raise ValueError(
                f"{name} must hold integers, not {ids.dtype}. For fractional positions, pass `coordinates`."
            )
        if tuple(ids.shape) != shape:
            raise ValueError(
                f"{name} has shape {tuple(ids.shape)}, but the tokens have shape {shape}. Give one id for "
                "each token of this call, padded and sliced as input_ids is."
            )


def check_coordinates(coordinates: object, shape: tuple[int, ...], has_ids: bool) -> None:
    if has_ids:
        raise ValueError("Pass either `coordinates` or paragraph_ids and sentence_ids, not both.")
    if not isinstance(coordinates, torch.Tensor) or tuple(coordinates.shape) != (*shape, 3):
        found = (
            tuple(coordinates.shape) if isinstance(coordinates, torch.Tensor) else type(coordinates).__name__
        )
        raise ValueError(
            f"coordinates must be a tensor of shape {(*shape, 3)}, with (paragraph, sentence, token) for "
            f"each token of this call, not {found}. Start from model.get_coordinates(...)."
        )
    if coordinates.dtype in (torch.bool, torch.float16, torch.bfloat16) or coordinates.is_complex():
        raise ValueError(f"coordinates can't be held exactly in {coordinates.dtype}. Use int64 or float32.")


def token_tensor(input_ids: torch.Tensor | None, inputs_embeds: torch.Tensor | None) -> torch.Tensor:
    """Whichever of the two was given. Its first two dimensions are [batch, T]."""
    tokens = input_ids if inputs_embeds is None else inputs_embeds
    if tokens is None or (input_ids is not None and inputs_embeds is not None):
        raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
    if not isinstance(tokens, torch.Tensor) or tokens.ndim != (2 if inputs_embeds is None else 3):
        raise ValueError(
            "input_ids must be a tensor of shape [batch, tokens]. Tokenize with return_tensors='pt'."
        )
    if tokens.shape[1] == 0:
        raise ValueError("The input has no tokens. Pass a text that isn't empty.")
    return tokens


def is_padding_mask(attention_mask: object) -> bool:
    return isinstance(attention_mask, torch.Tensor) and attention_mask.ndim == 2


def _host(tensor: torch.Tensor | None) -> np.ndarray | None:
    return None if tensor is None else tensor.to("cpu", torch.int64).numpy()


def make_chunk(
    shape: tuple[int, ...],
    past_length: int,
    input_ids: torch.Tensor | None,
    padding_mask: torch.Tensor | None,
    position_ids: torch.Tensor | None,
    paragraph_ids: torch.Tensor | None,
    sentence_ids: torch.Tensor | None,
) -> Chunk:
    """The arrays of one call. `padding_mask` [batch, past + T] covers the cached tokens too."""
    batch, length = shape
    real = np.ones(shape, dtype=bool)
    if padding_mask is not None:
        if padding_mask.shape[0] != batch or padding_mask.shape[1] < past_length + length:
            raise ValueError(
                f"attention_mask has shape {tuple(padding_mask.shape)}, but must cover {batch} rows of "
                f"{past_length} cached and {length} new tokens."
            )
        real = (padding_mask[:, past_length : past_length + length] != 0).cpu().numpy()
    positions = _host(position_ids)
    if positions is None:
        positions = np.arange(past_length, past_length + length)[None]
    if positions.shape not in (shape, (1, length)):
        raise ValueError(f"position_ids has shape {positions.shape}, but the tokens have shape {shape}.")
    return Chunk(
        _host(input_ids), real, np.broadcast_to(positions, shape), _host(paragraph_ids), _host(sentence_ids)
    )
