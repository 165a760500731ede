"""A block's pullback that keeps only its inputs, and runs the block's own Python code instead of a trace."""

from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from cafm.core.network import Carry
from cafm.derivatives import attention
from cafm.derivatives.operators import twice_differentiable
from cafm.derivatives.tracing import Function, pull


class RecomputedPullback(torch.autograd.Function):
    """(*inputs, *cotangents of `function(*inputs)`) → a cotangent for each input that is `active`."""

    @staticmethod
    def forward(ctx: Any, function: Function, active: Sequence[bool], *tensors: Tensor) -> Carry:
        device = tensors[0].device.type
        dtype, enabled = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        ctx.autocast = partial(torch.autocast, device, dtype, enabled, cache_enabled=False)
        ctx.function, ctx.active, ctx.attention = function, active, attention.method.get()
        ctx.save_for_backward(*tensors)
        inputs = [x.detach().requires_grad_(on) for x, on in zip(tensors, active, strict=False)]
        with torch.enable_grad():
            return pull(function(*inputs), list(compress(inputs, active)), tensors[len(active) :])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        count, needed = len(ctx.active), ctx.needs_input_grad[2:]
        tensors = [x.detach().requires_grad_(on) for x, on in zip(ctx.saved_tensors, needed, strict=True)]
        varying = [x.requires_grad_() for x in compress(tensors, ctx.active)]
        with torch.enable_grad():
            with ctx.autocast(), attention.using(ctx.attention), twice_differentiable():
                outputs = ctx.function(*tensors[:count])
            pulled = pull(outputs, varying, tensors[count:], create_graph=True)
        del outputs
        found = iter(pull(pulled, list(compress(tensors, needed)), gradients))
        return None, None, *(next(found) if on else None for on in needed)
