"""The options of a pack."""

from dataclasses import dataclass
from pathlib import Path

from cafm.core.contracts.data import Codec, Conditioner
from cafm.data.ranges import Range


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
    codec: Codec | None = None
    conditioner: Conditioner | None = None
