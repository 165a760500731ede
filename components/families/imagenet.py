"""What the families of SiT and JiT share: class-conditional transformers that were released for ImageNet."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import cafm
from cafm.core.contracts.family import Checkpoint
from cafm.core.contracts.options import SamplerOptions
from cafm.core.registry import spec_for, written
from cafm.core.stored import StoredModel, make_card
from cafm.utils.errors import require
from cafm.utils.imagenet import imagenet_synsets

WRAPPER = "net."  # JiT's trainer saves a denoiser, which holds the network under this name


def unwrapped(checkpoint: Checkpoint) -> Checkpoint:
    """Remove the prefix of JiT's trainer from the tensors' names."""
    tensors = {name.removeprefix(WRAPPER): tensor for name, tensor in checkpoint.tensors.items()}
    return replace(checkpoint, tensors=tensors)


def sizes_in(tensors: Mapping[str, Tensor], patch_weight: Tensor) -> dict[str, Any]:
    """Return the arguments that the tensors' shapes reveal. Public checkpoints are for square images."""
    _, channels, patch, _ = patch_weight.shape
    _, tokens, width = tensors["pos_embed"].shape
    side = math.isqrt(tokens) * patch
    return {
        "shape": (channels, side, side),
        "classes": len(tensors["y_embedder.embedding_table.weight"]) - 1,
        "output": "field" if "final_layer.linear.weight" in tensors else "scalar",
        "patch": patch,
        "width": width,
        "depth": 1 + max(int(name.split(".")[1]) for name in tensors if name.startswith("blocks.")),
    }


def as_model(
    checkpoint: Checkpoint,
    network: str,
    arguments: dict[str, Any],
    interpolant: str | None,
    noise_scale: float | None,
) -> StoredModel:
    """Describe a checkpoint. `interpolant` and `noise_scale` are None where its file does not state them."""
    trainers_name = checkpoint.arguments.get("model")
    require(
        not isinstance(trainers_name, str) or trainers_name.startswith(network),
        f"{checkpoint.path} has the tensors of a {network}, but its trainer calls it {trainers_name}, which may "
        "compute something else. If it does not, save its state dict alone.",
    )
    shape, classes = arguments["shape"], arguments["classes"]
    sampling = cafm.make("Sampling", protocol=network.lower(), noise_scale=noise_scale)
    codec = "VAE" if shape[0] == 4 else "Pixels"  # Stable Diffusion's latents have four channels
    class_names = imagenet_synsets() if classes == 1000 else ()
    card = make_card(
        shape,
        network=spec_for(network, **arguments),
        interpolant=cafm.make(interpolant or "Linear"),
        codec=cafm.make(codec),
        conditioner=cafm.make("Labels", classes=classes, class_names=class_names),
        sampling=sampling.replace(noise_scale=sampling.noise_scale_for(shape)),
    )
    stated = {"interpolant": interpolant, "sampling": noise_scale, "codec": None, "conditioner": None}
    assumed = [part for part, value in stated.items() if value is None]
    return StoredModel(checkpoint.path, checkpoint.tensors, card, assumed=assumed)


def path_of(model: StoredModel) -> str:
    """Return the name of a model's interpolant, with the arguments if they are not the defaults."""
    interpolant = model.build("interpolant")
    name = type(interpolant).__name__
    is_standard = name in ("Linear", "GVP", "VP") and written(interpolant) == written(cafm.make(name))
    return name if is_standard else written(interpolant)


def obstacles(model: StoredModel, norm: str, prediction: str, paths: tuple[str, ...]) -> dict[str, Any]:
    """Return, for `refuse_export`, why code that assumes these settings might compute the model wrongly."""
    arguments = model.arguments
    jumps = arguments.get("target_time") or SamplerOptions(model.build("sampling").sampler).discrete
    return {
        f"it uses the norm {arguments.get('norm')}": arguments.get("norm") not in (None, norm),
        f"it predicts {arguments['prediction']}": arguments["prediction"] != prediction,
        "it was trained to jump in a few steps": jumps,
        f"its interpolant is {path_of(model)}": path_of(model) not in paths,
        "its images are not square": arguments["shape"][1] != arguments["shape"][2],
    }


def float_copies(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copy tensors as float32. torch.save would write the whole storage of one that views a mapped file."""
    return {name: tensor.to(torch.float32, copy=True) for name, tensor in tensors.items()}


def adaptation(model: StoredModel, differences: dict[str, Any]) -> str | None:
    """Say what to change in a project's scripts for a model unlike its published ones, or return None.

    `differences` maps each description of a difference to whether it holds.
    """
    if not any(differences.values()):
        return None
    differences |= {
        f"the path {path_of(model)}": path_of(model) != "Linear",
        f"noise scale {model.noise_scale:g}": model.noise_scale != 1,
    }
    listed = ", ".join(difference for difference, holds in differences.items() if holds)
    return f"{model.network}'s scripts know only its published models, so adapt them to this one: {listed}."


def describe_vae(vae: Any) -> str:
    """Name a VAE and its scaling in a message."""
    return f"the VAE {vae.model} with scale {vae.scale} and shift {vae.shift}"
