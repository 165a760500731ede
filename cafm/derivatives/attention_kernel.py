"""`attention.second_derivative` as two Triton kernels, for an optional mask over keys.

The first owns a tile of queries. It passes over the keys once for each row's log-sum-exp and three sums,
and once more for the gradient by q. The second owns a tile of keys, and reads those row statistics.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

VERY_NEGATIVE = tl.constexpr(-1e30)  # unlike −∞, a running maximum may start here


def second_derivative(tensors: list[Tensor], bias: Tensor | None, scale: float) -> list[Tensor]:
    """Compute `attention.second_derivative` with the two kernels."""
    inputs = [x.contiguous() for x in tensors]
    q, keys = inputs[1], inputs[2].shape[2]
    batch, heads, queries, size = q.shape
    grad_g, grad_q, grad_k, grad_v = (torch.empty_like(x) for x in inputs[:4])
    key_bias = q.new_zeros(batch, keys, dtype=torch.float32)
    if bias is not None:
        key_bias.copy_(bias[:, 0, 0]).clamp_(min=VERY_NEGATIVE.value)
    rows = q.new_empty(batch * heads, 4, queries, dtype=torch.float32)
    options = launch_options(size, q.dtype)
    shared = (*inputs, key_bias, rows, scale, heads, queries, keys)
    by_queries[batch * heads, triton.cdiv(queries, options["TILE"])](grad_g, grad_q, *shared, **options)
    by_keys[batch * heads, triton.cdiv(keys, options["TILE"])](grad_k, grad_v, *shared, **options)
    return [grad_g, grad_q, grad_k, grad_v]


def launch_options(size: int, dtype: torch.dtype) -> dict[str, Any]:
    """Choose the kernels' constants. Seven tiles are in use at once, and must fit in shared memory."""
    padded = max(16, triton.next_power_of_2(size))
    exact = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    tile = 64 if dtype.itemsize == 2 else 32
    products = "ieee" if exact else "tf32"
    return {
        "SIZE": size,
        "PADDED": padded,
        "TILE": tile,
        "PRODUCTS": products,
        "num_warps": 8,
        "num_stages": 1,
    }


@triton.jit
def _places(first, length, SIZE: tl.constexpr, PADDED: tl.constexpr, TILE: tl.constexpr):
    """A tile's tokens, their offsets in this program's head, and which of those exist."""
    tokens, columns = first + tl.arange(0, TILE), tl.arange(0, PADDED)
    offsets = (tl.program_id(0).to(tl.int64) * length + tokens[:, None]) * SIZE + columns[None, :]
    return tokens, offsets, (tokens[:, None] < length) & (columns[None, :] < SIZE)


@triton.jit
def _load_three(first, second, third, offsets, inside):
    return (
        tl.load(first + offsets, inside, 0.0),
        tl.load(second + offsets, inside, 0.0),
        tl.load(third + offsets, inside, 0.0),
    )


@triton.jit
def _dot(left, right, PRODUCTS: tl.constexpr):
    return tl.dot(left.to(right.dtype), right, input_precision=PRODUCTS)


@triton.jit
def _scores(q, k, a, b, BIAS, columns, scale, heads, keys, PRODUCTS: tl.constexpr):
    """S and its tangent Ṡ."""
    bias = tl.load(BIAS + tl.program_id(0) // heads * keys + columns, columns < keys, VERY_NEGATIVE)
    tangent = _dot(a, tl.trans(k), PRODUCTS) + _dot(q, tl.trans(b), PRODUCTS)
    return _dot(q, tl.trans(k), PRODUCTS) * scale + bias[None, :], tangent * scale


@triton.jit
def _factors(
    scores, tangent, g, v, c, log_sum, mean_tangent, mean_cotangent, mean_mixed, PRODUCTS: tl.constexpr
):
    """Ṗ, dS and the gradient by S."""
    p = tl.exp(scores - log_sum[:, None])
    tangent -= mean_tangent[:, None]
    cotangent = _dot(g, tl.trans(v), PRODUCTS) - mean_cotangent[:, None]
    mixed = tangent * cotangent + _dot(g, tl.trans(c), PRODUCTS) - mean_mixed[:, None]
    return p * tangent, p * cotangent, p * mixed


@triton.jit
def by_queries(
    GRAD_G, GRAD_Q, G, Q, K, V, A, B, C, BIAS, ROWS, scale, heads, queries: tl.constexpr, keys: tl.constexpr,
    SIZE: tl.constexpr, PADDED: tl.constexpr, TILE: tl.constexpr, PRODUCTS: tl.constexpr,
):  # fmt: skip
    """Compute the gradients by g and q of one tile of queries, and store its row statistics in ROWS."""
    rows, offsets, inside = _places(tl.program_id(1) * TILE, queries, SIZE, PADDED, TILE)
    g, q, a = _load_three(G, Q, A, offsets, inside)

    largest = tl.full([TILE], VERY_NEGATIVE, tl.float32)
    total, mean_tangent = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32)
    output, grad_g = tl.zeros([TILE, PADDED], tl.float32), tl.zeros([TILE, PADDED], tl.float32)
    for first in range(0, keys, TILE):
        columns, key_offsets, key_inside = _places(first, keys, SIZE, PADDED, TILE)
        k, v, b = _load_three(K, V, B, key_offsets, key_inside)
        c = tl.load(C + key_offsets, key_inside, 0.0)
        scores, tangent = _scores(q, k, a, b, BIAS, columns, scale, heads, keys, PRODUCTS)
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        decay, weights = tl.exp(largest - new_largest), tl.exp(scores - new_largest[:, None])
        largest = new_largest
        total = total * decay + tl.sum(weights, 1)
        mean_tangent = mean_tangent * decay + tl.sum(weights * tangent, 1)
        output = output * decay[:, None] + _dot(weights, v, PRODUCTS)
        grad_g = grad_g * decay[:, None] + _dot(weights * tangent, v, PRODUCTS) + _dot(weights, c, PRODUCTS)
    log_sum, mean_tangent, output = largest + tl.log(total), mean_tangent / total, output / total[:, None]
    grad_g = grad_g / total[:, None] - mean_tangent[:, None] * output  # Ȯ
    mean_cotangent, mean_mixed = tl.sum(g * output, 1), tl.sum(g * grad_g, 1)
    tl.store(GRAD_G + offsets, grad_g, inside)
    stored = ROWS + tl.program_id(0).to(tl.int64) * 4 * queries + rows
    tl.store(stored, log_sum, rows < queries)
    tl.store(stored + queries, mean_tangent, rows < queries)
    tl.store(stored + 2 * queries, mean_cotangent, rows < queries)
    tl.store(stored + 3 * queries, mean_mixed, rows < queries)

    grad_q = tl.zeros([TILE, PADDED], tl.float32)
    for first in range(0, keys, TILE):
        columns, key_offsets, key_inside = _places(first, keys, SIZE, PADDED, TILE)
        k, v, b = _load_three(K, V, B, key_offsets, key_inside)
        c = tl.load(C + key_offsets, key_inside, 0.0)
        scores, tangent = _scores(q, k, a, b, BIAS, columns, scale, heads, keys, PRODUCTS)
        _, d_score, grad_score = _factors(
            scores, tangent, g, v, c, log_sum, mean_tangent, mean_cotangent, mean_mixed, PRODUCTS
        )
        grad_q += _dot(grad_score, k, PRODUCTS) + _dot(d_score, b, PRODUCTS)
    tl.store(GRAD_Q + offsets, grad_q * scale, inside)


@triton.jit
def by_keys(
    GRAD_K, GRAD_V, G, Q, K, V, A, B, C, BIAS, ROWS, scale, heads, queries: tl.constexpr, keys: tl.constexpr,
    SIZE: tl.constexpr, PADDED: tl.constexpr, TILE: tl.constexpr, PRODUCTS: tl.constexpr,
):  # fmt: skip
    """Compute the gradients by k and v of one tile of keys."""
    columns, key_offsets, key_inside = _places(tl.program_id(1) * TILE, keys, SIZE, PADDED, TILE)
    k, v, b = _load_three(K, V, B, key_offsets, key_inside)
    c = tl.load(C + key_offsets, key_inside, 0.0)

    grad_k, grad_v = tl.zeros([TILE, PADDED], tl.float32), tl.zeros([TILE, PADDED], tl.float32)
    for first in range(0, queries, TILE):
        rows, offsets, inside = _places(first, queries, SIZE, PADDED, TILE)
        g, q, a = _load_three(G, Q, A, offsets, inside)  # zeros past the end, which add nothing
        stored, present = ROWS + tl.program_id(0).to(tl.int64) * 4 * queries + rows, rows < queries
        log_sum = tl.load(stored, present, -VERY_NEGATIVE)
        mean_tangent, mean_cotangent, mean_mixed = _load_three(
            stored, stored + queries, stored + 2 * queries, queries, present
        )
        scores, tangent = _scores(q, k, a, b, BIAS, columns, scale, heads, keys, PRODUCTS)
        p_tangent, d_score, grad_score = _factors(
            scores, tangent, g, v, c, log_sum, mean_tangent, mean_cotangent, mean_mixed, PRODUCTS
        )
        grad_k += _dot(tl.trans(grad_score), q, PRODUCTS) + _dot(tl.trans(d_score), a, PRODUCTS)
        grad_v += _dot(tl.trans(p_tangent), g, PRODUCTS)
    tl.store(GRAD_K + key_offsets, grad_k * scale, key_inside)
    tl.store(GRAD_V + key_offsets, grad_v, key_inside)
