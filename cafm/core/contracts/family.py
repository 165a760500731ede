"""Model families: all that is particular to one line of public models."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol, runtime_checkable

from torch import Tensor

from cafm.utils.pictures import Rounding

LabelOrder = Literal["cycle", "sorted", "random"]
GpuPrecision = Literal["float32", "tf32", "bf16"]


@runtime_checkable
class Family(Protocol):
    """Reads another project's files as cafm models, and writes models back in that project's layout.

    `network` names the registered network that its weights belong to. `FamilyOptions` lists what a family can do.
    """

    network: str


@dataclass(frozen=True)
class Checkpoint:
    """Another project's file of weights."""

    path: Path
    tensors: dict[str, Tensor]  # its EMA weights if it has them, without prefixes such as "module."
    arguments: dict[str, Any] = field(default_factory=dict)  # its trainer's `args`, if it has them
    saved_as: str = ""  # the name that torch.save was given, which outlasts renaming


@dataclass(frozen=True)
class Pipeline:
    """A diffusers pipeline, before any of its weights are downloaded."""

    location: str  # an absolute folder, or a name on the Hugging Face Hub
    config: Callable[[str], dict[str, Any]]  # reads one of its JSON files, such as "vae/config.json"


@dataclass(frozen=True)
class FileExport:
    """A PyTorch file for cafm to write."""

    name: str  # the file's name, unless --out gives another
    content: dict[str, Any]  # what torch.save writes
    arguments: dict[str, Any]  # what a reader of this file gets back as `Checkpoint.arguments`
    usage: Callable[[Path], str]  # the file's path → a sentence on how to use it


@dataclass(frozen=True)
class PipelineExport:
    """A diffusers pipeline for cafm to write. The model's tensors go into the family's `subfolder`."""

    copies: dict[str, Path]  # by subfolder, the folders to copy
    configs: dict[str, dict[str, Any]]  # JSON files by their relative paths; they replace copied ones
    usage: Callable[[Path], str]  # the folder's path → a sentence on how to use it
    tensors: dict[str, Tensor] | None = None  # in place of the model's, if the pipeline names them otherwise


@dataclass(frozen=True)
class SamplingProtocol:
    """The defaults that a name gives to the parameters of `Sampling`."""

    sampler: str = "Heun"
    steps: int = 50
    interval: tuple[float, float] = (0.0, 1.0)
    channels: int | None = None
    labels: LabelOrder = "cycle"
    rounding: Rounding = "nearest"
    gpu_precision: GpuPrecision = "float32"
    decoders: Mapping[str, str] = field(default_factory=dict)  # for an autoencoder, the one that decodes
    noise_side: int | None = None  # the noise scale grows in proportion to images wider than this
