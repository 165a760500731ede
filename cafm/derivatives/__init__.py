"""Computes the logit ℓ(w) = ⟨∇ₓD, w⟩ + ∂D/∂t of several velocities w (Eq. 17), in reverse or forward mode."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from cafm.core.contracts.training import Verdict
from cafm.derivatives import staged, wrapped
from cafm.derivatives.operators import forward_differentiable, pushforward, twice_differentiable
from cafm.utils.errors import require

INTERACTING = (
    "Reverse mode needs a discriminator that treats samples independently. "
    "Use forward mode: JVP.mode = 'forward' in gin, or mode='forward' in a loop of your own."
)


def dot(field: Tensor, velocities: Tensor) -> Tensor:
    """Return the inner products (K, B) of a field (B, ...) with velocities (K, B, ...). Autocast would round `@`."""
    return (field * velocities).flatten(2).sum(2)


def reverse_mode(
    network: nn.Module, x: Tensor, t: Tensor, condition: TensorDict, velocities: Tensor, check: bool = False
) -> Verdict:
    """Compute the logits of velocities (K, B, ...) as dot products with D's gradient, from one backward pass.

    When D is frozen that gradient is a constant, so no second derivative is prepared.
    `check` spends another pass on refusing a D whose samples interact, and waits for the GPU.
    """
    second_order = torch.is_grad_enabled() and any(p.requires_grad for p in network.parameters())
    x, t = x.detach().requires_grad_(), t.detach().requires_grad_()
    if staged.is_prepared(network):
        potential, (grad_x, grad_t) = staged.gradient(network, x, t, condition, second_order)
    elif wrapped.is_wrapped(network):
        if check and type(x) is Tensor and len(x) > 1:
            _require_only_first(wrapped.gradient(network, x, t, condition, False, first_only=True)[1][0])
        potential, (grad_x, grad_t) = wrapped.gradient(network, x, t, condition, second_order)
    else:
        potential, (grad_x, grad_t) = gradient(
            lambda x, t: network(x, t, condition), x, t, second_order, check
        )
    return Verdict(dot(grad_x, velocities) + grad_t, potential if second_order else potential.detach())


def gradient(
    function: Callable[[Tensor, Tensor], Tensor], x: Tensor, t: Tensor, second_order: bool, check: bool
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Return a function's value (B,), and its gradient by x and t, which must require one."""
    with torch.enable_grad(), twice_differentiable() if second_order else nullcontext():
        potential = function(x, t)
    if check:
        _require_independent(potential, x)
    ones = torch.ones_like(potential)  # samples are independent, so the sum's gradient is each one's
    return potential, torch.autograd.grad(
        potential, (x, t), ones, create_graph=second_order, materialize_grads=True
    )


def has_batch_statistics(module: nn.Module) -> bool:
    """Whether it is a BatchNorm that mixes samples. One that applies stored statistics does not."""
    return isinstance(module, _BatchNorm) and (module.training or module.running_mean is None)


def _require_independent(potential: Tensor, x: Tensor) -> None:
    if type(x) is not Tensor or not potential.ndim:  # a fake tensor has no values; a scalar is refused later
        return
    first = torch.zeros_like(potential)
    first[0] = 1
    (grad_first,) = torch.autograd.grad(potential, x, first, retain_graph=True, materialize_grads=True)
    _require_only_first(grad_first)


def _require_only_first(grad_first: Tensor) -> None:
    require(not grad_first[1:].nan_to_num().any(), f"{INTERACTING} One sample's value depends on the others.")


def forward_mode(
    network: nn.Module, x: Tensor, t: Tensor, condition: TensorDict, velocities: Tensor
) -> Verdict:
    """Compute the logits of velocities (K, B, ...) as JVPs along (w, 1), as the paper's Algorithm 1 does."""
    tangents = velocities, t.new_ones(velocities.shape[:2])
    if staged.is_prepared(network):
        potential, logits = staged.directional(network, x, t, condition, tangents)
    else:
        with forward_differentiable(), wrapped.unwrapped():
            (potential,), (logits,) = pushforward(lambda x, t: (network(x, t, condition),), (x, t), tangents)
    return Verdict(logits, potential)
