"""Z-Image in diffusers' layout, as a folder or on the Hugging Face Hub."""

import json
import re
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from cafm.core.registry import find, make, spec_of
from cafm.models.torch_files import SUFFIXES
from cafm.utils.errors import UsageError, import_extra, install_command, require
from cafm.utils.files import require_not_url

INDEX = "model_index.json"
WEIGHTS = "diffusion_pytorch_model.safetensors"
CONFIGS = (INDEX, "transformer/config.json", "vae/config.json", "scheduler/scheduler_config.json")
SAFE = (".json", ".safetensors", ".jinja", ".txt", ".model")  # of a part: never pickles, or code
LATENT_SIDE = 64  # of samples by default: the paper's 512 pixels


def is_pipeline(location: str | Path) -> bool:
    """A local path comes first. A missing one is taken for a Hub name only if it can hardly be a typo."""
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
    """The folder itself, or the Hub's cache with the matching files in it."""
    require_not_url(location)
    if (path := Path(location).expanduser()).is_dir():
        return path
    hub = import_extra("huggingface_hub", "text")
    try:
        return Path(hub.snapshot_download(str(location), allow_patterns=list(patterns)))
    except (OSError, ValueError) as error:
        raise UsageError(
            f"{location} does not exist, and cannot be had from the Hugging Face Hub: "
            f"{str(error).strip().splitlines()[0]}"
        ) from error


def fetch_part(location: str, subfolder: str) -> Path:
    """The folder of the VAE, the text encoder or the tokenizer."""
    path = Path(location).expanduser()
    require(
        path.exists() or not path.is_absolute(), f"{path} does not exist. Give its new place as --pipeline."
    )
    folder = fetch(location, [Path(subfolder, f"*{suffix}").as_posix() for suffix in SAFE]) / subfolder
    require(folder.is_dir(), f"{location} has no folder {subfolder}. Download the whole of Z-Image.")
    return folder


def describe(location: str | Path) -> dict[str, Any]:
    """The parts of a model's card, from the pipeline's configuration alone."""
    folder = fetch(location, CONFIGS)
    kind = read_json(folder / INDEX).get("_class_name")
    require(
        kind == "ZImagePipeline", f"{location} holds a {kind}. Of diffusers' pipelines, cafm reads Z-Image."
    )
    transformer, vae, scheduler = (read_json(folder / name) for name in CONFIGS[1:])
    require(
        not scheduler.get("use_dynamic_shifting"),
        f"The scheduler in {location} shifts by the image's size, unlike Z-Image's. Give it a fixed shift.",
    )
    model = str(folder.resolve()) if Path(location).expanduser().is_dir() else str(location)
    network: Any = find("ZImage").cls
    try:
        shape = (transformer["in_channels"], LATENT_SIDE, LATENT_SIDE)
        arguments = {"shape": shape, **network.arguments_from(transformer)}
        scale, shift = vae["scaling_factor"], vae.get("shift_factor") or 0.0
        sampler = make("Euler", steps=50, shift=scheduler["shift"])
    except KeyError as error:
        raise UsageError(f"The configuration in {location} lacks {error}. Download it again.") from None
    parts = {
        "interpolant": make("Linear"),
        "codec": make("VAE", model=model, subfolder="vae", scale=scale, shift=shift, flip=False),
        "conditioner": make("Prompts", model=model, width=arguments["text_width"]),
        "sampling": make("Sampling", sampler=sampler, gpu_precision="bf16"),
    }
    return {
        "shape": shape,
        "network": {"component": "ZImage", "module": network.__module__, "arguments": arguments},
        **{name: spec_of(part).to_json() for name, part in parts.items()},
    }


def weight_files(location: str | Path) -> list[Path]:
    """The transformer's, whole or in shards."""
    folder = fetch(location, [f"transformer/{WEIGHTS}*", "transformer/*-of-*.safetensors"]) / "transformer"
    index = folder / f"{WEIGHTS}.index.json"
    names = set(read_json(index).get("weight_map", {}).values()) if index.exists() else {WEIGHTS}
    files = [folder / Path(name).name for name in sorted(names)]
    for file in files:
        require(file.is_file(), f"{file} is missing. Download the model again, with its safetensors files.")
    return files


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        raise UsageError(f"{path} is missing. Download the whole of Z-Image's folder.") from None
    except (ValueError, TypeError) as error:
        raise UsageError(f"{path} is damaged ({error}). Download it again.") from None
