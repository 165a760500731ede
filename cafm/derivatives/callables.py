"""The logits of a discriminator that is any callable, for training loops that users write."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from cafm.core.contracts.training import Verdict
from cafm.derivatives import INTERACTING, dot, gradient, has_batch_statistics
from cafm.derivatives.operators import forward_differentiable, pushforward
from cafm.utils.errors import UsageError, require

Mode = Literal["reverse", "forward"]
Function = Callable[[Tensor, Tensor], Tensor]

# The discriminators that were seen to treat samples independently, by their id.
_INDEPENDENT: WeakValueDictionary[int, Any] = WeakValueDictionary()


def judge(
    discriminator: Callable[..., Tensor],
    x: Tensor,
    t: Tensor,
    velocities: Tensor,
    condition: Any,
    mode: Mode,
    trained: bool,
) -> Verdict:
    """Return the logits (K, B) of velocities (K, B, ...), and D's value (B,).

    Unless `trained`, a backward pass from them reaches only the velocities.
    """
    require(mode in ("reverse", "forward"), f"mode must be 'reverse' or 'forward', not {mode!r}.")
    require(
        not torch.is_inference_mode_enabled(),
        "The logits need autograd. Use torch.no_grad(), not inference_mode().",
    )
    if mode == "forward" and isinstance(discriminator, nn.Module):
        require(
            not any(has_batch_statistics(m) and m.track_running_stats for m in discriminator.modules()),
            "Forward mode cannot update a BatchNorm's statistics. Call "
            "torch.func.replace_all_batch_norm_modules_(D) once, or put the norms in evaluation mode.",
        )
    extra = () if condition is None else (condition,)

    def function(x: Tensor, t: Tensor) -> Tensor:
        value = discriminator(x, t, *extra)
        if not isinstance(value, Tensor) or value.numel() != len(x) or value.shape[:1] != x.shape[:1]:
            found = tuple(value.shape) if isinstance(value, Tensor) else f"a {type(value).__name__}"
            raise UsageError(
                f"D must return one number for each sample, as ({len(x)},) or ({len(x)}, 1), not {found}."
            )
        return value.reshape(len(x))

    second_order = trained and torch.is_grad_enabled()
    with fresh_casts(x.device), _eager() if second_order or mode == "forward" else nullcontext():
        if mode == "forward":
            logits, potential = _forward(function, x, t, velocities, second_order)
        else:
            logits, potential = _reverse(discriminator, function, x, t, velocities, second_order)
    potential = (potential if second_order else potential.detach()).to(x.dtype)
    # No derivative depends on D's last bias, and DDP waits for a gradient of every parameter.
    return Verdict(logits.to(x.dtype) + 0 * potential, potential)


def fresh_casts(device: torch.device) -> AbstractContextManager[Any]:
    """Keep the caller's autocast without its cache, which would hand one loss the other's casts of the weights."""
    if not torch.is_autocast_enabled(device.type):
        return nullcontext()
    return torch.autocast(device.type, torch.get_autocast_dtype(device.type), cache_enabled=False)


def _reverse(
    owner: Any, function: Function, x: Tensor, t: Tensor, velocities: Tensor, second_order: bool
) -> Verdict:
    is_module = isinstance(owner, nn.Module)
    owner = getattr(owner, "__self__", owner)  # a method is a new object at each access
    check = _INDEPENDENT.get(id(owner)) is not owner
    if is_module:
        mixing = any(map(has_batch_statistics, owner.modules()))
        require(not mixing, f"{INTERACTING} It has a BatchNorm that is not frozen.")
    # Aliases keep what x and t depend on, while the gradient counts only the paths through D.
    x, t = (v.view_as(v) if v.requires_grad and second_order else v.detach().requires_grad_() for v in (x, t))
    potential, (grad_x, grad_t) = gradient(function, x, t, second_order, check)
    if check and len(x) > 1 and grad_x.any():  # a last layer of zeros hides everything
        _INDEPENDENT[id(owner)] = owner
    return Verdict(dot(grad_x, velocities) + grad_t, potential)


def _forward(function: Function, x: Tensor, t: Tensor, velocities: Tensor, trained: bool) -> Verdict:
    tangents = velocities if trained else velocities.detach().requires_grad_(velocities.requires_grad)
    with forward_differentiable():
        (potential,), (logits,) = pushforward(
            lambda x, t: (function(x, t),), (x, t), (tangents, t.new_ones(velocities.shape[:2]))
        )
    if not trained:
        logits = (
            _ToVelocities.apply(velocities, (logits, tangents)) if tangents.requires_grad else logits.detach()
        )
    return Verdict(logits, potential)


class _ToVelocities(torch.autograd.Function):
    """Passes the logits' gradient on to the velocities, and not to D's weights."""

    @staticmethod
    def forward(ctx: Any, velocities: Tensor, graph: tuple[Tensor, Tensor]) -> Tensor:
        ctx.graph = graph
        return graph[0].detach()

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor, None]:
        logits, tangents = ctx.graph
        return torch.autograd.grad(logits, tangents, cotangents)[0], None


def _eager() -> AbstractContextManager[Any]:
    """Run compiled modules eagerly, since their code cannot be differentiated twice."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
