"""The Triton kernel of the fused probe. Import it only to use it, since Triton may not be installed."""

import triton
import triton.language as tl


@triton.jit
def add_attention(
    query: tl.tensor,  # [batch, T, heads, dim], contiguous like the rest
    key: tl.tensor,  # [batch, T, groups, dim]
    log_sums: tl.tensor,  # [batch, heads, T]: the log-sum-exp of each query's logits
    total: tl.tensor,  # [batch, T, T]
    length: tl.tensor,
    scaling: tl.tensor,
    heads: tl.constexpr,
    groups: tl.constexpr,
    dim: tl.constexpr,
    width: tl.constexpr,  # dim, rounded up to a power of two
    tile: tl.constexpr,
) -> None:
    """Add every head's causal weights to one tile of `total`. No head's weights are ever stored."""
    if tl.program_id(1) <= tl.program_id(0):
        rows = tl.program_id(0) * tile + tl.arange(0, tile)[:, None]
        columns = tl.program_id(1) * tile + tl.arange(0, tile)[None, :]
        first = tl.program_id(2).to(tl.int64) * length
        across, down = tl.arange(0, width)[None, :], tl.arange(0, width)[:, None]
        queries = query + (first + rows) * (heads * dim) + across
        keys = key + (first + columns) * (groups * dim) + down
        weights = tl.zeros((tile, tile), tl.float32)
        for head in range(heads):
            q = tl.load(queries + head * dim, (rows < length) & (across < dim), 0)
            k = tl.load(keys + head // (heads // groups) * dim, (columns < length) & (down < dim), 0)
            log_sum = tl.load(log_sums + first * heads + head * length + rows, rows < length, 0)
            # Three TF32 products make one of nearly float32's precision. Half precision ignores this.
            weights += tl.exp(tl.dot(q, k, input_precision="tf32x3") * scaling - log_sum)
        cells, seen = total + (first + rows) * length + columns, (columns <= rows) & (rows < length)
        tl.store(cells, tl.load(cells, seen, 0) + weights, seen)
