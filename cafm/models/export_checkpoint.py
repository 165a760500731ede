"""Checkpoints in the layouts that the scripts of SiT and JiT load."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cafm.core.registry import rebuild
from cafm.core.state_dicts import require_match, tensors_of
from cafm.models.files import Stored
from cafm.models.load import generator_description, trained_interpolant
from cafm.models.probe import check_behaviour
from cafm.models.sampling import named_protocol
from cafm.models.torch_files import marked, read_torch_file, recognize
from cafm.utils.errors import UsageError, require
from cafm.utils.files import remove_partial_files, replacing


@dataclass(frozen=True)
class Layout:
    network: str
    file: str  # the default name
    norm: str
    prediction: str
    interpolants: tuple[str, ...]  # those that its sampler knows
    patches: tuple[int, ...]
    channels: int
    unseen: dict[str, dict[str, int]]  # by size, the published values that loading does not check


LAYOUTS = {
    "sit": Layout(
        network="SiT",
        file="sit.pt",
        norm="layer",
        prediction="velocity",
        interpolants=("Linear", "GVP", "VP"),
        patches=(2, 4, 8),
        channels=4,
        unseen={"heads": {"S": 6, "B": 12, "L": 16, "XL": 16}},
    ),
    "jit": Layout(
        network="JiT",
        file="checkpoint-last.pth",
        norm="rms",
        prediction="data",
        interpolants=("Linear",),
        patches=(16, 32),
        channels=3,
        unseen={"heads": {"B": 12, "L": 16, "H": 16}, "context_start": {"B": 4, "L": 8, "H": 10}},
    ),
}


def export_checkpoint(
    stored: Stored, format: str, out: Path | None, overwrite: bool, unused_channels: bool
) -> tuple[Path, str]:
    """Returns the file, and a sentence on how to use it."""
    layout = LAYOUTS[format]
    arguments = _checked_arguments(stored, layout)
    default = stored.path.parent / "export" / layout.file
    out = out or default
    out = out / layout.file if out.is_dir() or not out.suffix else out
    require(
        out.suffix != ".safetensors", f"{layout.network} loads PyTorch files. Name it like {layout.file}."
    )
    if out.exists():
        require(not out.samefile(stored.path), f"{out} is the model itself. Give another --out.")
        require(
            _is_export(out, in_default_place=out.resolve() == default.resolve()),
            f"{out} exists, and is no export of cafm's. Move it away, or give another --out.",
        )
        require(overwrite, f"{out} exists. Give another --out, or --overwrite.")

    tensors = {name: tensor.to(torch.float32, copy=True) for name, tensor in stored.tensors.items()}
    content: dict[str, Any]
    training: dict[str, Any]
    if format == "sit":
        content = tensors | _sit_readout(tensors, arguments, unused_channels)
        training = {"path_type": _interpolant(stored)} if trained_interpolant(stored) else {}
    else:  # one copy on disk, under three names
        state = {f"net.{name}": tensor for name, tensor in tensors.items()}
        content = {"model": state, "model_ema1": state, "model_ema2": state}
        training = {"noise_scale": _noise_scale(stored)}
    remove_partial_files(out.parent, recursive=False)
    with replacing(out, stored.path) as partial:
        _save(marked(content, {"model": layout.network, **training}), partial)
    return out, _usage(stored, layout, arguments, out, unused_channels)


def _is_export(path: Path, in_default_place: bool) -> bool:
    """Those of cafm 0.1.0 bear no mark. One that has been edited and saved by its path is the user's."""
    try:
        file = read_torch_file(path)
    except UsageError:
        return False
    return file.saved_as == "archive" and (file.exported or in_default_place)


def _save(content: dict[str, Any], path: Path) -> None:
    try:
        with path.open("wb") as file:
            torch.save(content, file)
    except RuntimeError as error:  # after a failed write, torch fails again as it closes the archive
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


def _checked_arguments(stored: Stored, layout: Layout) -> dict[str, Any]:
    """Refuses a model that the other project would load without complaint and then compute wrongly."""
    description = generator_description(stored)
    if description is None or description["component"] != layout.network:
        found = description["component"] if description else "unknown"
        fitting = {"SiT": "sit", "JiT": "jit", "ZImage": "diffusers"}.get(found)
        hint = f"Use --format {fitting}." if fitting else "Only SiT, JiT and ZImage are exported."
        raise UsageError(f"The network in {stored.path} is {found}, not {layout.network}. {hint}")
    arguments = description["arguments"]
    _, height, width = arguments["shape"]
    obstacles = {
        f"it uses the norm {arguments.get('norm')}": arguments.get("norm") not in (None, layout.norm),
        f"it predicts {arguments['prediction']}": arguments["prediction"] != layout.prediction,
        "it was trained to jump in a few steps": arguments.get("target_time") or _is_discrete(stored),
        f"its interpolant is {_interpolant(stored)}": _interpolant(stored) not in layout.interpolants,
        "its noise is scaled": layout.network == "SiT" and _noise_scale(stored) != 1,
        "its images are not square": height != width,
    }
    found = " and ".join(reason for reason, present in obstacles.items() if present)
    require(not found, f"{layout.network}'s code cannot run {stored.path}: {found}. Use `cafm sample`.")
    with torch.device("meta"):  # any heads and context_start will do, since no tensor's shape depends on them
        unknown = {} if stored.card else {"heads": 1} if layout.network == "SiT" else {"context_start": 0}
        expected = tensors_of(rebuild(description, **unknown))
    require_match(stored.path, stored.tensors, expected, f"a {layout.network}")
    check_behaviour(stored, "Linear", "Give that path to SiT's scripts.")
    return arguments


def _interpolant(stored: Stored) -> str:
    """The interpolant's name, followed by its arguments unless they are the defaults."""
    if (interpolant := trained_interpolant(stored)) is None:
        return "Linear"
    standard = vars(rebuild({**interpolant, "arguments": {}})) if interpolant["component"] == "VP" else {}
    changed = {name: value for name, value in interpolant["arguments"].items() if standard.get(name) != value}
    return f"{interpolant['component']}{changed or ''}"


def _noise_scale(stored: Stored) -> float:
    if stored.card:
        return float(rebuild(stored.card["sampling"]).noise_scale_for(stored.card["shape"]))
    assert stored.network
    shape = stored.network["arguments"]["shape"]
    published = named_protocol(stored.network["component"].lower(), shape)
    return stored.training.noise_scale or published.noise_scale_for(shape)


def _is_discrete(stored: Stored) -> bool:
    return bool(stored.card and getattr(rebuild(stored.card["sampling"]).sampler, "discrete", False))


def _sit_readout(tensors: dict[str, Tensor], arguments: dict[str, Any], unused: bool) -> dict[str, Tensor]:
    """SiT's scripts expect C output channels from a custom checkpoint, but 2C from the released one."""
    channels, readout = arguments["shape"][0], {}
    for name in ("final_layer.linear.weight", "final_layer.linear.bias"):
        rows = tensors[name].unflatten(0, (arguments["patch"] ** 2, -1))
        rows = torch.cat([rows, torch.zeros_like(rows)], dim=1)[:, : channels * (1 + unused)]
        readout[name] = rows.flatten(0, 1).clone()
    return readout


def _usage(stored: Stored, layout: Layout, arguments: dict[str, Any], out: Path, unused: bool) -> str:
    seen = (recognize(stored.path, stored.tensors) or {})["arguments"]
    if differences := list(_differences(stored, layout, arguments, seen)):
        if _interpolant(stored) != "Linear":
            differences.append(f"the path {_interpolant(stored)}")
        if _noise_scale(stored) != 1:
            differences.append(f"noise scale {_noise_scale(stored):g}")
        return (
            f"{layout.network}'s scripts know only its published models, so adapt them to this one: "
            f"{', '.join(differences)}."
        )
    model, side = f"--model {layout.network}-{seen['size']}/{seen['patch']}", seen["shape"][1]
    if unused:
        return (
            "Like the released weights, it loads into a SiT built with learn_sigma=True. "
            f"Its path is {_interpolant(stored)}."
        )
    if layout.network == "SiT":
        options = f"--image-size {8 * side} --num-classes {seen['classes']}"
        options += f" --path-type {_interpolant(stored)}"
        return f"Give SiT's sample.py or sample_ddp.py: --ckpt {shlex.quote(str(out))} {model} {options}"
    renamed = "" if out.name == layout.file else f" (and name the file {layout.file})"
    options = f"--img_size {side} --class_num {seen['classes']} --noise_scale {_noise_scale(stored)}"
    return f"Give JiT's main_jit.py: --resume {shlex.quote(str(out.parent))} {model} {options}{renamed}"


def _differences(
    stored: Stored, layout: Layout, arguments: dict[str, Any], seen: dict[str, Any]
) -> Iterator[str]:
    """From the models that the project's command line offers. `seen` is what the tensors' shapes tell."""
    if seen["size"] is None:
        yield from (f"{name} {seen[name]}" for name in ("depth", "width", "bottleneck") if name in seen)
    for name, published in layout.unseen.items():
        if arguments.get(name) not in (None, published.get(seen["size"])):
            yield f"{name} {arguments[name]}"
    if seen["patch"] not in layout.patches:
        yield f"patch {seen['patch']}"
    if seen.get("context_tokens", 32) != 32:
        yield f"{seen['context_tokens']} class tokens"
    if seen["shape"][0] != layout.channels or (layout.network == "SiT" and seen["shape"][1] not in (32, 64)):
        yield f"inputs of {'×'.join(map(str, seen['shape']))}"
    codec = stored.card["codec"] if stored.card else None
    if codec and codec["component"] == "VAE":
        ours, sit = rebuild(codec), rebuild({**codec, "arguments": {}})
        if layout.network == "JiT" or ours.signature() != sit.signature():
            yield f"the VAE {ours.model} with scale {ours.scale} and shift {ours.shift}"
    elif codec and layout.network == "SiT":
        yield "no VAE"
