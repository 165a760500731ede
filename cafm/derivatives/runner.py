"""Runs one block of a network, with each derivative taken inside the module's `forward`.

That is the one arrangement which compiles, checkpoints and shards: FSDP wraps the runner, the runner wraps
checkpointing, and checkpointing wraps the derivative.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from cafm.core.network import Carry, restrict
from cafm.derivatives import attention
from cafm.derivatives.operators import forward_differentiable, pushforward, twice_differentiable
from cafm.derivatives.recomputed import RecomputedPullback
from cafm.derivatives.signature import Signature
from cafm.derivatives.structure import structure_of
from cafm.derivatives.tracing import Function, Halves, trace, trace_halves

Task = Literal["plain", "up", "down", "push"]

_PROGRAMS: dict[Hashable, Any] = {}  # shared by all blocks of one structure, so depth costs no compile time
_STAGE = Signature()


class StageRunner(nn.Module):
    """Wraps one block, and runs one of four tasks on it. The carry's `active` entries depend on x or t.

    plain  carry → outputs
    up     carry → (outputs, residuals, the block's pullback)
    down   (*residuals, *cotangents of the outputs) → cotangents of the active entries, by that `pullback`
    push   (*carry, *tangents of the active entries) → (outputs, their tangents)

    A pullback that is recomputed and not compiled needs no trace, and gets none if `traced` is off.
    """

    def __init__(
        self, wrapped_stage: nn.Module, recompute: bool, compiled: bool, sharded: bool, traced: bool = True
    ) -> None:
        super().__init__()
        self.wrapped_stage = wrapped_stage
        self.recompute = recompute
        self.compiled = compiled
        self.sharded = sharded
        self.traced = traced or compiled or not recompute
        self.names = list(_weights(wrapped_stage))
        self.structure = structure_of(wrapped_stage)
        self.parts = tuple(wrapped_stage.modules())

    def forward(
        self,
        *tensors: Tensor,
        task: Task = "plain",
        active: Sequence[bool] = (),
        second_order: bool = False,
        signature: Signature = _STAGE,
        pullback: Any = None,
    ) -> Any:
        """Run one task. `second_order` says whether the pullback will be differentiated again."""
        weights = tuple(_weights(self.wrapped_stage).values())
        recompute = self.recompute and torch.is_grad_enabled()
        if task == "push":
            results = _run(
                self._jvp_function((*weights, *tensors), tuple(active)), (*weights, *tensors), recompute
            )
            return results[: len(results) // 2], results[len(results) // 2 :]
        if task == "plain":
            return self._plain(signature, weights, tensors, recompute)
        if task == "down":
            weights = _with_early_gradients(weights) if self.sharded else weights
            return _run(pullback, (*weights, *tensors), recompute and self.traced)
        if self.traced:
            halves = self._halves(signature, weights, tensors, tuple(active), second_order)
            if not self.recompute:
                results = halves.up(*weights, *tensors)
                return results[: halves.outputs], results[halves.outputs :], halves.down
            pullback = partial(_up_and_down, halves, len(weights))
        else:
            varying = (*[False] * len(weights), *active)
            pullback = partial(RecomputedPullback.apply, partial(self._function, signature), varying)
        return self._plain(signature, weights, tensors, recompute), tensors, pullback

    def _function(self, signature: Signature, *tensors: Tensor) -> Carry:
        """The block as a pure function of (*weights, *carry)."""
        weights = dict(zip(self.names, tensors, strict=False))

        def block(*args: Any, **kwargs: Any) -> Any:
            return torch.func.functional_call(self.wrapped_stage, weights, args, kwargs)

        return signature.call(block, *tensors[len(weights) :])

    def _plain(self, signature: Signature, weights: Carry, carry: Carry, recompute: bool) -> Carry:
        if not self.compiled:
            return _run(partial(signature.call, self.wrapped_stage), carry, recompute)
        tensors = (*weights, *carry)
        graph = partial(trace, partial(self._function, signature), tensors, for_backward=True)
        program = self._program("plain", signature, tensors, lambda: self._compile(graph()))
        return _run(program, tensors, recompute)

    def _halves(
        self, signature: Signature, weights: Carry, carry: Carry, active: tuple[bool, ...], second_order: bool
    ) -> Halves:
        def function(*tensors: Tensor) -> Carry:
            with twice_differentiable() if second_order else nullcontext():
                return self._function(signature, *tensors)

        def build() -> Halves:
            up, down, outputs = trace_halves(function, weights, carry, active, second_order)
            return Halves(self._compile(up, save_memory=True), self._compile(down, save_memory=True), outputs)

        purpose = active, second_order, attention.method.get()
        return self._program(purpose, signature, (*weights, *carry), build)

    def _jvp_function(self, examples: Carry, active: tuple[bool, ...]) -> Function:
        def push(*tensors: Tensor) -> Carry:
            weights, rest = tensors[: len(self.names)], tensors[len(self.names) :]
            function, primals = restrict(
                partial(self._function, _STAGE, *weights), rest[: len(active)], active
            )
            with forward_differentiable():
                outputs, tangents = pushforward(function, primals, rest[len(active) :])
            return (*outputs, *tangents)

        if not self.compiled:
            return push
        return self._program(("push", active), _STAGE, examples, lambda: self._compile(trace(push, examples)))

    def _program(
        self, purpose: Hashable, signature: Signature, tensors: Carry, build: Callable[[], Any]
    ) -> Any:
        """Return the traced program for these inputs, and `build` it if no block of this structure has yet."""
        device = tensors[0].device
        fused_attention = torch.backends.cuda.flash_sdp_enabled()  # the CPU obeys this flag too
        autocast = torch.is_autocast_enabled(device.type)
        training = tuple(part.training for part in self.parts)
        context = device, autocast, fused_attention, training, self.compiled
        shapes = tuple((t.shape, t.stride(), t.dtype) for t in tensors)
        key = self.structure, purpose, signature.key, context, shapes
        if key not in _PROGRAMS:
            _PROGRAMS[key] = build(), signature.result
        program, signature.result = _PROGRAMS[key]
        return program

    def _compile(self, graph: Function, save_memory: bool = False) -> Function:
        """Compile a traced graph, if the run asks for that.

        With `save_memory`, the compiled code recomputes what lies between matrix products, which costs no time.
        """
        program = graph
        if self.compiled:
            from torch._dynamo import config as dynamo
            from torch._functorch import config as functorch

            program = torch.compile(graph, dynamic=False, fullgraph=True)
            program = functorch.patch(aggressive_recomputation=save_memory)(program)
            # DDP already overlaps its reductions between blocks. Dynamo would cut each block every 25 MB.
            program = dynamo.patch(optimize_ddp=False)(program)

        def without_autocast(*tensors: Tensor) -> Sequence[Tensor]:
            with torch.autocast(tensors[0].device.type, enabled=False):  # the graph holds its casts
                return program(*tensors)

        return without_autocast


def _with_early_gradients(weights: Carry) -> Carry:
    """Return aliases of the weights, whose gradients reach the weights in time for FSDP to shard them.

    Autograd would otherwise hold every block's whole gradient from the way down until that from the way up arrives.
    """

    def hand_over(weight: Any, alias: Tensor) -> None:
        for other in weights:  # all at once, or FSDP would keep a second buffer for those that come later
            if other.requires_grad and other.grad is None:
                other.grad = torch.zeros_like(other)
        weight.grad.add_(alias.grad)
        alias.grad = None

    aliases = tuple(weight.detach().requires_grad_(weight.requires_grad) for weight in weights)
    for weight, alias in zip(weights, aliases, strict=True):
        if weight.requires_grad:
            alias.register_post_accumulate_grad_hook(partial(hand_over, weight))
    return aliases


def _up_and_down(halves: Halves, weights: int, *tensors: Tensor) -> Sequence[Tensor]:
    residuals = halves.up(*tensors[: -halves.outputs])[halves.outputs :]
    return halves.down(*tensors[:weights], *residuals, *tensors[-halves.outputs :])


def _run(function: Callable[..., Any], tensors: Carry, recompute: bool) -> Any:
    if not recompute:
        return function(*tensors)
    # Stopping early raises an exception inside the function, which compiled code cannot pass on.
    return checkpoint(function, *tensors, use_reentrant=False, early_stop=False)


def _weights(module: nn.Module) -> dict[str, Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}
