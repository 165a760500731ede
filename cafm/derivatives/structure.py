"""Decides which blocks may share one traced graph: those that differ in nothing but their weights' values."""

import inspect
from collections.abc import Mapping
from enum import Enum
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_PLAIN = (bool, int, float, complex, str, bytes, slice, range, type(None), Enum, torch.dtype, torch.device)
_HOOK_TABLES = [name for name in vars(nn.Module()) if "hooks" in name]
_DEEPEST = 8  # levels of attributes that are compared by value
_NUMBERS: dict[object, int] = {}  # a number is far quicker to look up at every call than a structure


def structure_of(block: nn.Module) -> int:
    """A number that is equal for two blocks only if a trace of one computes the other too.

    Every attribute counts, as it is now. What cannot be compared by value is compared by identity, so
    that a doubt costs a second trace and never a wrong result.
    """
    parts = {**dict(block.named_modules()), **dict(block.named_parameters()), **dict(block.named_buffers())}
    names = {id(part): name for name, part in parts.items()}

    def describe(value: Any, depth: int) -> object:
        if id(value) in names:
            return "part", names[id(value)]
        if isinstance(value, _PLAIN):
            return type(value), repr(value)
        if depth > _DEEPEST or isinstance(value, Tensor | nn.Module | type):
            return _Identity(value)  # a trace holds such a tensor as a constant
        if isinstance(value, Mapping):
            return type(value), describe(list(value.items()), depth)
        if isinstance(value, list | tuple | set | frozenset):
            return type(value), tuple(describe(item, depth + 1) for item in value)
        if inspect.ismethod(value):
            return value.__func__, describe(value.__self__, depth + 1)
        if isinstance(value, partial):
            return partial, describe((value.func, value.args, value.keywords), depth)
        if inspect.isroutine(value) or inspect.ismodule(value) or not _is_only_attributes(value):
            return _Identity(value)
        return type(value), describe(vars(value), depth + 1)

    def attributes(module: nn.Module) -> dict[str, Any]:
        # Hooks are stored under serial numbers, which differ between equal blocks.
        found = {
            name: [*value.values()] if name in _HOOK_TABLES else value for name, value in vars(module).items()
        }
        return {name: value for name, value in found.items() if name != "training"}

    structure = tuple((type(module), describe(attributes(module), 0)) for module in block.modules())
    return _NUMBERS.setdefault(structure, len(_NUMBERS))


def _is_only_attributes(value: Any) -> bool:
    """Whether `vars` shows all of an object, unlike one with slots or with a base that is written in C."""
    bases = type(value).__mro__[:-1]
    return hasattr(value, "__dict__") and all(
        "__new__" not in vars(base) and not vars(base).get("__slots__") for base in bases
    )


class _Identity:
    """Equal only for the very same object, which it keeps alive so that no other can take its `id`."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)
