"""Reads diffusers pipelines, from a folder or from the Hugging Face Hub."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from cafm.core.contracts.family import Pipeline
from cafm.core.stored import Card
from cafm.models.families import pipeline_family
from cafm.models.torch_files import SUFFIXES
from cafm.utils.errors import UsageError, import_extra, install_command, require
from cafm.utils.files import require_not_url

INDEX = "model_index.json"
WEIGHTS = "diffusion_pytorch_model.safetensors"
SAFE = (".json", ".safetensors", ".jinja", ".txt", ".model")  # of a part: never pickles, or code
# The names of weights, whole or in shards. Beside them a folder may hold variants, such as model.fp16.safetensors.
PLAIN = ("model.safetensors", WEIGHTS, "*model-?????-of-?????.safetensors")
VARIANT = re.compile(r".*?\.(\w+)(-\d+-of-\d+)?\.safetensors")
NO_PICKLES = (
    "Download the model again, with its safetensors files. cafm reads no pickled .bin files of a pipeline: "
    "if you trust those, convert them with diffusers' `save_pretrained`."
)


def is_pipeline(location: str | Path) -> bool:
    """Whether `location` is a pipeline's folder, or a Hub name that can hardly be a mistyped path."""
    path = Path(location).expanduser()
    if path.exists():
        return (path / INDEX).is_file()
    is_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(location)) and not path.parent.exists()
    if not is_name or path.suffix in SUFFIXES:
        return False
    require(
        find_spec("huggingface_hub"),
        f"{location} does not exist. If it is a name on the Hugging Face Hub, install cafm's `text` extra with:\n"
        f"  {install_command('text')}",
    )
    return True


def fetch(location: str | Path, patterns: Sequence[str]) -> Path:
    """Return a local folder as it is, or download the matching files from the Hub and return their folder."""
    require_not_url(location)
    if (path := Path(location).expanduser()).is_dir():
        return path
    hub = import_extra("huggingface_hub", "text")
    try:
        with _progress_bars(not all(pattern.endswith(".json") for pattern in patterns)):
            return Path(hub.snapshot_download(str(location), allow_patterns=list(patterns)))
    except (OSError, ValueError) as error:
        raise UsageError(
            f"{location} does not exist, and cannot be had from the Hugging Face Hub: "
            f"{str(error).strip().splitlines()[0]}"
        ) from error


def fetch_part(location: str, subfolder: str) -> Path:
    """Return the folder of a pipeline's VAE, text encoder or tokenizer, downloading it if necessary."""
    _require_present(location)
    patterns = [*(f"*{suffix}" for suffix in SAFE if suffix != ".safetensors"), *PLAIN]
    folder = fetch(location, [Path(subfolder, pattern).as_posix() for pattern in patterns]) / subfolder
    require(folder.is_dir(), f"{location} has no folder {subfolder}. Download the whole pipeline.")
    if (folder / "config.json").is_file() and not any(folder.glob("*.safetensors")):
        fetch(location, [Path(subfolder, "*.safetensors").as_posix()])
        require(any(folder.glob("*.safetensors")), f"The weights in {folder} are missing. {NO_PICKLES}")
    return folder


def variant_in(folder: Path) -> str | None:
    """Return the variant, such as "fp16", in which a folder holds its weights, if it has no plain ones."""
    if any(any(folder.glob(pattern)) for pattern in PLAIN):
        return None
    found = (VARIANT.fullmatch(path.name) for path in folder.glob("[!.]*.safetensors"))
    return min((match[1] for match in found if match), default=None)


def loading_call(pipeline: str, folder: Path, parts: Collection[Path]) -> str:
    """Write the call that loads an export, which has copies of the folders `parts`."""
    variant = min(filter(None, map(variant_in, parts)), default=None)
    options = f", variant={variant!r}" if variant else ""
    if parts:  # or text encoders would keep the 16 bits of their files, which the network in float32 refuses
        options += ", torch_dtype=torch.float32"
    return f"{pipeline}.from_pretrained({str(folder)!r}{options})"


def describe(location: str | Path) -> tuple[Any, Card]:
    """Return a pipeline's family and its card, from its configuration alone."""
    config = partial(pipeline_config, location)
    family = pipeline_family(str(config(INDEX).get("_class_name")), location)
    folder = Path(location).expanduser()
    place = folder.resolve() if folder.is_dir() else location
    try:
        return family, family.describe(Pipeline(str(place), config))
    except KeyError as error:
        raise UsageError(f"The configuration in {location} lacks {error}. Download it again.") from None


def pipeline_config(location: str | Path, name: str) -> dict[str, Any]:
    """Read one of a pipeline's JSON files, such as "vae/config.json"."""
    _require_present(location)
    flat = Path(name).name  # pipelines from 2022 keep all their files in one folder
    folder = fetch(location, [name, flat])
    is_flat = not (folder / name).parent.is_dir() and (folder / flat).is_file()
    return read_json(folder / (flat if is_flat else name))


def weight_files(location: str | Path, subfolder: str) -> list[Path]:
    """List the files of the network in `subfolder`, which is one file or several shards."""
    is_flat = not (fetch(location, [f"{subfolder}/config.json", INDEX]) / subfolder).is_dir()
    folder = fetch(location, [WEIGHTS]) if is_flat else fetch_part(str(location), subfolder)
    variant = f".{name}" if (name := variant_in(folder)) else ""
    index, whole = folder / f"{WEIGHTS}.index{variant}.json", WEIGHTS.replace(".", f"{variant}.")
    names = set(read_json(index).get("weight_map", {}).values()) if index.exists() else {whole}
    files = [folder / Path(name).name for name in sorted(names)]
    for file in files:
        require(file.is_file(), f"{file} is missing. {NO_PICKLES}")
    return files


def read_json(path: Path) -> dict[str, Any]:
    """Read one of a pipeline's JSON files."""
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        raise UsageError(f"{path} is missing. Download the whole pipeline.") from None
    except (ValueError, TypeError) as error:
        raise UsageError(f"{path} is damaged ({error}). Download it again.") from None


def _require_present(location: str | Path) -> None:
    path = Path(location).expanduser()
    require(
        path.exists() or not path.is_absolute(), f"{path} does not exist. Give its new place as --pipeline."
    )


@contextmanager
def _progress_bars(wanted: bool) -> Iterator[None]:
    """Hide the Hub's progress bars unless they are wanted. Each small file would get one."""
    utils = import_module("huggingface_hub.utils")
    if wanted or utils.are_progress_bars_disabled():
        yield
        return
    utils.disable_progress_bars()
    try:
        yield
    finally:
        utils.enable_progress_bars()
