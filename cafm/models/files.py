"""`model.safetensors`: a generator's tensors, and in the header a card that says how to rebuild the model."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from cafm.config.syntax import as_lists
from cafm.core.registry import components, make, spec_of
from cafm.models import pipelines
from cafm.models import torch_files as public
from cafm.models.integrity import checksum, zeroed_tensor
from cafm.models.model import Model
from cafm.models.trainers import Training, interpret
from cafm.utils.errors import UsageError, require
from cafm.utils.files import CachedDigest, replacing, require_not_url

FORMAT = 1
MODEL_FILE = "model.safetensors"
PARTS = ("codec", "conditioner", "sampling")
LARGE = 1 << 28  # bytes of weights, above which their checksum is cached
# Arguments that say where a part lies, or how it is trained or previewed, but not what it computes.
INCIDENTAL = {
    "network": ("shortcut",),
    "interpolant": (),
    "codec": ("model", "subfolder", "flip"),
    "conditioner": ("model", "subfolders", "rounding", "previews"),
}

Card = dict[str, Any]


class DamagedFile(UsageError):
    """A file of weights that is cut, zeroed or otherwise changed."""

    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(
            f"{path} is damaged ({cause}). Copy or download it again. "
            "A run's own model is rebuilt from its checkpoint when you repeat its `cafm train` command."
        )


@dataclass(frozen=True)
class Stored:
    """Weights as found on disk, mapped into memory rather than read."""

    path: Path
    tensors: dict[str, Tensor]
    network: dict[str, Any] | None  # as `Spec.to_json`; None for the bare state dict of an unknown network
    card: Card | None = None  # cafm's own files have one, and a pipeline's configuration gives one
    files: tuple[Path, ...] = ()  # that hold the tensors
    checksum: str | None = None  # of the tensors, where the file has one
    training: Training = field(default_factory=Training)  # what a file without a card says


def card_of(model: Model) -> Card:
    parts = {"network": model.generator.network, "interpolant": model.generator.interpolant}
    parts |= {name: getattr(model, name) for name in PARTS}
    return {
        "format": FORMAT,
        "shape": model.shape,
        **{name: _described(part) for name, part in parts.items()},
    }


def _described(part: Any) -> dict[str, Any]:
    """With the arguments that it has found out itself, such as a VAE's own scale."""
    spec = spec_of(part).to_json()
    spec["arguments"] |= {name: getattr(part, name) for name in getattr(part, "inferred", ())}
    return spec


def write_model(path: Path, tensors: Mapping[str, Tensor], card: Card) -> None:
    write_tensors(path, tensors, {"cafm": json.dumps(card | {"checksum": checksum(tensors)})})


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str], source: Path | None = None
) -> None:
    with replacing(path, source) as partial:
        try:
            save_file(dict(tensors), partial, metadata=metadata)
        except SafetensorError as error:
            raise UsageError(f"{path} cannot be written: {error}") from error


def read_weights(location: str | Path) -> Stored:
    """From a run's folder, a model file, a public checkpoint, or a Z-Image folder or Hub name."""
    require_not_url(location)
    path = Path(location).expanduser()
    if pipelines.is_pipeline(location):
        described = {"format": FORMAT, **pipelines.describe(location)}
        files = tuple(pipelines.weight_files(location))
        tensors = {name: tensor for file in files for name, tensor in _read_safetensors(file)[0].items()}
        return _unless_zeroed(Stored(path, tensors, described["network"], described, files))
    require(path.exists(), f"{path} does not exist. Give a run's folder or a checkpoint file.")
    if path.is_dir():
        runs = ", ".join(map(str, runs_in(path)))
        hint = f"Choose one of its runs: {runs}." if runs else "Give a run's folder or a checkpoint file."
        require((path / MODEL_FILE).exists(), f"{path} holds no {MODEL_FILE}. {hint}")
        path /= MODEL_FILE
    if path.suffix != ".safetensors":
        file = public.read_torch_file(path)
        return _public(path, file.tensors, file.arguments, [path.name, file.saved_as])
    tensors, header = _read_safetensors(path)
    return (
        _public(path, tensors, {}, [path.name]) if header is None else _checked_model(path, tensors, header)
    )


def is_whole(path: Path) -> bool:
    """False for a model file that is missing, cut or zeroed. One from a newer cafm raises UsageError."""
    if not path.is_file():
        return False
    try:
        read_weights(path)
    except DamagedFile:
        return False
    return True


def digest_of(stored: Stored) -> str:
    """Identify weights by their content and by the settings that decide what they compute, not by their path."""
    parts = stored.card or {"network": stored.network}
    settings: dict[str, Any] = {
        part: _essence(parts[part], INCIDENTAL[part]) for part in INCIDENTAL if parts.get(part)
    }
    if stored.card:
        sampling = stored.card["sampling"]["arguments"]
        noise = make("Sampling", **{name: sampling.get(name) for name in ("protocol", "noise_scale")})
        settings["noise_scale"] = noise.noise_scale_for(stored.card["shape"])
    else:
        settings["training"] = vars(stored.training)
    # Reading every number as a float makes 1 and 1.0 the same setting.
    text = json.dumps(json.loads(json.dumps(settings), parse_int=float), sort_keys=True)
    return hashlib.sha256(f"{_checksum_of(stored)} {text}".encode()).hexdigest()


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


def _read_safetensors(path: Path) -> tuple[dict[str, Tensor], str | None]:
    """The tensors, and the text of the card if there is one."""
    path.open("rb").close()  # safetensors reports a file that may not be read as missing
    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}, (file.metadata() or {}).get("cafm")  # noqa: SIM118
    except SafetensorError as error:
        raise DamagedFile(path, error) from None


def _public(path: Path, tensors: dict[str, Tensor], arguments: dict[str, Any], names: list[str]) -> Stored:
    tensors = public.unwrapped(tensors)
    stored = _unless_zeroed(Stored(path, tensors, public.recognize(path, tensors), files=(path,)))
    if stored.network is None:
        return stored
    return replace(stored, training=interpret(path, names, arguments, tensors, stored.network))


def _checked_model(path: Path, tensors: dict[str, Tensor], header: str) -> Stored:
    try:
        card = json.loads(header)
        require(card["format"] <= FORMAT, f"{path} was written by a newer cafm. Upgrade to read it.")
        sound = all(isinstance(side, int) for side in card["shape"])
        sound &= all(_is_spec(card[part]) for part in ("network", "interpolant", *PARTS))
    except (ValueError, KeyError, TypeError, RecursionError):
        sound = False
    if not sound:
        raise DamagedFile(path, "its description of the model cannot be read")
    expected = card.pop("checksum", None)
    stored = Stored(path, tensors, card["network"], card, (path,), expected)
    if expected is None:  # cafm 0.1.0 wrote none
        return _unless_zeroed(stored, holes=True)
    if checksum(tensors) != expected:
        raise DamagedFile(path, "its tensors do not match their checksum")
    return stored


def _is_spec(spec: Any) -> bool:
    """Whether it has the form of `Spec.to_json`, as have the components among its arguments."""
    kinds = {"component": str, "module": str, "arguments": dict}
    if not all(isinstance(spec[key], kind) for key, kind in kinds.items()):
        return False
    inner = (
        value for value in spec["arguments"].values() if isinstance(value, dict) and "component" in value
    )
    return all(map(_is_spec, inner))


def _unless_zeroed(stored: Stored, holes: bool = False) -> Stored:
    if name := zeroed_tensor(stored.tensors, stored.network, holes):
        raise DamagedFile(stored.path, f"{name} has been overwritten with zeros")
    return stored


def _checksum_of(stored: Stored) -> str:
    if stored.checksum:
        return stored.checksum
    if sum(file.stat().st_size for file in stored.files) < LARGE:
        return checksum(stored.tensors)
    cached = CachedDigest("tensors", stored.files)
    return cached.read() or cached.write(checksum(stored.tensors))


def _essence(spec: dict[str, Any], incidental: tuple[str, ...]) -> dict[str, Any]:
    """A part's name and arguments. Our defaults are left out, so that a new parameter changes no digest."""
    ours = components().get(spec["component"]) if spec["module"].startswith("cafm.") else None
    defaults = (
        {name: as_lists(parameter.default) for name, parameter in ours.parameters.items()} if ours else {}
    )
    arguments = {
        name: value
        for name, value in spec["arguments"].items()
        if name not in incidental and (name not in defaults or as_lists(value) != defaults[name])
    }
    return {"component": spec["component"], "arguments": arguments}
