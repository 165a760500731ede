"""Tells which columns of a Parquet file hold the image, the label and the caption."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from cafm.data.images import EXTENSIONS
from cafm.data.packing.options import Options
from cafm.data.samples import LABEL_NAMES, TEXT_NAMES
from cafm.utils.errors import UsageError, abridged, require, suggest

IMAGE_NAMES = ("image", "img", *sorted(EXTENSIONS))


class AmbiguousLabels(UsageError):
    """Several columns hold classes, and none was chosen."""


class Columns(NamedTuple):
    """The columns that are read, and the names that the schema gives the classes."""

    image: str
    label: str | None
    caption: str | None
    fields: tuple[str, ...]
    class_names: tuple[str, ...]

    @property
    def used(self) -> list[str]:
        """The names of the columns."""
        return list(dict.fromkeys(filter(None, (self.image, self.label, self.caption, *self.fields))))


def choose_columns(schema: Any, name: str, options: Options, fields: Sequence[str]) -> Columns:
    """Choose the columns of a pyarrow schema: those that the options name, or else by their names and types."""
    types = {field.name: field.type for field in schema}
    class_names = _class_names(schema)

    def named(column: str, option: str) -> str:
        require(
            column in types,
            f"{name} has no column {column}, which {option} names, but: {abridged(types, 12)}."
            f"{suggest(column, types)}",
        )
        return column

    def choose(role: str, given: str | None, usual: Sequence[str], candidates: Sequence[str]) -> str | None:
        option = f"--{role}-column"
        if given:
            return None if given == "none" else named(given, option)
        spellings = {column.lower(): column for column in types}
        if found := next((spellings[word] for word in usual if word in spellings), None):
            return found
        if len(candidates) > 1:
            error = AmbiguousLabels if role == "label" else UsageError
            raise error(f"{name} has several {role} columns: {abridged(candidates)}. Choose with {option}.")
        return candidates[0] if candidates else None

    fields = tuple(named(field, "--fields") for field in fields)
    holding_files = [column for column, kind in types.items() if _holds_files(kind) and column not in fields]
    usual = [word for word in IMAGE_NAMES if word in map(str.lower, holding_files)]
    image = choose("image", options.image_column, usual, holding_files)
    if not image or not _holds_files(types[image]):
        raise UsageError(
            f"{name} has no column of image files{f' named {image}' if image else ''}. Its columns are: "
            f"{abridged((f'{column} ({kind})' for column, kind in types.items()), 12)}. "
            "For a table of paths or of numbers, save it as .csv."
        )
    given = "none" if options.classes == "none" else options.label_column
    label = choose("label", given, LABEL_NAMES, [column for column in class_names if column not in fields])
    caption = choose("caption", options.caption_column, (*TEXT_NAMES, "captions"), [])
    require(
        not label or not (types[label].num_fields or _holds_files(types[label])),
        f"The column {label} of {name} is no single number or name. Choose another, or none, with --label-column.",
    )
    require(
        not caption or _is_text(types[caption]),
        f"The column {caption} of {name} is no text. Choose another, or none, with --caption-column.",
    )
    return Columns(image, label, caption, fields, class_names.get(label or "", ()))


def _class_names(schema: Any) -> dict[str, tuple[str, ...]]:
    """Return the names of each column's classes, which the datasets library stores as JSON in the schema."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        return {
            column: tuple(map(str, feature.get("names") or ()))
            for column, feature in features.items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and column in schema.names
        }
    except (KeyError, ValueError, TypeError, AttributeError):
        return {}


def _holds_files(kind: Any) -> bool:
    """Whether a column holds bytes: plain, or as the datasets library's {"bytes", "path"}."""
    if str(kind).startswith("struct"):
        return any(field.name == "bytes" for field in kind)
    return str(kind) in ("binary", "large_binary", "binary_view")


def _is_text(kind: Any) -> bool:
    """Whether a column holds strings or lists of them. One without any value has the type null."""
    return str(getattr(kind, "value_type", kind)) in ("string", "large_string", "string_view", "null")
