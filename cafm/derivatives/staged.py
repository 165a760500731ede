"""D's derivatives taken stage by stage, for networks that are compiled, checkpointed or sharded."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import compress
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from cafm.core.blocks import likely_blocks, listed_blocks, unshared
from cafm.core.network import Carry, Stage, StagedNetwork, restrict
from cafm.derivatives.operators import forward_differentiable, pushforward, twice_differentiable
from cafm.derivatives.runner import StageRunner
from cafm.derivatives.wrapped import WrappedBlock
from cafm.utils.errors import require

Pullback = Callable[[Carry], Sequence[Tensor]]  # cotangents of the active outputs → of the active inputs


def prepare(
    model: nn.Module, recompute: bool, compiled: bool, sharded: bool = False, use_stages: bool = True
) -> list[StageRunner]:
    """Put a runner around each block of the networks in `model`, whether or not they have stages.

    Where no network lists its blocks, only `recompute` uses the likely ones, since it needs no trace of them.
    Without `use_stages`, staged networks are treated like any other, for comparison.
    """
    listed = listed_blocks(model)
    blocks = listed or (likely_blocks(model) if recompute else [])
    require(
        not sharded or unshared(model, blocks) == blocks,
        "FSDP cannot shard a block that shares parameters with another module. Leave it out of repeated().",
    )
    stages = {b for m in model.modules() if use_stages and isinstance(m, StagedNetwork) for b in m.repeated()}
    runners = [StageRunner(b, recompute, compiled and bool(listed), sharded, b in stages) for b in blocks]
    places = {r.wrapped_stage: r if r.wrapped_stage in stages else WrappedBlock(r) for r in runners}
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if module in places:
            model.set_submodule(name, places[module])
    return runners


def is_prepared(network: nn.Module) -> bool:
    """Whether `prepare` has put runners into this network."""
    return isinstance(network, StagedNetwork) and any(isinstance(s, StageRunner) for s in network.stages())


def gradient(
    network: Any, x: Tensor, t: Tensor, condition: TensorDict, second_order: bool
) -> tuple[Tensor, Carry]:
    """Return D's value and its gradient by (x, t), going up through the stages and down through their pullbacks."""
    carry: Carry = (x, t)
    active: tuple[bool, ...] = (True, True)
    # Each stage's pullback, and how many active entries of the carry it gave and replaced.
    tape: list[tuple[Pullback, int, int]] = []
    with torch.set_grad_enabled(second_order):
        for stage, keeps_rest in _stages(network, condition):
            step = _up_runner if isinstance(stage, StageRunner) else _up_plain
            outputs, varies, pullback = step(stage, carry, active, second_order)
            replaced = len(outputs) if keeps_rest else len(carry)
            tape.append((pullback, sum(varies), sum(active[:replaced])))
            carry, active = (*outputs, *carry[replaced:]), (*varies, *active[replaced:])

        cotangents: Carry = (torch.ones_like(carry[0]),)
        for pullback, given, replaced in reversed(tape):
            pulled = pullback(cotangents[:given])
            passed_by = (a + b for a, b in zip(pulled[replaced:], cotangents[given:], strict=True))
            cotangents = (*pulled[:replaced], *passed_by)
    return carry[0], cotangents


def directional(
    network: Any, x: Tensor, t: Tensor, condition: TensorDict, tangents: Carry
) -> tuple[Tensor, Tensor]:
    """Return D's value (B,) and its derivatives (K, B) along K stacked tangents of (x, t)."""
    carry: Carry = (x, t)
    for stage, keeps_rest in _stages(network, condition):
        active = [tensor.is_floating_point() for tensor in carry]
        if isinstance(stage, StageRunner):
            outputs, pushed = stage(*carry, *tangents, task="push", active=active)
        else:
            function, primals = restrict(stage, carry, active)
            with forward_differentiable():
                outputs, pushed = pushforward(function, primals, tangents)
        pushed = tuple(compress(pushed, (output.is_floating_point() for output in outputs)))
        replaced = len(outputs) if keeps_rest else len(carry)
        carry, tangents = (*outputs, *carry[replaced:]), (*pushed, *tangents[sum(active[:replaced]) :])
    return carry[0], tangents[0]


def _stages(network: StagedNetwork, condition: TensorDict) -> list[tuple[Stage, bool]]:
    """List each stage as a function of the carry, and whether the entries that it does not replace are kept."""
    first, *middle, last = network.stages()
    condition = network.refine(condition)
    return [(lambda x, t: first(x, t, condition), False), *((stage, True) for stage in middle), (last, False)]


def _up_runner(
    stage: Any, carry: Carry, active: tuple[bool, ...], second_order: bool
) -> tuple[Carry, tuple[bool, ...], Pullback]:
    outputs, residuals, pullback = stage(*carry, task="up", active=active, second_order=second_order)
    down = partial(stage, *residuals, task="down", pullback=pullback)
    return outputs, (True,) * len(outputs), lambda cotangents: down(*cotangents)


def _up_plain(
    stage: Stage, carry: Carry, active: tuple[bool, ...], second_order: bool
) -> tuple[Carry, tuple[bool, ...], Pullback]:
    """Run one of the cheap stages between blocks, and leave its pullback to autograd."""
    function, inputs = restrict(stage, carry, active)
    with torch.enable_grad(), twice_differentiable() if second_order else nullcontext():
        # Aliases keep this inner backward pass away from the hooks that FSDP puts on a block's outputs.
        inputs = tuple(x.view_as(x) if second_order else x.detach().requires_grad_() for x in inputs)
        outputs = function(*inputs)
    varying = [output for output in outputs if output.requires_grad]
    pullback = partial(
        torch.autograd.grad, varying, inputs, create_graph=second_order, materialize_grads=True
    )
    return outputs, tuple(output.requires_grad for output in outputs), pullback
