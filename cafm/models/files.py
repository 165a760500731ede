"""`model.safetensors`: a generator's tensors, and in the header a card that says how to rebuild the model."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from cafm.config.syntax import as_lists
from cafm.core.contracts.family import Checkpoint
from cafm.core.contracts.options import FamilyOptions
from cafm.core.registry import components, make, options_of
from cafm.core.stored import LORA_FORMAT, PARTS, Card, StoredModel, make_card
from cafm.models import pipelines
from cafm.models.families import interpret
from cafm.models.integrity import checksum, zeroed_tensor
from cafm.models.model import Model
from cafm.models.torch_files import read_torch_file, strip_wrappers
from cafm.utils.errors import UsageError, require
from cafm.utils.files import CachedDigest, replacing, require_not_url

MODEL_FILE = "model.safetensors"
EXTRAS = "extras/"  # the prefix of `StoredModel.extras` in model files and checkpoints
LARGE = 1 << 28  # bytes of weights, above which their checksum is cached


class DamagedFile(UsageError):
    """A file of weights that is cut, zeroed or otherwise changed."""

    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(
            f"{path} is damaged ({cause}). Copy or download it again. "
            "A run's own model is rebuilt from its checkpoint when you repeat its `cafm train` command."
        )


def card_of(model: Model) -> Card:
    """Describe a model's parts, so that it can be built again."""
    parts = {"network": model.generator.network, "interpolant": model.generator.interpolant}
    card = make_card(
        model.shape, **parts, codec=model.codec, conditioner=model.conditioner, sampling=model.sampling
    )
    lora = vars(model.generator.network).get("_lora")
    return card | {"format": LORA_FORMAT, "lora": lora} if lora else card


def write_model(path: Path, tensors: Mapping[str, Tensor], card: Card) -> None:
    """Write a model file, with its card and a checksum of its tensors."""
    write_tensors(path, tensors, {"cafm": json.dumps(card | {"checksum": checksum(tensors)})})


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    """Write a safetensors file, whole or not at all."""
    with replacing(path) as partial:
        try:
            save_file(dict(tensors), partial, metadata=metadata)
        except SafetensorError as error:
            raise UsageError(f"{path} cannot be written: {error}") from error


def read_weights(location: str | Path) -> StoredModel:
    """Read a run's folder, a model file, another project's checkpoint, or a pipeline's folder or Hub name."""
    require_not_url(location)
    path = Path(location).expanduser()
    if pipelines.is_pipeline(location):
        family, card = pipelines.describe(location)
        options = FamilyOptions(family)
        files = tuple(pipelines.weight_files(location, options.subfolder))
        tensors = {name: tensor for file in files for name, tensor in _read_safetensors(file)[0].items()}
        if options.rename:
            tensors = {options.rename(name): tensor for name, tensor in tensors.items()}
        return _unless_zeroed(StoredModel(path, tensors, card, files, family=family))
    require(path.exists(), f"{path} does not exist. Give a run's folder or a checkpoint file.")
    if path.is_dir():
        runs = ", ".join(map(str, runs_in(path)))
        hint = f"Choose one of its runs: {runs}." if runs else "Give a run's folder or a checkpoint file."
        require((path / MODEL_FILE).exists(), f"{path} holds no {MODEL_FILE}. {hint}")
        path /= MODEL_FILE
    if path.suffix != ".safetensors":
        return _unless_zeroed(interpret(read_torch_file(path)))
    tensors, header = _read_safetensors(path)
    if header is None:
        return _unless_zeroed(interpret(Checkpoint(path, strip_wrappers(tensors))))
    return _checked_model(path, tensors, header)


def is_whole(path: Path) -> bool:
    """Whether a model file exists and is undamaged. One from a newer cafm raises UsageError."""
    try:
        return path.is_file() and bool(read_weights(path))
    except DamagedFile:
        return False


def digest_of(stored: StoredModel) -> str:
    """Identify weights by their content and by the settings that decide what they compute, not by their path."""
    specs = {part: stored.stated(part) for part in PARTS if part != "sampling"}
    settings: dict[str, Any] = {part: _defining_settings(spec) for part, spec in specs.items() if spec}
    if stored.card and (sampling := stored.stated("sampling")):
        # The sampler is left out, since it may be a user's and not be imported.
        choices = {name: sampling["arguments"].get(name) for name in ("protocol", "noise_scale")}
        settings["noise_scale"] = make("Sampling", **choices).noise_scale_for(stored.card["shape"])
    if stored.assumed or not stored.card:  # run folders store this form for another project's checkpoint
        path = settings.pop("interpolant", None)
        path = path["component"] if path and not path["arguments"] else path
        settings["training"] = {"interpolant": path, "noise_scale": settings.pop("noise_scale", None)}
    # Reading every number as a float makes 1 and 1.0 the same setting.
    text = json.dumps(json.loads(json.dumps(settings), parse_int=float), sort_keys=True)
    return hashlib.sha256(f"{checksum_of(stored)} {text}".encode()).hexdigest()


def runs_in(folder: Path) -> list[Path]:
    """List the runs with a model that lie directly in `folder`."""
    return [model.parent for model in sorted(folder.glob(f"*/{MODEL_FILE}"))]


def relocated(stored: StoredModel, pipeline: str | Path | None) -> StoredModel:
    """Point a model at the VAE and the text encoder in `pipeline`, because its own folder has moved."""
    if pipeline is None:
        return stored
    card, (_, theirs) = dict(stored.card or {}), pipelines.describe(pipeline)
    if stored.lora:  # its base has moved too if it lay with the VAE, or if there is no VAE to move
        base, home = stored.lora["base"], card["codec"]["arguments"].get("model")
        if home in (None, base, str(Path(base).resolve())):
            card["lora"] = stored.lora | {"base": str(pipeline)}
    for part in ("codec", "conditioner"):
        require(
            stored.stated(part) and card[part]["component"] == theirs[part]["component"],
            f"{stored.path} does not use a pipeline's VAE and text encoder. Leave --pipeline out.",
        )
        places = options_of(card[part]["component"]).locations
        moved = {name: theirs[part]["arguments"][name] for name in places}
        card[part] = card[part] | {"arguments": card[part]["arguments"] | moved}
    return replace(stored, card=card)


def _read_safetensors(path: Path) -> tuple[dict[str, Tensor], str | None]:
    """Return a file's tensors, and the text of its card if it has one."""
    path.open("rb").close()  # safetensors reports a file that may not be read as missing
    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}, (file.metadata() or {}).get("cafm")  # noqa: SIM118
    except SafetensorError as error:
        raise DamagedFile(path, error) from None


def _checked_model(path: Path, tensors: dict[str, Tensor], header: str) -> StoredModel:
    try:
        card = json.loads(header)
        require(card["format"] <= LORA_FORMAT, f"{path} was written by a newer cafm. Upgrade to read it.")
        sound = all(isinstance(side, int) for side in card["shape"])
        sound &= all(_is_spec(card[part]) for part in PARTS)
        sound &= "lora" not in card or _is_lora(card["lora"])
    except (ValueError, KeyError, TypeError, RecursionError):
        sound = False
    if not sound:
        raise DamagedFile(path, "its description of the model cannot be read")
    expected = card.pop("checksum", None)
    extras = {name.removeprefix(EXTRAS): t for name, t in tensors.items() if name.startswith(EXTRAS)}
    weights = {name: t for name, t in tensors.items() if not name.startswith(EXTRAS)}
    stored = StoredModel(path, weights, card, (path,), expected, extras=extras)
    if expected is None:  # cafm 0.1.0 wrote none
        return _unless_zeroed(stored, holes=True)
    if checksum(tensors) != expected:
        raise DamagedFile(path, "its tensors do not match their checksum")
    return stored


def _is_spec(spec: Any) -> bool:
    """Whether a card's entry has the form of `Spec.to_json`, as must the components among its arguments."""
    match spec:
        case {"component": str(), "module": str(), "arguments": dict(arguments)}:
            return all(_is_spec(v) for v in arguments.values() if isinstance(v, dict) and "component" in v)
    return False


def _is_lora(entry: Any) -> bool:
    match entry:
        case {"rank": int(rank), "base": str(), "checksum": str(digits)}:
            return rank > 0 and len(bytes.fromhex(digits)) == 32
    return False


def _unless_zeroed(stored: StoredModel, holes: bool = False) -> StoredModel:
    """Pass on a model without a checksum, unless some of its weights have been overwritten with zeros."""
    if name := zeroed_tensor(stored.tensors, stored.stated("network"), holes):
        raise DamagedFile(stored.path, f"{name} has been overwritten with zeros")
    return stored


def checksum_of(stored: StoredModel) -> str:
    """Identify a model's tensors by their content. That of large files is cached."""
    if stored.checksum:
        return stored.checksum
    if sum(file.stat().st_size for file in stored.files) < LARGE:
        return checksum(stored.tensors)
    cached = CachedDigest("tensors", stored.files)
    return cached.read() or cached.write(checksum(stored.tensors))


def _defining_settings(spec: dict[str, Any]) -> dict[str, Any]:
    """Return a part's name, and those of its arguments that decide what it computes.

    The defaults of cafm's components are left out, so that a new parameter changes no digest.
    """
    name, options = spec["component"], options_of(spec["component"])
    ignored = {*options.incidental, *options.locations}
    if spec["module"].startswith("cafm.") and name in components():
        defaults = {key: as_lists(p.default) for key, p in components()[name].parameters.items()}
        ignored |= {key for key in defaults if as_lists(spec["arguments"].get(key)) == defaults[key]}
    return {"component": name, "arguments": {k: v for k, v in spec["arguments"].items() if k not in ignored}}
