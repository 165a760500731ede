"""Writes a Z-Image model as a folder that diffusers' `ZImagePipeline` loads."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch

from cafm.errors import UsageError, import_extra, require
from cafm.registry import rebuild
from cafm.weights.files import Stored, write_tensors
from cafm.weights.load import generator_description
from cafm.weights.pipelines import INDEX, SAFE, WEIGHTS, fetch_part, read_json
from cafm.weights.tensors import require_match, tensors_of


def export_pipeline(stored: Stored, out: Path | None, overwrite: bool) -> tuple[Path, str]:
    """Returns the folder, and a sentence on how to use it."""
    network, codec, conditioner, sampling = _checked_parts(stored)
    require(out or stored.path.is_file(), f"{stored.path} is a pipeline already. Give --out to copy it.")
    out = (out or stored.path.parent / "export" / "diffusers").resolve()
    sources = {
        "vae": fetch_part(codec.model, codec.subfolder or ""),
        "text_encoder": fetch_part(conditioner.model, conditioner.subfolders[0]),
        "tokenizer": fetch_part(conditioner.model, conditioner.subfolders[1]),
    }
    _require_replaceable(out, overwrite, [stored.path, *sources.values()])

    partial = out.with_name(f".partial.{out.name}")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        for name, source in sources.items():
            (partial / name).mkdir(parents=True)
            for file in source.iterdir():
                if file.is_file() and file.suffix in SAFE:
                    shutil.copyfile(file, partial / name / file.name)
        write_tensors(partial / "transformer" / WEIGHTS, stored.tensors, {"format": "pt"})
        _write_configuration(partial, network, codec, getattr(sampling.sampler, "shift", 1.0))
        out.mkdir(exist_ok=True)
        # The index comes last, since it makes the folder a pipeline. Other files there stay.
        for part in sorted(partial.iterdir(), key=lambda path: path.name == INDEX):
            shutil.rmtree(out / part.name, ignore_errors=True)
            part.replace(out / part.name)
    finally:
        shutil.rmtree(partial, ignore_errors=True)

    stride = 2 ** (len(read_json(out / "vae" / "config.json")["block_out_channels"]) - 1)
    height, width = (stride * side for side in network._spec.arguments["shape"][1:])
    options = f"height={height}, width={width}, guidance_scale={max(sampling.guidance - 1, 0):g}"
    options += f", max_sequence_length={conditioner.length}" * (conditioner.length != 512)
    return out, (
        f"Use ZImagePipeline.from_pretrained({str(out)!r})(PROMPT, {options}).\n"
        "Its guidance_scale is cafm's --guidance less 1."
    )


def _require_replaceable(out: Path, overwrite: bool, sources: list[Path]) -> None:
    if out.exists() and (out.is_file() or any(out.iterdir())):
        require((out / INDEX).is_file(), f"{out} exists and is no pipeline. Give another --out.")
        require(overwrite, f"{out} exists. Give another --out, or --overwrite.")
        require(
            not any(path.resolve().is_relative_to(out) for path in sources),
            f"{out} holds parts of the model itself. Give another --out.",
        )


def _checked_parts(stored: Stored) -> tuple[Any, Any, Any, Any]:
    """Refuses a model that the pipeline would load without complaint and then compute wrongly."""
    description, card = generator_description(stored), stored.card
    if not (card and description and description["component"] == "ZImage"):
        found = description["component"] if description else "unknown"
        raise UsageError(f"The network in {stored.path} is {found}, but --format diffusers is for ZImage.")
    with torch.device("meta"):
        network = rebuild(description)
    codec, conditioner, sampling = (rebuild(card[part]) for part in ("codec", "conditioner", "sampling"))
    needed = {"codec": "VAE", "conditioner": "Prompts", "interpolant": "Linear"}
    obstacles = {
        **{
            f"its {part} is {card[part]['component']}": card[part]["component"] != name
            for part, name in needed.items()
        },
        f"its patch is {network.patch}": network.patch != 2,
        f"its padding is {network.padding}": network.padding != 32,
        "it was trained to jump in a few steps": getattr(sampling.sampler, "discrete", False),
        "its noise is scaled": sampling.noise_scale_for(card["shape"]) != 1,
    }
    found = " and ".join(reason for reason, present in obstacles.items() if present)
    require(not found, f"ZImagePipeline cannot run {stored.path}: {found}. Use `cafm sample`.")
    require_match(stored.path, stored.tensors, tensors_of(network), "a ZImage")
    return network, sampling.decoding(codec), conditioner, sampling


def _write_configuration(folder: Path, network: Any, codec: Any, shift: float) -> None:
    diffusers = import_extra("diffusers", "text")
    with torch.device("meta"):
        diffusers.ZImageTransformer2DModel(**network.config).save_config(folder / "transformer")
    diffusers.FlowMatchEulerDiscreteScheduler(shift=shift).save_config(folder / "scheduler")
    vae = read_json(folder / "vae" / "config.json") | {
        "scaling_factor": codec.scale,
        "shift_factor": codec.shift,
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
