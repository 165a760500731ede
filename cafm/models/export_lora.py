"""Writes a LoRA model's adapters as the folder that a diffusers pipeline's `load_lora_weights` reads."""

from dataclasses import replace
from pathlib import Path

from cafm.core.contracts.options import FamilyOptions
from cafm.core.stored import StoredModel
from cafm.models.adapters import BASE_MARK, DOWN, UP
from cafm.models.families import LORA, families
from cafm.models.files import write_tensors
from cafm.models.lora import read_base
from cafm.utils.errors import import_extra, require
from cafm.utils.files import move_over, remove_partial_files, scratch_folder
from cafm.utils.owned_files import WrittenFiles

FILE = "pytorch_lora_weights.safetensors"


def export_lora(model: StoredModel, out: Path | None, overwrite: bool) -> tuple[Path, str]:
    """Write the adapters, and return their folder with a sentence on how to use them."""
    require(model.lora, f"{model.path} holds no adapters. They come from a run with LORA, such as LORA=16.")
    fitting = [family for c in families() if (family := c.build()).network == model.network]
    whole = sorted({format for family in fitting if (format := FamilyOptions(family).format)})
    instead = f"Use --format {' or '.join(whole)}, which adds them to the weights." if whole else ""
    family = next((family for family in fitting if FamilyOptions(family).pipeline), None)
    require(family, f"No diffusers pipeline runs a {model.network}, so none can load its adapters. {instead}")
    options = FamilyOptions(family)
    assert options.pipeline and options.export
    pipeline = getattr(import_extra("diffusers", "lora"), options.pipeline)
    require(hasattr(pipeline, "load_lora_weights"), f"{options.pipeline} cannot load adapters. {instead}")
    adapters = {name: tensor for name, tensor in model.tensors.items() if name.endswith((DOWN, UP))}
    others = model.tensors.keys() - {*adapters, BASE_MARK}
    require(
        not others, f"{model.path} has also trained {min(others, default='')}, which is no adapter. {instead}"
    )

    base = read_base(model)
    # What a whole export refuses, the pipeline would compute wrongly with adapters too.
    usage = options.export(replace(model, tensors=base.tensors)).usage
    prefix = options.rename("") if options.rename else ""
    tensors = {f"{options.subfolder}.{name.removeprefix(prefix)}": t for name, t in adapters.items()}
    out = (out or model.path.parent / "export" / LORA).resolve()
    require(
        not out.is_file() and out.suffix != ".safetensors", f"The adapters go into a folder, unlike {out}."
    )
    written = WrittenFiles(out, LORA, [FILE], looks_ours=lambda _: False)
    written.require_replaceable([FILE], "an export")
    require(
        overwrite or not (out / FILE).exists(), f"{out / FILE} exists. Give another --out, or --overwrite."
    )
    remove_partial_files(out.parent, recursive=False)
    with scratch_folder(out) as scratch:
        write_tensors(scratch / FILE, tensors, {"format": "pt"})
        written.expect({FILE: scratch / FILE})
        move_over(scratch / FILE, out / FILE, model.path)

    loading = f"Call its load_lora_weights({str(out)!r}) before you draw with it."
    if base.family:
        return out, f"{usage(base.path)}\n{loading}"
    first = (
        f"The base is no pipeline yet: run `cafm export {base.path} --format {options.format} --out BASE`."
    )
    return out, f"{first}\n{usage(Path('BASE'))}\n{loading}"
