"""What a network may offer beyond `forward`. Each part is optional; a plain `nn.Module` works without."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

from tensordict import TensorDict
from torch import Tensor, nn

Stage = Callable[..., Any]
Carry = tuple[Tensor, ...]


def advance(carry: Carry, output: Tensor | Carry) -> Carry:
    """A stage's output replaces the first entries of the carry; the others pass by."""
    output = (output,) if isinstance(output, Tensor) else tuple(output)
    return (*output, *carry[len(output) :])


def partially(stage: Stage, carry: Carry, active: Sequence[bool]) -> tuple[Callable[..., Carry], Carry]:
    """`stage` as a function of the carry's active entries alone, and those entries."""

    def function(*varying: Tensor) -> Carry:
        given = iter(varying)
        return advance((), stage(*(next(given) if on else x for x, on in zip(carry, active, strict=True))))

    return function, tuple(compress(carry, active))


class StagedNetwork(nn.Module):
    """A network given as a list of stages, which can be compiled, checkpointed and sharded one by one."""

    def stages(self) -> Sequence[Stage]:
        """First (x, t, condition[, target]) → carry, then carry → new leading entries, last carry → output.

        The carry is a tuple of tensors, and everything that depends on x or t must travel in it. Stages that
        are modules are the repeated, costly ones; each must own its parameters alone. They may be traced, so
        they must not branch on values, detach, or drop out at random.
        """
        raise NotImplementedError

    def refine(self, condition: TensorDict) -> TensorDict:
        """Work on the condition alone, which comes before the stages and stays outside every derivative."""
        return condition

    def repeated(self) -> list[nn.Module]:
        """The modules to compile, checkpoint and shard. Any that `refine` calls must be added."""
        return [stage for stage in self.stages()[1:-1] if isinstance(stage, nn.Module)]

    def forward(self, x: Tensor, t: Tensor, condition: TensorDict, *target: Tensor) -> Tensor:
        first, *middle, last = self.stages()
        carry = first(x, t, self.refine(condition), *target)
        for stage in middle:
            carry = advance(carry, stage(*carry))
        return last(*carry)


def initialize_all(network: nn.Module) -> None:
    """Apply a network's `initialize(name, tensor)`, which fills one entry of its state dict.

    A network with that method is built on the meta device for training, and filled tensor by tensor.
    """
    initialize: Any = network.initialize
    for name, tensor in network.state_dict().items():
        if not tensor.is_meta:
            initialize(name, tensor)
