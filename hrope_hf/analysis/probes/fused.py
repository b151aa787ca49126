"""Plain causal attention on CUDA: torch's fused kernel gives the output, and a tile kernel adds the weights.

Whatever this can't do, or does unlike `attend_by_blocks`, is left to that.
"""

import warnings
from contextlib import nullcontext

import torch

from .blocks import Pass, attend_by_blocks

DEVICES = ("cuda",)
# The side of a tile. Wider numbers need smaller tiles, to fit in shared memory.
TILES = {torch.float32: 64, torch.bfloat16: 128, torch.float16: 128}
TRIAL_TOKENS = 300  # whole tiles, and a ragged one

# By device, dtype, heads, key heads and head size: whether the fused probe passed its trial.
VERDICTS: dict[tuple[torch.device, torch.dtype, int, int, int], bool] = {}


def attend_fused(
    current: Pass, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scaling: float
) -> torch.Tensor | None:
    """As `attend_by_blocks` with no mask. None, with nothing added to the pass, if it is not to be used."""
    (_, heads, queries, dim), (_, groups, keys, _) = query.shape, key.shape
    is_plain = queries == keys > 1 and key.shape == value.shape and query.dtype == key.dtype == value.dtype
    is_served = query.device.type in DEVICES and query.dtype in TILES and dim <= 128 and dim % 8 == 0
    if not is_plain or not is_served or current.observers or current.total.device != query.device:
        return None
    kind = (query.device, query.dtype, heads, groups, dim)
    try:
        if kind not in VERDICTS:
            _run_trial(*kind)
            VERDICTS[kind] = True
        return _attend(current.total, query, key, value, scaling) if VERDICTS[kind] else None
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton, its compiler and the driver each have errors of their own.
        VERDICTS[kind] = False
        warnings.warn(f"The fused probe is off, and the general one is used: {error!r:.300}", stacklevel=2)
        return None


def _run_trial(device: torch.device, dtype: torch.dtype, heads: int, groups: int, dim: int) -> None:
    """Raise unless the two probes agree. Random inputs, since a model's own may be too even to tell."""
    generator = torch.Generator().manual_seed(0)
    query, key, value = (
        torch.randn(2, TRIAL_TOKENS, count, dim, generator=generator).to(device, dtype).transpose(1, 2)
        for count in (heads, groups, groups)
    )
    general, scaling = Pass(), 1.5 * dim**-0.5
    general.open_layer(query, TRIAL_TOKENS)
    total = general.total.fill_(0.01).clone()
    expected = attend_by_blocks(general, query, key, value, scaling)
    rounding = max(4 * torch.finfo(dtype).eps, 1e-4)
    output = _attend(total, query, key, value, scaling)
    torch.testing.assert_close(output, expected, rtol=rounding, atol=rounding)
    # Both take their logits in float32, whatever the dtype.
    torch.testing.assert_close(total, general.total, rtol=1e-4, atol=0)


def _attend(
    total: torch.Tensor, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scaling: float
) -> torch.Tensor:
    from .tiles import add_attention

    (batch, heads, length, dim), tile = query.shape, TILES[query.dtype]
    output, log_sums = _output_and_log_sums(query, key, value, scaling)
    output = output.transpose(1, 2).contiguous()
    tensors = (part.contiguous() for part in (query.transpose(1, 2), key.transpose(1, 2), log_sums))
    sizes = (heads, key.shape[1], dim, max(16, 1 << (dim - 1).bit_length()), tile)
    tiles = -(-length // tile)
    with torch.cuda.device(query.device) if query.is_cuda else nullcontext():
        add_attention[tiles, tiles, batch](
            *tensors, total, length, scaling, *sizes, num_warps=8, num_stages=2
        )
    return output


def _output_and_log_sums(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scaling: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """`scaled_dot_product_attention` keeps the log-sum-exp to itself, so its kernels are called by name."""
    aten, causal = torch.ops.aten, {"is_causal": True, "scale": scaling}
    if (
        query.is_cuda
        and query.dtype != torch.float32
        and torch.cuda.get_device_capability(query.device)[0] >= 8
    ):
        return aten._scaled_dot_product_flash_attention(query, key, value, **causal)[:2]
    key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], dim=1) for part in (key, value))
    if query.is_cpu:  # for Triton's interpreter
        return aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, **causal)
    output, padded = aten._scaled_dot_product_efficient_attention(query, key, value, None, True, **causal)[:2]
    return output, padded[..., : query.shape[2]]
