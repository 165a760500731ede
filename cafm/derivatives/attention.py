"""Attention that can be differentiated twice.

The tiled form never holds a tokens × tokens tensor. Its value and its pullback are torch's fused kernels;
only the pullback's own derivative is computed here. Tensors are (B, heads, tokens, size).
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

Method = Literal["auto", "plain", "tiled", "triton"]

LONGEST_PLAIN = 512  # keys; up to here, storing the weights costs less than computing them again
TILE = 128  # queries at once on a CPU, whose caches favour small tiles
GPU_TILE_WEIGHTS = 2**27  # attention weights at once on a GPU, where each tile costs some 50 kernel launches
FUSED = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]

method: ContextVar[Method] = ContextVar("method", default="auto")


@contextmanager
def using(choice: Method) -> Iterator[None]:
    """Choose how attention is differentiated twice inside the block."""
    token = method.set(choice)
    try:
        yield
    finally:
        method.reset(token)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Replace `scaled_dot_product_attention` by a form with a second derivative.

    Unusual calls go to torch, for which the caller has selected the math backend.
    """
    ordinary = query.ndim == 4 and query.shape[:2] == key.shape[:2] and query.shape[3] == value.shape[3]
    if not ordinary or dropout_p or is_causal or (attn_mask is not None and attn_mask.requires_grad):
        return scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    query, key = query.to(value.dtype), key.to(value.dtype)
    bias = None if attn_mask is None else _as_bias(attn_mask, value.dtype)
    choice = method.get()
    if choice == "plain" or query.shape[2] == 1 or (choice == "auto" and key.shape[2] <= LONGEST_PLAIN):
        return _attention_weights(query * scale, key, bias).to(value.dtype) @ value
    return _attention(query, key, value, bias, scale, choice == "triton")


def second_derivative(tensors: list[Tensor], bias: Tensor | None, scale: float) -> list[Tensor]:
    """Differentiate attention's pullback (g, q, k, v) → (dq, dk, dv), a tile of queries at a time.

    `tensors` are (g, q, k, v, a, b, c), where a, b and c are the cotangents of dq, dk and dv. The result is the
    gradient by (g, q, k, v) of ⟨dq, a⟩ + ⟨dk, b⟩ + ⟨dv, c⟩ = ⟨g, Ȯ⟩, where Ȯ is the output's tangent along (a, b, c).
    """
    g, q, k, v, a, b, c = tensors
    wide, narrow = _at_least_float32(q.dtype), q.dtype
    grad_g, grad_q = q.new_empty(q.shape), q.new_empty(q.shape)
    grad_k, grad_v = k.new_zeros(k.shape, dtype=wide), k.new_zeros(k.shape, dtype=wide)

    def add_tile(rows: Any) -> None:
        g_, q_, a_ = g[rows], q[rows] * scale, a[rows] * scale
        p = _attention_weights(q_, k, bias[rows] if bias is not None and bias.shape[2] > 1 else bias)
        score_tangent = _centered((a_ @ k.mT).to(wide).add_(q_ @ b.mT), p)  # Ṡ − rowsum(P∘Ṡ)
        weight_cotangent = _centered((g_ @ v.mT).to(wide), p)  # dP − rowsum(P∘dP)
        grad_score = (g_ @ c.mT).to(wide).addcmul_(score_tangent, weight_cotangent)
        grad_score = _centered(grad_score, p).mul_(p).to(narrow)
        p_tangent, d_score = score_tangent.mul_(p).to(narrow), weight_cotangent.mul_(p).to(narrow)
        grad_g[rows] = p_tangent @ v + p.to(narrow) @ c
        grad_q[rows] = (grad_score @ k + d_score @ b) * scale
        grad_k.add_(grad_score.mT @ q_).add_(d_score.mT @ a_)
        grad_v.add_(p_tangent.mT @ g_)

    tile = TILE if q.is_cpu else gpu_tile(q, k)
    for start in range(0, q.shape[2], tile):
        add_tile((..., slice(start, start + tile), slice(None)))
    return [grad_g, grad_q, grad_k.to(narrow), grad_v.to(narrow)]


def gpu_tile(q: Tensor, k: Tensor) -> int:
    """Choose how many queries a GPU takes at once: as few equal tiles as the memory budget allows."""
    batch, heads, queries, _ = q.shape
    most = max(TILE, GPU_TILE_WEIGHTS // (batch * heads * k.shape[2]))
    return math.ceil(queries / math.ceil(queries / most))


def _at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _as_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    bias = torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask
    return bias.to(dtype)[(None,) * (4 - mask.ndim)]


def _attention_weights(scaled_query: Tensor, key: Tensor, bias: Tensor | None) -> Tensor:
    scores = scaled_query @ key.mT
    return (scores if bias is None else scores + bias).softmax(-1, dtype=_at_least_float32(scores.dtype))


def _centered(values: Tensor, p: Tensor) -> Tensor:
    """Subtract from each row, in place, its mean under the attention weights `p`."""
    return values.sub_(torch.linalg.vecdot(p, values)[..., None])


def _fused(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    with sdpa_kernel(FUSED), torch.autocast(q.device.type, enabled=False):
        return scaled_dot_product_attention(q, k, v, bias, scale=scale)


# Operators of their own, so that tracing and compiling keep the derivatives that are registered below.
@torch.library.custom_op("cafm::attention", mutates_args=())
def _attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, triton: bool) -> Tensor:
    return _fused(q, k, v, bias, scale).contiguous()


@torch.library.custom_op("cafm::attention_pullback", mutates_args=())
def _pullback(
    g: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, triton: bool
) -> tuple[Tensor, Tensor, Tensor]:
    # Autograd knows which fused kernel ran, so it is let back in for a small graph that checkpointing never sees.
    autograd = torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False)
    with autograd, torch.enable_grad(), saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
        dq, dk, dv = torch.autograd.grad(_fused(q, k, v, bias, scale), (q, k, v), g.detach())
    return dq.contiguous(), dk.contiguous(), dv.contiguous()


@torch.library.custom_op("cafm::attention_second", mutates_args=())
def _second(tensors: list[Tensor], bias: Tensor | None, scale: float, triton: bool) -> list[Tensor]:
    compute: Any = second_derivative
    if triton and (bias is None or bias.shape[1:3] == (1, 1)):
        from cafm.derivatives.attention_kernel import second_derivative as compute
    with torch.autocast(tensors[0].device.type, enabled=False):
        return compute(tensors, bias, scale)


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:-2])
    ctx.options = inputs[-2:]


def _attention_backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
    return *_pullback(g, *ctx.saved_tensors, *ctx.options), None, None, None


def _pullback_backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
    *tensors, bias = ctx.saved_tensors
    return *_second([*tensors, *cotangents], bias, *ctx.options), None, None, None


_attention.register_autograd(_attention_backward, setup_context=_save_inputs)
_pullback.register_autograd(_pullback_backward, setup_context=_save_inputs)
_attention.register_fake(lambda q, *_: q.new_empty(q.shape))
_pullback.register_fake(lambda g, q, k, v, *_: tuple(x.new_empty(x.shape) for x in (q, k, v)))
_second.register_fake(lambda tensors, *_: [x.new_empty(x.shape) for x in tensors[:4]])
