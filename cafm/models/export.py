"""Writes what a family makes of a model, and replaces nothing but an earlier export."""

import json
from pathlib import Path
from typing import Any

import torch

from cafm.core.contracts.family import FileExport, PipelineExport
from cafm.core.contracts.options import FamilyOptions
from cafm.core.stored import StoredModel
from cafm.models.export_lora import export_lora
from cafm.models.families import LORA, export_family
from cafm.models.files import write_tensors
from cafm.models.lora import merged
from cafm.models.pipelines import INDEX, SAFE, WEIGHTS
from cafm.models.torch_files import is_export, mark_as_export
from cafm.utils.errors import require
from cafm.utils.files import copy_file, move_over, remove_partial_files, replacing, scratch_folder
from cafm.utils.owned_files import WrittenFiles


def export(
    model: StoredModel, format: str, out: Path | None, overwrite: bool, **options: Any
) -> tuple[Path, str]:
    """Write `model` in `format`, and return its path with a sentence on how to use it.

    `options` go to the family's constructor.
    """
    model.require_generator()
    if format == LORA:
        require(not options, f"--format {LORA} takes no further options.")
        return export_lora(model, out, overwrite)
    family, model = export_family(model, format, options), merged(model)
    result = family.export(model)
    if isinstance(result, FileExport):
        path = _write_file(model, result, out, overwrite)
    else:
        path = _write_pipeline(model, result, FamilyOptions(family).subfolder, out, overwrite)
    return path, result.usage(path)


def _write_file(model: StoredModel, result: FileExport, out: Path | None, overwrite: bool) -> Path:
    """Write a PyTorch file, and return its path."""
    default = model.path.parent / "export" / result.name
    out = out or default
    if out.is_dir() or not out.suffix:
        out /= result.name
    require(out.suffix != ".safetensors", f"{model.network} loads PyTorch files. Name it like {result.name}.")
    if out.exists():
        require(not out.samefile(model.path), f"{out} is the model itself. Give another --out.")
        require(not any(map(out.samefile, model.files)), f"{out} is the model's base. Give another --out.")
        require(
            is_export(out, in_default_place=out.resolve() == default.resolve()),
            f"{out} exists, and is no export of cafm's. Move it away, or give another --out.",
        )
        require(overwrite, f"{out} exists. Give another --out, or --overwrite.")
    remove_partial_files(out.parent, recursive=False)
    with replacing(out, model.path) as partial:
        try:
            with partial.open("wb") as file:
                torch.save(mark_as_export(result.content, result.arguments), file)
        except RuntimeError as error:  # after a failed write, torch fails again as it closes the archive
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise
    return out


def _write_pipeline(
    model: StoredModel, result: PipelineExport, subfolder: str, out: Path | None, overwrite: bool
) -> Path:
    """Write a diffusers pipeline, and return its folder."""
    require(out or model.path.is_file(), f"{model.path} is a pipeline already. Give --out to copy it.")
    default = (model.path.parent / "export" / "diffusers").resolve()
    out = out.resolve() if out else default
    require(not out.is_file(), f"{out} is a file, but a pipeline is a folder. Give another --out.")
    parts = (model.path, *model.files, *result.copies.values())  # the files include a LoRA model's base
    require(
        not any(path.resolve().is_relative_to(out) for path in parts),
        f"{out} holds parts of the model itself. Give another --out.",
    )
    copies = {
        f"{part}/{file.name}": file
        for part, source in result.copies.items()
        for file in sorted(source.iterdir())
        if file.is_file() and file.suffix in SAFE
    }
    weights = f"{subfolder}/{WEIGHTS}"
    origins: dict[str, Path | None] = {**dict.fromkeys(result.configs), **copies, weights: model.files[0]}
    # cafm 0.1.0 kept no list, so its exports are known only in their default place.
    written = WrittenFiles(out, "export", origins, looks_ours=lambda _: out == default)
    if any(out.glob("[!.]*")):
        require(written.checksums, f"{out} is not empty, and is no export of cafm's. Give another --out.")
        require(overwrite, f"{out} exists. Give another --out, or --overwrite.")
        written.require_replaceable(origins, "an export")

    remove_partial_files(out.parent, recursive=False)
    with scratch_folder(out) as scratch:
        for name, file in copies.items():
            copy_file(file, scratch / name)
        write_tensors(scratch / weights, result.tensors or model.tensors, {"format": "pt"})
        for name, content in result.configs.items():
            (scratch / name).parent.mkdir(exist_ok=True)
            (scratch / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
        _move_into_place(scratch, written, origins)
    return out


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
