"""The base class of networks that are made of stages, and its helpers. A plain `nn.Module` needs none of it."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

from tensordict import TensorDict
from torch import Tensor, nn

Stage = Callable[..., Any]
Carry = tuple[Tensor, ...]  # the tensors that pass from one stage to the next


def as_carry(output: Tensor | Carry) -> Carry:
    """Return a stage's output as a tuple."""
    return (output,) if isinstance(output, Tensor) else tuple(output)


def restrict(stage: Stage, carry: Carry, active: Sequence[bool]) -> tuple[Callable[..., Carry], Carry]:
    """Return `stage` as a function of the carry's active entries alone, and those entries."""

    def function(*varying: Tensor) -> Carry:
        given = iter(varying)
        return as_carry(stage(*(next(given) if on else x for x, on in zip(carry, active, strict=True))))

    return function, tuple(compress(carry, active))


class StagedNetwork(nn.Module):
    """A network given as a list of stages, which can be compiled, checkpointed and sharded one by one."""

    def stages(self) -> Sequence[Stage]:
        """Return the stages, in order.

        The first maps (x, t, condition[, target]) to the carry, a tuple of tensors. Each middle stage takes the
        carry, and its outputs replace the carry's first entries. The last maps the carry to the network's output.

        Everything that depends on x or t must travel in the carry. Stages that are modules are the repeated,
        costly ones, and must not share parameters. They may be traced, so they must not branch on values,
        detach, or drop out at random.
        """
        raise NotImplementedError

    def refine(self, condition: TensorDict) -> TensorDict:
        """Process the condition alone. This comes before the stages, and stays outside every derivative."""
        return condition

    def repeated(self) -> list[nn.Module]:
        """Return the modules to compile, checkpoint and shard. Add any that `refine` calls."""
        return [stage for stage in self.stages()[1:-1] if isinstance(stage, nn.Module)]

    def forward(self, x: Tensor, t: Tensor, condition: TensorDict, *target: Tensor) -> Tensor:
        """Run the stages on x (B, ...) and t (B,)."""
        first, *middle, last = self.stages()
        carry = first(x, t, self.refine(condition), *target)
        for stage in middle:
            outputs = as_carry(stage(*carry))
            carry = (*outputs, *carry[len(outputs) :])
        return last(*carry)


def initialize_all(network: nn.Module) -> None:
    """Apply a network's `initialize(name, tensor)`, which fills one entry of its state dict.

    A network with that method is built on the meta device for training, and filled tensor by tensor.
    """
    initialize: Any = network.initialize
    for name, tensor in network.state_dict().items():
        if not tensor.is_meta:
            initialize(name, tensor)
