"""Presents the call of any block as a function from tensors to tensors."""

from collections.abc import Callable, Sequence
from enum import Enum
from numbers import Number
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from cafm.core.network import Carry, as_carry
from cafm.utils.errors import UsageError

_CONSTANTS = (Number, str, bytes, slice, range, type(None), Enum, torch.dtype, torch.device, torch.Size)


class Skeleton:
    """Nested tuples, lists and dicts with their tensors taken out."""

    def __init__(self, leaves: list[Any], spec: Any) -> None:
        self.leaves, self.spec = leaves, spec

    @classmethod
    def split(cls, value: Any) -> tuple["Skeleton", Carry]:
        """Separate `value` into its skeleton and its tensors."""
        leaves, spec = tree_flatten(value)
        for leaf in leaves:
            if not isinstance(leaf, (Tensor, *_CONSTANTS)):  # tensors inside it would lose their gradients
                raise UsageError(
                    f"A block takes or returns a {type(leaf).__name__}. Blocks may exchange tensors, numbers and "
                    "strings, also in tuples, lists and dicts. List other modules in the network's `repeated()`."
                )
        tensors = tuple(leaf for leaf in leaves if isinstance(leaf, Tensor))
        return cls([Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves], spec), tensors

    def fill(self, tensors: Sequence[Tensor]) -> Any:
        """Return the value with `tensors` in the places of its own."""
        given = iter(tensors)
        return tree_unflatten([next(given) if leaf is Tensor else leaf for leaf in self.leaves], self.spec)


class Signature:
    """How a block is called. Without `arguments` it is a stage, which takes and returns nothing but tensors."""

    def __init__(self, arguments: Skeleton | None = None) -> None:
        self.arguments = arguments  # of (args, kwargs)
        self.result: Any = None  # the skeleton of what the block has returned

    @property
    def key(self) -> str:
        """A text that is equal for calls that differ in nothing but their tensors."""
        return f"{self.arguments.spec} {self.arguments.leaves}" if self.arguments else ""

    def call(self, block: Callable[..., Any], *tensors: Tensor) -> Carry:
        """Call `block` with these tensors in their places, and return the tensors of its result."""
        if self.arguments is None:
            return as_carry(block(*tensors))
        args, kwargs = self.arguments.fill(tensors)
        self.result, outputs = Skeleton.split(block(*args, **kwargs))
        return outputs
