"""Checks the values that a gin file passes against the annotations of the parameters they go to."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from cafm.core.contracts import KINDS

_KIND_OF_CONTRACT = {contract: kind for kind, contract in KINDS.items()}
_WORDS = {
    int: "a whole number",
    float: "a number",
    bool: "True or False",
    str: "text in quotes",
    NoneType: "None",
}


def conform(value: Any, annotation: Any) -> Any:
    """Return `value` as the annotated type (1e5 becomes an int), or raise TypeError. Unknown annotations pass."""
    origin, options = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        for option in options:
            with suppress(TypeError):
                return conform(value, option)
        raise TypeError
    if origin in (Sequence, list, tuple) and isinstance(value, list | tuple):
        if origin is not tuple or Ellipsis in options:
            options = options[:1] * len(value)
        elif len(value) != len(options):
            raise TypeError
        items = map(conform, value, options)
        return tuple(items) if origin is tuple else list(items)
    if annotation is int and isinstance(value, float) and value.is_integer():
        return int(value)
    if not _fits(value, annotation):
        raise TypeError
    return value


def _fits(value: Any, annotation: Any) -> bool:
    origin = get_origin(annotation)
    if origin in (Sequence, list, tuple):
        return False
    if origin is Literal:
        return value in get_args(annotation)
    if origin is Callable:
        return callable(value) and not hasattr(value, "_spec")
    if annotation in (int, float):
        return isinstance(value, int | annotation) and not isinstance(value, bool)
    if annotation in _KIND_OF_CONTRACT:
        if hasattr(value, "_spec"):
            return bool(value._spec.kind == _KIND_OF_CONTRACT[annotation])
        return isinstance(value, annotation) and not hasattr(value, "component")
    return annotation not in _WORDS or isinstance(value, annotation)


def describe(annotation: Any) -> str:
    """Say in words which values `conform` accepts."""
    origin, options = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        return " or ".join(map(describe, options))
    if origin is Literal:
        return "one of " + ", ".join(map(repr, options))
    if origin in (Sequence, list, tuple):
        length = f"{len(options)} items" if origin is tuple and Ellipsis not in options else "items"
        return f"a list of {length}, each {describe(options[0])}"
    if origin is Callable:
        return "a reference without parentheses, like @Name"
    if annotation in _KIND_OF_CONTRACT:
        return f"a component of the kind {_KIND_OF_CONTRACT[annotation]}, written like @Name()"
    return _WORDS.get(annotation) or getattr(annotation, "__name__", str(annotation))
