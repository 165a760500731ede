"""Pulls cotangents back through the code that lies between a network's blocks, and never into a block."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cafm.core.network import Carry
from cafm.derivatives.tracing import pull


class Glue:
    """The autograd graph between *sources*: first (x, t), and then the outputs of each call of a block."""

    def __init__(self) -> None:
        self.sources: list[Carry] = []
        self._reached: dict[Any, frozenset[int]] = {
            None: frozenset()
        }  # by autograd node, the sources behind it
        self._pending: dict[Tensor, Tensor] = {}  # cotangents that have yet to reach all of their sources

    def add_source(self, tensors: Carry, varying: bool = True) -> Carry:
        """Return aliases of `tensors` at which the glue begins. Unless `varying`, they do not depend on x or t."""
        reached = frozenset([len(self.sources)] if varying else [])
        aliases = []
        for tensor in tensors:
            if varying and not tensor.requires_grad and (tensor.is_floating_point() or tensor.is_complex()):
                tensor = tensor.detach().requires_grad_()
            aliases.append(tensor.view_as(tensor))
            self._reached.setdefault(aliases[-1].grad_fn, reached)
        self.sources.append(tuple(aliases))
        return tuple(aliases)

    def sources_of(self, tensor: Tensor) -> frozenset[int]:
        """Return the numbers of the sources from which the glue computed `tensor`."""
        stack: list[Any] = [tensor.grad_fn]
        while stack:
            if (node := stack[-1]) in self._reached:
                stack.pop()
                continue
            parents = [parent for parent, _ in node.next_functions]
            if unknown := [parent for parent in parents if parent not in self._reached]:
                stack += unknown
            else:
                self._reached[node] = frozenset().union(*(self._reached[parent] for parent in parents))
        return self._reached[tensor.grad_fn]

    def add_cotangents(self, tensors: Sequence[Tensor], cotangents: Sequence[Tensor]) -> None:
        """Add cotangents of tensors that the glue computed."""
        for tensor, cotangent in zip(tensors, cotangents, strict=True):
            if self.sources_of(tensor):
                earlier = self._pending.get(tensor)
                self._pending[tensor] = cotangent if earlier is None else earlier + cotangent

    def pop_source(self, create_graph: bool) -> Carry:
        """Remove the last source, and return its tensors' cotangents, or nothing if no cotangent reaches it."""
        aliases, number = self.sources.pop(), len(self.sources)
        roots = [tensor for tensor in self._pending if number in self.sources_of(tensor)]
        if not roots:
            return ()
        varying, given = [x for x in aliases if x.requires_grad], [self._pending[root] for root in roots]
        found = iter(pull(roots, varying, given, create_graph=create_graph, retain_graph=True))
        for root in roots:
            if min(self.sources_of(root)) == number:
                del self._pending[root]
        return tuple(
            _laid_out_like(x, next(found)) if x.requires_grad else torch.zeros_like(x) for x in aliases
        )


def _laid_out_like(output: Tensor, cotangent: Tensor) -> Tensor:
    """Give a cotangent the strides with which the block's pullback was traced."""
    expected = torch.empty_like(output)
    return cotangent if cotangent.stride() == expected.stride() else expected.copy_(cotangent)
