"""Replacements for the operators whose own higher derivatives are missing or wrong.

Fused attention has neither forward mode nor a second derivative. Backpropagating through the forward mode
of layer, instance and batch norm silently gives wrong gradients. Composed of simple operators, all are right.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from cafm.core.network import Carry
from cafm.derivatives.attention import attend
from cafm.utils.errors import UsageError

warnings.filterwarnings("ignore", r"`torch\.jit\.script` is")  # torch's forward mode calls it on first use


def pushforward(function: Callable[..., Carry], primals: Carry, tangents: Carry) -> tuple[Carry, Carry]:
    """Return the outputs, computed once, and their JVPs along each of K stacked tangents."""

    def along(*tangent: Tensor) -> Any:
        return torch.func.jvp(function, primals, tangent)

    out_dims: Any = (None, 0)
    return torch.func.vmap(along, out_dims=out_dims, randomness="same")(*tangents)


@contextmanager
def forward_differentiable() -> Iterator[None]:
    """Inside the block, replace the operators whose forward mode is missing or cannot be backpropagated."""
    with sdpa_kernel(SDPBackend.MATH), _Replacing({**_NORMS, functional.group_norm: _group_norm}):
        yield


@contextmanager
def twice_differentiable() -> Iterator[None]:
    """Inside the block, replace the operators whose second derivative is missing or wrong."""
    # Math attention stays selected for calls that no replacement sees, as inside nn.MultiheadAttention.
    with (
        sdpa_kernel(SDPBackend.MATH),
        _Replacing({**_NORMS, functional.scaled_dot_product_attention: attend}),
    ):
        yield


class _Replacing(TorchFunctionMode):
    def __init__(self, replacements: Mapping[Any, Callable[..., Tensor]]) -> None:
        super().__init__()
        self.replacements = replacements
        self.outer_hooks = _saving_hooks()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in self.replacements or function is functional.multi_head_attention_forward:
            hooks = _saving_hooks()
            if hooks and hooks != self.outer_hooks and hooks[0].__module__ == checkpoint.__name__:
                raise UsageError(  # it would recompute with torch's operators, and mix up what they saved
                    "D checkpoints attention or a norm with torch.utils.checkpoint, which gives wrong second "
                    "derivatives. Turn that off. In `cafm train`, set Execution.recompute = True instead."
                )
        return self.replacements.get(function, function)(*args, **(kwargs or {}))


def _saving_hooks() -> Any:
    """Return the functions that now pack and unpack the tensors which autograd saves, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def _standardize(x: Tensor, dims: Sequence[int], eps: float) -> Tensor:
    centered = x.to(torch.promote_types(x.dtype, torch.float32))
    centered = centered - centered.mean(tuple(dims), keepdim=True)
    return (centered * (centered.square().mean(tuple(dims), keepdim=True) + eps).rsqrt()).to(x.dtype)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int = 0) -> Tensor:
    spread = (..., *[None] * trailing)
    x = x if weight is None else x * weight[spread]
    return x if bias is None else x + bias[spread]


def _layer_norm(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    return _affine(_standardize(x, range(-len(shape), 0), eps), weight, bias)


def _rms_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """RMS norm from simple operators. Torch's own is right on a CPU, but a GPU fuses it like layer norm."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    mean_square = wide.square().mean(tuple(range(-len(shape), 0)), keepdim=True)
    scaled = wide * (mean_square + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
    return _affine(scaled, weight, None).to(x.dtype)


def _group_norm(
    x: Tensor, groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Group norm from simple operators. In torch 2.11, its forward mode needs a contiguous input."""
    standardized = _standardize(x.reshape(len(x), groups, -1), [2], eps).reshape(x.shape)
    return _affine(standardized, weight, bias, trailing=x.ndim - 2)


def _channel_norm(
    original: Callable[..., Tensor], flag: str, pooled: tuple[int, ...]
) -> Callable[..., Tensor]:
    """Build instance or batch norm from simple operators. The option `flag` turns the input's statistics on."""

    def norm(x: Tensor, *running: Tensor | None, **options: Any) -> Tensor:
        if not options[flag]:  # stored statistics make it linear
            return original(x, *running, **options)
        standardized = _standardize(x, (*pooled, *range(2, x.ndim)), options["eps"])
        return _affine(standardized, options["weight"], options["bias"], trailing=x.ndim - 2)

    return norm


_NORMS: dict[Any, Callable[..., Tensor]] = {
    functional.layer_norm: _layer_norm,
    functional.rms_norm: _rms_norm,
    functional.instance_norm: _channel_norm(functional.instance_norm, "use_input_stats", ()),
    functional.batch_norm: _channel_norm(functional.batch_norm, "training", (0,)),
}
