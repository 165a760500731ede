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
_MAX_DEPTH = 8  # levels of attributes that are compared by value
_KEPT_ALIVE: dict[
    int, object
] = {}  # objects that are compared by identity, so that no other takes their `id`
_NUMBERS: dict[object, int] = {}  # a number is far quicker to look up at every call than a structure


def structure_of(block: nn.Module) -> int:
    """Return a number that is equal for two blocks only if a trace of one computes the other too.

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
        if depth > _MAX_DEPTH or isinstance(value, Tensor | nn.Module | type):
            return _identity(value)  # a trace holds such a tensor as a constant
        if isinstance(value, Mapping):
            return type(value), describe(list(value.items()), depth)
        if isinstance(value, list | tuple | set | frozenset):
            return type(value), tuple(describe(item, depth + 1) for item in value)
        if inspect.ismethod(value):
            return value.__func__, describe(value.__self__, depth + 1)
        if isinstance(value, partial):
            return partial, describe((value.func, value.args, value.keywords), depth)
        if inspect.isroutine(value) or inspect.ismodule(value) or not _is_only_attributes(value):
            return _identity(value)
        return type(value), describe(vars(value), depth + 1)

    def attributes(module: nn.Module) -> dict[str, Any]:
        # Hooks are stored under serial numbers, which differ between equal blocks.
        hooks = {name: [*table.values()] for name, table in vars(module).items() if name in _HOOK_TABLES}
        return vars(module) | hooks | {"training": None}  # the runner compares the mode at every call

    structure = tuple((type(module), describe(attributes(module), 0)) for module in block.modules())
    return _NUMBERS.setdefault(structure, len(_NUMBERS))


def _is_only_attributes(value: Any) -> bool:
    """Whether `vars` shows all of an object, unlike one with slots or with a base that is written in C."""
    bases = type(value).__mro__[:-1]
    return hasattr(value, "__dict__") and all(
        "__new__" not in vars(base) and not vars(base).get("__slots__") for base in bases
    )


def _identity(value: object) -> object:
    """Return a key that is equal only for the very same object."""
    _KEPT_ALIVE[id(value)] = value
    return "object", id(value)
