"""Writes a Z-Image model as a folder that diffusers' `ZImagePipeline` loads."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from cafm.core.registry import rebuild
from cafm.core.state_dicts import require_match, tensors_of
from cafm.models.files import Stored, write_tensors
from cafm.models.load import generator_description
from cafm.models.pipelines import INDEX, SAFE, WEIGHTS, fetch_part, read_json
from cafm.utils.errors import UsageError, import_extra, require
from cafm.utils.files import copy_file, move_over, remove_partial_files, scratch_folder
from cafm.utils.owned_files import WrittenFiles

GENERATED = ("transformer/config.json", "scheduler/scheduler_config.json", INDEX)


def export_pipeline(stored: Stored, out: Path | None, overwrite: bool) -> tuple[Path, str]:
    """Returns the folder, and a sentence on how to use it."""
    network, codec, conditioner, sampling = _checked_parts(stored)
    require(out or stored.path.is_file(), f"{stored.path} is a pipeline already. Give --out to copy it.")
    default = (stored.path.parent / "export" / "diffusers").resolve()
    out = out.resolve() if out else default
    sources = {
        "vae": fetch_part(codec.model, codec.subfolder or ""),
        "text_encoder": fetch_part(conditioner.model, conditioner.subfolders[0]),
        "tokenizer": fetch_part(conditioner.model, conditioner.subfolders[1]),
    }
    copies = {
        f"{part}/{file.name}": file
        for part, source in sources.items()
        for file in sorted(source.iterdir())
        if file.is_file() and file.suffix in SAFE
    }
    origins: dict[str, Path | None] = {**copies, f"transformer/{WEIGHTS}": stored.files[0]}
    origins |= dict.fromkeys(name for name in GENERATED if name not in origins)
    _require_apart(out, [stored.path, *sources.values()])
    # cafm 0.1.0 kept no list, so its exports are known only in their default place.
    written = WrittenFiles(out, "export", origins, looks_ours=lambda _: out == default)
    _require_replaceable(written, origins, overwrite)

    remove_partial_files(out.parent, recursive=False)
    with scratch_folder(out) as scratch:
        for name, file in copies.items():
            copy_file(file, scratch / name)
        write_tensors(scratch / "transformer" / WEIGHTS, stored.tensors, {"format": "pt"})
        _write_configuration(scratch, network, codec, getattr(sampling.sampler, "shift", 1.0))
        _move_into_place(scratch, written, origins)

    stride = 2 ** (len(read_json(out / "vae" / "config.json")["block_out_channels"]) - 1)
    height, width = (stride * side for side in network._spec.arguments["shape"][1:])
    options = f"height={height}, width={width}, guidance_scale={max(sampling.guidance - 1, 0):g}"
    options += f", max_sequence_length={conditioner.length}" * (conditioner.length != 512)
    return out, (
        f"Use ZImagePipeline.from_pretrained({str(out)!r})(PROMPT, {options}).\n"
        "Its guidance_scale is cafm's --guidance less 1."
    )


def _require_apart(out: Path, sources: list[Path]) -> None:
    require(not out.is_file(), f"{out} is a file, but a pipeline is a folder. Give another --out.")
    require(
        not any(path.resolve().is_relative_to(out) for path in sources),
        f"{out} holds parts of the model itself. Give another --out.",
    )


def _require_replaceable(written: WrittenFiles, names: Iterable[str], overwrite: bool) -> None:
    out = written.folder
    if any(out.glob("[!.]*")):
        require(written.checksums, f"{out} is not empty, and is no export of cafm's. Give another --out.")
        require(overwrite, f"{out} exists. Give another --out, or --overwrite.")
        written.require_replaceable(names, "an export")


def _move_into_place(scratch: Path, written: WrittenFiles, origins: dict[str, Path | None]) -> None:
    """Replace an earlier export's files, and leave all others. `origins` are the files' sources, by name."""
    out = written.folder
    written.expect({name: scratch / name for name in origins})
    # The index makes the folder a pipeline, so it is away while old and new parts are mixed.
    if (out / INDEX).is_file() and not (out / INDEX).is_symlink():
        origins = origins | {INDEX: (out / INDEX).rename(scratch / "earlier index")}  # for its permissions
    for name in written.checksums.keys() - origins.keys():
        if written.is_ours(name):
            (out / name).unlink()
    for name in sorted(origins, key=lambda name: name == INDEX):
        (out / name).parent.mkdir(exist_ok=True)
        move_over(scratch / name, out / name, origins[name])


def _checked_parts(stored: Stored) -> tuple[Any, Any, Any, Any]:
    """Refuses a model that the pipeline would load without complaint and then compute wrongly."""
    description, card = generator_description(stored), stored.card
    if not (card and description and description["component"] == "ZImage"):
        found = description["component"] if description else "unknown"
        raise UsageError(f"The network in {stored.path} is {found}, but --format diffusers is for ZImage.")
    with torch.device("meta"):
        network = rebuild(description)
    codec, conditioner, sampling = (rebuild(card[part]) for part in ("codec", "conditioner", "sampling"))
    decoder = sampling.decoding(codec)
    needed = {"codec": "VAE", "conditioner": "Prompts", "interpolant": "Linear"}
    obstacles = {
        **{
            f"its {part} is {card[part]['component']}": card[part]["component"] != name
            for part, name in needed.items()
        },
        f"its patch is {network.patch}": network.patch != 2,
        f"its padding is {network.padding}": network.padding != 32,
        "it was trained to jump in a few steps": getattr(sampling.sampler, "discrete", False),
        "its VAE is scaled channel by channel": card["codec"]["component"] == "VAE"
        and any(isinstance(value, Sequence) for value in (decoder.scale, decoder.shift)),
        "its noise is scaled": sampling.noise_scale_for(card["shape"]) != 1,
    }
    found = " and ".join(reason for reason, present in obstacles.items() if present)
    require(not found, f"ZImagePipeline cannot run {stored.path}: {found}. Use `cafm sample`.")
    require_match(stored.path, stored.tensors, tensors_of(network), "a ZImage")
    return network, decoder, conditioner, sampling


def _write_configuration(folder: Path, network: Any, codec: Any, shift: float) -> None:
    diffusers = import_extra("diffusers", "text")
    with torch.device("meta"):
        diffusers.ZImageTransformer2DModel(**network.config).save_config(folder / "transformer")
    diffusers.FlowMatchEulerDiscreteScheduler(shift=shift).save_config(folder / "scheduler")
    vae = read_json(folder / "vae" / "config.json") | {
        "scaling_factor": codec.scale,
        "shift_factor": codec.shift,
        "latents_mean": None,
        "latents_std": None,
    }
    index = {
        "_class_name": "ZImagePipeline",
        "_diffusers_version": diffusers.__version__,
        "scheduler": ["diffusers", "FlowMatchEulerDiscreteScheduler"],
        "text_encoder": [
            "transformers",
            read_json(folder / "text_encoder" / "config.json")["architectures"][0],
        ],
        "tokenizer": [
            "transformers",
            read_json(folder / "tokenizer" / "tokenizer_config.json")["tokenizer_class"],
        ],
        "transformer": ["diffusers", "ZImageTransformer2DModel"],
        "vae": ["diffusers", "AutoencoderKL"],
    }
    for name, content in {"vae/config.json": vae, INDEX: index}.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
