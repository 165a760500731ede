"""`model.safetensors`: a generator's tensors, and in the header a card that says how to rebuild the model."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from cafm.errors import UsageError, require
from cafm.files import replacing
from cafm.model import Model
from cafm.registry import spec_of
from cafm.weights import pipelines, public

FORMAT = 1
MODEL_FILE = "model.safetensors"
PARTS = ("codec", "conditioner", "sampling")

Card = dict[str, Any]


@dataclass(frozen=True)
class Stored:
    """Weights as found on disk, mapped into memory rather than read."""

    path: Path
    tensors: dict[str, Tensor]
    network: dict[str, Any] | None  # as `Spec.to_json`; None for the bare state dict of an unknown network
    card: Card | None = None  # cafm's own files have one, and a pipeline's configuration gives one


def card_of(model: Model) -> Card:
    parts = {"network": model.generator.network, "interpolant": model.generator.interpolant}
    parts |= {name: getattr(model, name) for name in PARTS}
    return {
        "format": FORMAT,
        "shape": model.shape,
        **{n: spec_of(part).to_json() for n, part in parts.items()},
    }


def write_model(path: Path, tensors: Mapping[str, Tensor], card: Card) -> None:
    write_tensors(path, tensors, {"cafm": json.dumps(card)})


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    with replacing(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode
        try:
            save_file(dict(tensors), partial, metadata=metadata)
        except SafetensorError as error:
            raise UsageError(f"{path} cannot be written: {error}") from error
        partial.chmod(mode)  # safetensors leaves a file that only its owner can read


def read_weights(location: str | Path) -> Stored:
    """From a run's folder, a model file, a public checkpoint, or a Z-Image folder or Hub name."""
    path = Path(location).expanduser()
    if pipelines.is_pipeline(location):
        described = {"format": FORMAT, **pipelines.describe(location)}
        shards = (_read_safetensors(file)[0] for file in pipelines.weight_files(location))
        return Stored(
            path, {n: t for shard in shards for n, t in shard.items()}, described["network"], described
        )
    require(path.exists(), f"{path} does not exist. Give a run's folder or a checkpoint file.")
    if path.is_dir():
        runs = ", ".join(map(str, runs_in(path)))
        hint = f"Choose one of its runs: {runs}." if runs else "Give a run's folder or a checkpoint file."
        require((path / MODEL_FILE).exists(), f"{path} holds no {MODEL_FILE}. {hint}")
        path /= MODEL_FILE
    tensors, card = (
        _read_safetensors(path) if path.suffix == ".safetensors" else (public.read_torch_file(path), None)
    )
    if card:
        require(card["format"] <= FORMAT, f"{path} was written by a newer cafm. Upgrade to read it.")
        return Stored(path, tensors, card["network"], card)
    tensors = public.unwrapped(tensors)
    return Stored(path, tensors, public.recognize(path, tensors))


def runs_in(folder: Path) -> list[Path]:
    return [model.parent for model in sorted(folder.glob(f"*/{MODEL_FILE}"))]


def relocated(stored: Stored, pipeline: str | Path | None) -> Stored:
    """With the VAE and the text encoder of `pipeline`, for a model whose own folder has moved."""
    if pipeline is None:
        return stored
    card, theirs = dict(stored.card or {}), pipelines.describe(pipeline)
    for part, places in {"codec": ("model", "subfolder"), "conditioner": ("model", "subfolders")}.items():
        require(
            part in card and card[part]["component"] == theirs[part]["component"],
            f"{stored.path} does not use a pipeline's VAE and text encoder. Leave --pipeline out.",
        )
        moved = {name: theirs[part]["arguments"][name] for name in places}
        card[part] = card[part] | {"arguments": card[part]["arguments"] | moved}
    return replace(stored, card=card)


def _read_safetensors(path: Path) -> tuple[dict[str, Tensor], Card | None]:
    try:
        with safe_open(path, "pt") as file:
            card = (file.metadata() or {}).get("cafm")
            return {name: file.get_tensor(name) for name in file.keys()}, card and json.loads(card)  # noqa: SIM118
    except SafetensorError as error:
        raise UsageError(f"{path} is damaged ({error}). Copy or download it again.") from None
