"""Conditions as users give them, and how they become the raw fields that a conditioner takes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from tensordict import TensorDict
from torch import Tensor

from cafm.core.contracts.data import AnyCondition, Condition, Conditioner, Field
from cafm.core.contracts.options import ConditionerOptions
from cafm.data.fields import Value, conform
from cafm.utils.errors import Unreadable, UsageError, require

USUAL = ("label", "text")  # the keys of a class and of a prompt, beside a condition's fields


def listed(conditions: Any) -> list[AnyCondition]:
    """Return one condition or several as a list of Python values."""
    given = _as_python(conditions)
    several = isinstance(given, Iterable) and not isinstance(given, str | Mapping)
    values = list(map(_as_python, given)) if several else [given]
    for value in values:
        if not isinstance(value, Condition | Mapping):
            raise UsageError(
                f"A condition is a class as an int, a name, a prompt or None, not {value!r:.40}."
            )
    return values


def without_fields(condition: AnyCondition) -> Condition:
    """Return a condition's class or prompt."""
    if not isinstance(condition, Mapping):
        return condition
    return _as_python(next((condition[key] for key in USUAL if key in condition), None))


def with_fields(conditioner: Conditioner, conditions: Any, batch: Mapping[str, Any]) -> list[AnyCondition]:
    """Join a `batch` of fields, each (N, ...), to one or N classes or prompts; by default to the batch's own."""
    names = ConditionerOptions(conditioner).fields
    require(names, "This model takes no fields.")
    _require_all(names, batch)
    try:
        counts = {len(batch[name]) for name in names}
    except TypeError:
        counts = {0}
    require(len(counts) == 1 and 0 not in counts, "Each field needs one entry for each sample, as (N, ...).")
    count, key = counts.pop(), "label" if conditioner.classes else "text"
    takes_one = conditioner.classes or ConditionerOptions(conditioner).takes_prompts is not False
    if conditions is None and takes_one and key in batch.keys():  # noqa: SIM118 (a TensorDict needs it)
        conditions = batch[key]
    usual = listed(conditions)
    require(len(usual) in (1, count), f"There are {len(usual)} conditions, but fields for {count} samples.")
    return [{key: usual[i % len(usual)], **{name: batch[name][i] for name in names}} for i in range(count)]


def raw_fields(
    conditioner: Conditioner, conditions: Sequence[AnyCondition], any_size: bool = False
) -> TensorDict:
    """Turn conditions into what a source's batch would hold. The empty condition, None, gets fields of zeros."""
    batch = conditioner.parse([without_fields(condition) for condition in conditions])
    fields = ConditionerOptions(conditioner).fields
    for condition in conditions:
        given = condition if isinstance(condition, Mapping) else {}
        if unknown := [key for key in given if key not in (*USUAL, *fields)]:
            raise UsageError(
                f"This model has no field {unknown[0]}. It takes: {', '.join(fields) or 'none'}."
            )
        if fields and condition is not None:
            _require_all(fields, given)
            require(
                not conditioner.classes or without_fields(condition) is not None,
                "This model needs a class beside each sample's fields.",
            )
    for name, field in fields.items():
        values = [
            accept(name, c[name], field, any_size) if isinstance(c, Mapping) else None for c in conditions
        ]
        shapes = {value.shape for value in values if value is not None} or {tuple(field["shape"])}
        require(len(shapes) == 1, f"The field {name} must have one size for all samples.")
        zeros = np.zeros(shapes.pop(), field["dtype"])
        batch[name] = torch.from_numpy(np.array([zeros if value is None else value for value in values]))
    if fields:
        batch["mirrored"] = torch.zeros(len(conditions), dtype=torch.bool)
    return batch


def blank_examples(conditioner: Conditioner, count: int) -> list[AnyCondition]:
    """Return a conditioner's examples, with zeros for any fields. They serve where only shapes matter."""
    fields = ConditionerOptions(conditioner).fields
    zeros = {name: np.zeros((count, *field["shape"]), field["dtype"]) for name, field in fields.items()}
    examples: list[Any] = conditioner.examples(count)
    return with_fields(conditioner, examples, zeros) if fields else examples


def accept(name: str, given: Any, field: Field, any_size: bool = False) -> np.ndarray:
    """Bring one sample's value to its field's shape and type. With `any_size`, a map may have other sides."""
    if isinstance(given, Image.Image):
        given = Value(np.atleast_3d(np.asarray(given)).transpose(2, 0, 1), "image")
    elif not isinstance(given, Value):
        given = Value(np.asarray(given.detach().cpu() if isinstance(given, Tensor) else given))
    if any_size and field["kind"] != "array" and given.array.ndim > 1:
        field = {**field, "shape": [field["shape"][0], *given.array.shape[-2:]]}
    try:
        if given.array.dtype.kind not in "biuf":
            raise Unreadable("it is no array of numbers")
        return conform(given, field)
    except Unreadable as error:
        raise UsageError(f"The field {name} cannot be used: {error}.") from None


def _require_all(names: Iterable[str], given: Mapping[str, Any]) -> None:
    if missing := [name for name in names if name not in given.keys()]:  # noqa: SIM118
        raise UsageError(
            f"This model needs the field {missing[0]} of each sample. Give it as --field {missing[0]}=FILE, "
            f"or in Python as fields={{{missing[0]!r}: ...}}."
        )


def _as_python(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") and not isinstance(value, TensorDict) else value
