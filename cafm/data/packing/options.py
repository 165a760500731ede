"""The options of a pack."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from cafm.core.contracts.data import Codec, Conditioner
from cafm.data.ranges import Range
from cafm.data.statistics import ChannelAxis


@dataclass(frozen=True)
class Options:
    """The options that `cafm pack --help` describes, and the networks that they name."""

    size: int | None = None
    buckets: bool = False
    channels: int | None = None
    range: Range | None = None
    format: str = "png"
    shard_size: int | None = None
    seed: int = 0
    workers: int | None = None
    table: Path | None = None
    labels: Path | None = None
    class_depth: int | None = None
    classes: str | None = None
    raw: bool = False
    channel_axis: ChannelAxis = None
    columns: Sequence[str] | None = None
    label_column: str | None = None
    image_column: str | None = None
    caption_column: str | None = None
    header: Literal["yes", "no"] | None = None
    decimal: Literal["point", "comma"] | None = None
    fields: Sequence[str] = ()
    codec: Codec | None = None
    conditioner: Conditioner | None = None
