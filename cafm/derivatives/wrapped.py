"""D's derivative for a network whose `forward` is left alone, and whose blocks are wrapped from outside.

Autograd may not differentiate a compiled or sharded block twice. So the gradient by (x, t) alternates between each
block's own pullback, which is an ordinary forward computation, and autograd on the *glue* that lies between blocks.

For that, autograd needs a graph of the glue which leads into no block, while the loss's `backward` needs one that
does. The network is therefore called twice: the first call runs the blocks, and the second only replays their outputs.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from cafm.core.network import Carry
from cafm.derivatives.glue import Glue
from cafm.derivatives.operators import twice_differentiable
from cafm.derivatives.runner import StageRunner
from cafm.derivatives.signature import Signature, Skeleton
from cafm.utils.errors import require

Handler = Callable[[StageRunner, Signature, Carry], Carry]  # what the call of a block does

_handler: ContextVar[Handler | None] = ContextVar("handler", default=None)


class WrappedBlock(nn.Module):
    """Takes a block's place in its network, and passes for the block: it has its attributes and its class."""

    def __init__(self, runner: StageRunner) -> None:
        super().__init__()
        self.wrapped_stage = runner

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        arguments, tensors = Skeleton.split((args, kwargs))
        signature = Signature(arguments)
        if handler := _handler.get():
            outputs = handler(self.wrapped_stage, signature, tensors)
        else:
            outputs = self.wrapped_stage(*tensors, signature=signature)
        return signature.result.fill(outputs)

    def __getattr__(self, name: str) -> Any:
        runner: Any = super().__getattr__("wrapped_stage")
        return runner if name == "wrapped_stage" else getattr(runner.wrapped_stage, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "wrapped_stage" or name in vars(self):
            super().__setattr__(name, value)
        else:
            setattr(self.wrapped_stage.wrapped_stage, name, value)

    def __getitem__(self, index: Any) -> Any:
        return self.wrapped_stage.wrapped_stage[index]  # type: ignore[index]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.wrapped_stage.wrapped_stage)  # a network may choose its arguments by `isinstance`


def is_wrapped(network: nn.Module) -> bool:
    """Whether `prepare` has wrapped blocks of this network."""
    return any(type(module) is WrappedBlock for module in network.modules())


@contextmanager
def unwrapped() -> Iterator[None]:
    """Inside the block, call the blocks themselves, as forward mode must."""

    def call(runner: StageRunner, signature: Signature, inputs: Carry) -> Carry:
        require(
            not (runner.recompute or runner.sharded),
            "Forward mode can checkpoint and shard only a network's stages, and this D has none. "
            "Set JVP.mode = 'reverse', or use neither Execution.recompute nor FSDP.",
        )
        return signature.call(runner.wrapped_stage, *inputs)

    with _handling(call):
        yield


def gradient(
    network: nn.Module,
    x: Tensor,
    t: Tensor,
    condition: TensorDict,
    second_order: bool,
    first_only: bool = False,
) -> tuple[Tensor, Carry]:
    """Return D's value and its gradient by (x, t). With `first_only`, that is the first sample's value's gradient."""
    tape = _Tape(second_order)
    potential = tape.run(network, x, t, condition, tape.record)
    if second_order:
        with twice_differentiable():
            potential = tape.run(network, x, t, condition, tape.replay)
        require(len(tape.inputs) == len(tape.calls), _UNSTEADY)
    seed = torch.ones_like(potential)  # samples are independent, so the sum's gradient is each one's
    if first_only:
        seed.view(-1)[1:] = 0
    with torch.set_grad_enabled(second_order):
        return potential, tape.pull_back(potential, seed)


_UNSTEADY = "D called other blocks when it was given the same inputs again. It must be deterministic."


@dataclass
class _Call:
    """One call of a block."""

    runner: StageRunner
    result: Skeleton
    outputs: Carry
    versions: list[int]  # of the outputs, which count their changes in place
    active: list[bool]  # for each input, whether it depends on x or t
    pullback: Callable[..., Carry] | None  # None if no input does


class _Tape:
    """The blocks' calls in one pass of D, and the glue between them in the latest call of the network."""

    def __init__(self, second_order: bool) -> None:
        self.second_order = second_order
        self.calls: list[_Call] = []

    def run(
        self, network: nn.Module, x: Tensor, t: Tensor, condition: TensorDict, handler: Handler
    ) -> Tensor:
        """Call the network on an x and a t of its own, which no graph of an earlier call leads to."""
        self.glue = Glue()
        self.inputs: list[Carry] = []  # the active ones of each call
        with torch.enable_grad(), _handling(handler):
            return network(*self.glue.add_source((x.detach(), t.detach())), condition)

    def record(self, runner: StageRunner, signature: Signature, inputs: Carry) -> Carry:
        """Run a block, and keep its pullback."""
        active, before = [bool(self.glue.sources_of(x)) for x in inputs], _versions(inputs)
        with nullcontext() if self.second_order else torch.no_grad():
            if any(active):
                outputs, residuals, down = runner(
                    *inputs, task="up", active=active, second_order=self.second_order, signature=signature
                )
                pullback = partial(runner, *residuals, task="down", pullback=down)
            else:
                outputs, pullback = runner(*inputs, signature=signature), None
        _require_unchanged(runner, inputs, before)
        self.calls.append(_Call(runner, signature.result, outputs, _versions(outputs), active, pullback))
        return self.replay(runner, signature, inputs)

    def replay(self, runner: StageRunner, signature: Signature, inputs: Carry) -> Carry:
        """Return the outputs that the block gave, as a new source of the glue."""
        index = len(self.inputs)
        require(index < len(self.calls) and self.calls[index].runner is runner, _UNSTEADY)
        call = self.calls[index]
        _require_unchanged(runner, call.outputs, call.versions)
        signature.result = call.result
        self.inputs.append(tuple(compress(inputs, call.active)))
        return self.glue.add_source(call.outputs, varying=call.pullback is not None)

    def pull_back(self, potential: Tensor, seed: Tensor) -> Carry:
        """Carry a cotangent of the potential back to x and t."""
        self.glue.add_cotangents([potential], [seed])
        while self.calls:
            call, inputs = self.calls.pop(), self.inputs.pop()
            _require_unchanged(call.runner, call.outputs, call.versions)
            cotangents = self.glue.pop_source(self.second_order)
            if call.pullback and cotangents:
                self.glue.add_cotangents(inputs, call.pullback(*cotangents))
        x, t = self.glue.sources[0]
        return self.glue.pop_source(self.second_order) or (torch.zeros_like(x), torch.zeros_like(t))


def _versions(tensors: Carry) -> list[int]:
    return [tensor._version for tensor in tensors]


def _require_unchanged(runner: StageRunner, tensors: Carry, versions: list[int]) -> None:
    require(
        _versions(tensors) == versions,
        f"D changes an input or an output of its block {type(runner.wrapped_stage).__name__} in place. "
        "Write `h = h + y` for `h += y`, and leave out `inplace=True` there.",
    )


@contextmanager
def _handling(handler: Handler) -> Iterator[None]:
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)
