"""JiT's checkpoints: its trainer's files, and those of the CAFM authors."""

import math
import shlex
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

import cafm
from cafm.components.families import imagenet
from cafm.components.networks.jit import CONTEXT_START, HEADS, SIZES
from cafm.core.contracts.family import Checkpoint, FileExport, SamplingProtocol
from cafm.core.generator import FLOOR
from cafm.core.stored import StoredModel
from cafm.utils.errors import require

FILE = "checkpoint-last.pth"


@cafm.register("family")
class JiTFamily:
    """JiT's `checkpoint-last.pth`. It adds the protocol 'jit' and `cafm export --format jit`."""

    network = "JiT"
    format = "jit"
    protocols: ClassVar = {
        "jit": SamplingProtocol(interval=(0.0, 0.9), labels="sorted", gpu_precision="bf16", noise_side=256)
    }

    def read(self, checkpoint: Checkpoint) -> StoredModel | None:
        checkpoint = imagenet.unwrapped(checkpoint)
        if "x_embedder.proj1.weight" not in checkpoint.tensors:
            return None
        given, file = checkpoint.arguments, checkpoint.path
        scale, floor = given.get("noise_scale"), given.get("t_eps", FLOOR)
        require(
            floor == FLOOR,
            f"{file} was trained with t_eps = {floor}, but cafm computes JiT's velocity with {FLOOR}. "
            "To accept that difference, remove t_eps from the file's args.",
        )
        require(
            scale is None or (isinstance(scale, int | float) and 0 < scale < math.inf),
            f"{file} gives its noise_scale as {scale!r}, where cafm needs a positive number.",
        )
        for name in ("prediction", "pred_type", "prediction_type"):  # JiT's own trainer has none of these
            require(
                given.get(name) in (None, "x", "x0", "data", "sample"),
                f"{file} was trained with {name} = {given.get(name)!r}, but JiT predicts the clean image. "
                "cafm cannot compute it.",
            )
        arguments = _sizes(checkpoint.tensors) | {"prediction": "data"}
        interpolant = "Linear" if given else None  # only a trainer's file vouches for the path
        return imagenet.as_model(checkpoint, "JiT", arguments, interpolant, float(scale) if scale else None)

    def export(self, model: StoredModel) -> FileExport:
        model.refuse_export("JiT's code", imagenet.obstacles(model, "rms", "data", ("Linear",)))
        model.meta_network(context_start=0)  # no tensor's shape depends on it
        state = {
            imagenet.WRAPPER + name: tensor for name, tensor in imagenet.float_copies(model.tensors).items()
        }
        content = dict.fromkeys(("model", "model_ema1", "model_ema2"), state)  # one copy on disk
        arguments = {"model": "JiT", "noise_scale": model.noise_scale}
        return FileExport(FILE, content, arguments, partial(_usage, model))


def _sizes(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return JiT's arguments, as far as the tensors' shapes reveal them."""
    found = imagenet.sizes_in(tensors, tensors["x_embedder.proj1.weight"])
    dimensions = (found["depth"], found["width"], len(tensors["x_embedder.proj1.weight"]))
    return found | {
        "size": next((size for size, preset in SIZES.items() if preset == dimensions), None),
        "bottleneck": dimensions[2],
        "heads": found["width"] // len(tensors["blocks.0.attn.q_norm.weight"]),
        "context_tokens": tensors["in_context_posemb"].shape[1],
    }


def _usage(model: StoredModel, out: Path) -> str:
    """Say how JiT's script loads an export, or what must be changed in it."""
    sizes, start = _sizes(model.tensors), model.arguments.get("context_start")
    size, (channels, side, _) = sizes["size"], sizes["shape"]
    differences = {
        **{f"{name} {sizes[name]}": size is None for name in ("depth", "width", "bottleneck")},
        f"heads {sizes['heads']}": size is None or sizes["heads"] != HEADS[sizes["width"]],
        f"context_start {start}": start not in (None, size and CONTEXT_START[sizes["depth"]]),
        f"patch {sizes['patch']}": sizes["patch"] not in (16, 32),
        f"{sizes['context_tokens']} class tokens": sizes["context_tokens"] != 32,
        f"inputs of {channels}×{side}×{side}": channels != 3,
    }
    if (codec := model.stated("codec")) and codec["component"] == "VAE":
        differences[imagenet.describe_vae(model.build("codec"))] = True
    elif codec and codec["component"] != "Pixels":
        differences[f"the codec {codec['component']}"] = True
    renamed = "" if out.name == FILE else f" (and name the file {FILE})"
    return imagenet.adaptation(model, differences) or (
        f"Give JiT's main_jit.py: --resume {shlex.quote(str(out.parent))} --model JiT-{size}/{sizes['patch']} "
        f"--img_size {side} --class_num {sizes['classes']} --noise_scale {model.noise_scale}{renamed}"
    )
