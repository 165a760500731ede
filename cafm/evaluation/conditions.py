"""Conditions that are taken from real data, or from the files and numbers that a user names."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, overload

import numpy as np

from cafm.core.contracts.data import AnyCondition, Condition, Field
from cafm.core.contracts.options import ConditionerOptions
from cafm.data.fields import decode_value, numbers
from cafm.data.images import EXTENSIONS
from cafm.evaluation.cache import digest
from cafm.evaluation.items import ItemSamples, reading_options
from cafm.models.conditions import accept
from cafm.models.model import Model
from cafm.utils.errors import Unreadable, UsageError, require, suggest


class LazyConditions(Sequence[AnyCondition]):
    """`count` conditions whose fields are read only when they are needed, so that memory stays flat."""

    usual: Sequence[Condition]  # each one's class or prompt
    digest: str

    def fields(self, index: int) -> Mapping[str, Any]:
        """Read the fields of one condition."""
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self.usual)

    @overload
    def __getitem__(self, index: int) -> AnyCondition: ...
    @overload
    def __getitem__(self, index: slice) -> list[AnyCondition]: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        usual = self.usual[index]
        fields = self.fields(index)
        return {"text" if isinstance(usual, str) else "label": usual, **fields} if fields else usual


class DataConditions(LazyConditions):
    """The classes or captions, and the fields, of real samples. By default there is one for each, in order.

    Fewer are spread evenly over the data, which may be sorted by class. More take the samples again.
    """

    def __init__(self, source: str, model: Model, count: int | None) -> None:
        fields, shape = model.fields, model.sample_shape
        options = replace(
            reading_options(source, model.arrays),
            fields=[f"{name}:{field['kind']}" for name, field in fields.items()],
        )
        if model.draws_images and shape[1] == shape[2]:
            options = replace(options, size=shape[1])
        self.samples = samples = ItemSamples(source, options)
        self.specs = {request.name: field for request, field in samples.converter.fields}
        count = count or samples.count
        whole, rest = divmod(count, samples.count)
        self.rows = [*list(range(samples.count)) * whole, *(i * samples.count // rest for i in range(rest))]
        usual = self._usual(model)
        self.usual = [usual[row] for row in self.rows]
        self.digest = digest(samples.digest(), count)
        if fields:
            model.condition([self[0]])  # fields that do not fit are refused now

    def fields(self, index: int) -> Mapping[str, Any]:
        """Read the fields of one condition."""
        return self.samples.values(self.rows[index])[1] if self.specs else {}

    def _usual(self, model: Model) -> Sequence[Condition]:
        samples, conditioner = self.samples, model.conditioner
        if conditioner.classes:
            if samples.labels is None:
                raise UsageError(f"The model needs a class for each sample, but {samples.name} has none.")
            used = samples.labels.unique().tolist()
            parsed = conditioner.parse([samples.class_names[label] for label in used])["label"].tolist()
            ours = dict(zip(used, parsed, strict=True))  # classes are matched by name
            return [ours[label] for label in samples.labels.tolist()]
        takes_prompts = ConditionerOptions(conditioner).takes_prompts
        texts = [item.text for item in samples.items]
        require(
            any(texts) or not takes_prompts, f"The model needs prompts, but {samples.name} has no captions."
        )
        return [None] * len(texts) if takes_prompts is False or not any(texts) else [t or "" for t in texts]


class GivenFields:
    """The values of `--field NAME=VALUE`. Each field has one for all samples, or one for each."""

    def __init__(self, texts: Sequence[str], model: Model) -> None:
        self.specs, self.any_size = model.fields, model.any_size
        self.values: dict[str, Any] = {}
        for name, _, text in (each.partition("=") for each in texts):
            require(
                name in self.specs,
                f"This model has no field {name}.{suggest(name, self.specs)} "
                f"It takes: {', '.join(self.specs) or 'none'}.",
            )
            require(text and name not in self.values, f"Give the field {name} once, as --field {name}=FILE.")
            self.values[name] = _values(name, text, self.specs[name])
        counts = {name: len(values) for name, values in self.values.items() if len(values) > 1}
        require(
            len(set(counts.values())) < 2,
            f"The fields are for different numbers of samples: {', '.join(f'{k} {n}' for k, n in counts.items())}.",
        )
        self.count = max(counts.values(), default=1)

    def read(self, index: int) -> dict[str, np.ndarray]:
        """Return the fields of sample `index`. After the last entry, the first comes again."""
        fields = {}
        for name, values in self.values.items():
            value = values[index % len(values)]
            where = f"{name} in {value}" if isinstance(value, Path) else name
            try:
                value = (
                    decode_value(value.read_bytes(), self.specs[name]["kind"])
                    if isinstance(value, Path)
                    else value
                )
            except Unreadable as error:
                raise UsageError(f"The field {where} cannot be used: {error}.") from None
            fields[name] = accept(where, value, self.specs[name], self.any_size)
        return fields


class GivenConditions(LazyConditions):
    """Classes or prompts, each with the fields whose turn it is."""

    def __init__(self, usual: Sequence[Condition], given: GivenFields) -> None:
        self.usual, self.given, self.digest = usual, given, digest(*usual)
        for index in range(min(len(usual), given.count)):  # this also finds a bad file before any sampling
            self.digest = digest(self.digest, *(x.tobytes() for _, x in sorted(given.read(index).items())))

    def fields(self, index: int) -> Mapping[str, Any]:
        """Read the fields of one condition."""
        return self.given.read(index)


def _values(name: str, text: str, field: Field) -> Any:
    """Open a folder of files, an array with a row for each sample, one file, or numbers."""
    path = Path(os.path.expanduser(text))  # noqa: PTH111
    if os.path.isdir(path):  # noqa: PTH112 (a long list of numbers makes Path raise)
        files = [
            f for f in sorted(path.glob("[!.]*")) if f.suffix[1:].lower() in (*EXTENSIONS, "npy", "json")
        ]
        own = [f for f in files if re.search(rf"\.{name}\.\w+$", f.name, re.IGNORECASE)]  # as in a.mask.png
        require(files, f"{path} holds no images, .npy or .json files for the field {name}.")
        return own or files
    try:
        if not os.path.isfile(path):  # noqa: PTH113
            array = numbers(json.loads(text))
        elif path.suffix.lower() == ".npy":
            array = np.lib.format.open_memmap(path, "r")
        elif path.suffix.lower() == ".json":
            array = numbers(json.loads(path.read_bytes()))
        else:
            return [path]
    except (ValueError, EOFError, Unreadable):
        raise UsageError(f"--field {name}={text[:60]} is no readable file, folder, number or list.") from None
    if field["dtype"] != "float32" and array.dtype == np.float32 and path.suffix.lower() != ".npy":
        array = array.astype(field["dtype"]) if (array == array.astype(field["dtype"])).all() else array
    grey_maps = (
        field["kind"] != "array" and array.ndim == 3 and field["shape"][0] == 1 and 1 not in array.shape
    )
    return array if array.ndim > len(field["shape"]) or grey_maps else [array]
