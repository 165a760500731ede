"""SiT's checkpoints: its release, its trainer's files, and those of the CAFM authors."""

import logging
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from tensordict import TensorDict
from torch import Tensor

import cafm
from cafm.components.codecs import SD_VAES
from cafm.components.families import imagenet
from cafm.components.networks.sit import HEADS, SIZES
from cafm.core.contracts.family import Checkpoint, FileExport, SamplingProtocol
from cafm.core.registry import written
from cafm.core.stored import StoredModel
from cafm.models.families import verify
from cafm.utils.errors import UsageError, require
from cafm.utils.files import CachedDigest
from cafm.utils.randomness import derive_seed

PATHS = ("Linear", "GVP", "VP")
READOUT = ("final_layer.linear.weight", "final_layer.linear.bias")
# Projects with the same tensors: how each differs, and the names under which it releases them.
LOOKALIKES = {
    "DiT": ("which predicts noise on a DDPM schedule of 1,000 steps", r"(?<![A-Za-z])DiT-(S|B|L|XL)-\d"),
    "AFM": ("whose networks jump in a few steps and read time in another way", r"^(b|m|l|xl)2_.*\dnfe"),
}
logger = logging.getLogger(__name__)


@cafm.register("family")
@dataclass
class SiTFamily:
    """SiT's release and trainer files. It adds the protocol 'sit' and `cafm export --format sit`.

    unused_channels: double the output channels of an export, as the released weights do.
    """

    unused_channels: bool = False

    network = "SiT"
    format = "sit"
    protocols: ClassVar = {
        "sit": SamplingProtocol(
            "EulerMaruyama",
            250,
            channels=3,
            labels="random",
            rounding="half_up",
            gpu_precision="tf32",
            decoders={SD_VAES[0]: SD_VAES[1]},  # they share their encoder
        )
    }

    def read(self, checkpoint: Checkpoint) -> StoredModel | None:
        checkpoint = imagenet.unwrapped(checkpoint)
        if "x_embedder.proj.weight" not in checkpoint.tensors:
            return None
        arguments, file = _sizes(checkpoint.tensors), checkpoint.path
        _refuse_lookalikes(checkpoint)
        path = checkpoint.arguments.get("path_type")
        prediction = checkpoint.arguments.get("prediction", "velocity")
        require(
            path in (None, *PATHS),
            f"{file} was trained on the path {path!r}, but SiT's trainer has {', '.join(PATHS)}. "
            "It comes from another project, and cafm cannot compute it.",
        )
        require(
            prediction == "velocity" or (prediction, path) == ("noise", "VP"),
            f"{file} has the prediction {prediction!r} on the path {path or 'Linear'}. cafm computes SiT's "
            "velocity predictions, and its noise predictions on VP: on other paths they give no velocity at t = 1.",
        )
        if prediction == "noise":  # our SiT negates its output, as a velocity in reversed time needs
            checkpoint = replace(checkpoint, tensors=negated(checkpoint.tensors))
        arguments["prediction"] = prediction
        return imagenet.as_model(checkpoint, "SiT", arguments, path, noise_scale=1.0 if path else None)

    def verify(self, model: StoredModel, interpolant: str, remedy: str, **network_arguments: Any) -> None:
        """Test the velocity at t = 1, where the input is pure noise and the best prediction is known.

        On the linear path it is x − E[data], which follows x with slope 1. On GVP and VP it does not depend
        on x. A network that predicts noise, or whose time runs the other way, gives a negative slope.
        """
        try:
            network: Any = model.meta_network(**network_arguments)
        except UsageError:  # loading reports it, unless the run supplies what is missing
            return
        if network.prediction != "velocity":
            return
        # The test takes seconds for a large network, and a study reads its INIT once for each run.
        name = f"slope-{derive_seed(type(self).__name__, written(network))}"
        cached = CachedDigest(name, model.files)
        slope = float(cached.read() or cached.write(f"{_slope_at_pure_noise(network, model):.3f}"))
        require(
            slope > -0.25,
            f"{model.path} has SiT's tensors, but its output for pure noise is no velocity of SiT's. It may be "
            "a model of DiT, which cafm cannot compute. For REPA, or a SiT that predicts noise, give its "
            "trainer's file.",
        )
        require(
            interpolant not in ("GVP", "VP") or slope < 0.5,
            f"{model.path} behaves like a model of the Linear path, not of {interpolant}. {remedy}",
        )
        if interpolant == "Linear" and slope < 0.5:
            logger.warning(
                f"{model.path} does not say how it was trained, and does not behave like a trained SiT on the "
                f"Linear path. If its path is GVP or VP: {remedy}"
            )

    def export(self, model: StoredModel) -> FileExport:
        scaled = {"its noise is scaled": model.noise_scale != 1}
        model.refuse_export("SiT's code", imagenet.obstacles(model, "layer", "velocity", PATHS) | scaled)
        model.meta_network(heads=1)  # no tensor's shape depends on the heads
        verify(model, "Linear", "Give that path to SiT's scripts.")
        tensors, channels = imagenet.float_copies(model.tensors), model.arguments["shape"][0]
        # SiT's scripts expect C output channels from a custom checkpoint, but 2C from the released one.
        kept = 2 * channels if self.unused_channels else channels
        for name in READOUT:
            rows = tensors[name].unflatten(0, (model.arguments["patch"] ** 2, -1))
            tensors[name] = torch.cat([rows, torch.zeros_like(rows)], dim=1)[:, :kept].flatten(0, 1).clone()
        path = {"path_type": imagenet.path_of(model)} if model.stated("interpolant") else {}
        return FileExport("sit.pt", tensors, {"model": "SiT", **path}, partial(self._usage, model))

    def _usage(self, model: StoredModel, out: Path) -> str:
        """Say how SiT's scripts load an export, or what must be changed in them."""
        seen, heads, path = _sizes(model.tensors), model.arguments.get("heads"), imagenet.path_of(model)
        channels, side, _ = seen["shape"]
        differences = {
            **{f"{name} {seen[name]}": seen["size"] is None for name in ("depth", "width")},
            f"heads {heads}": heads not in (None, seen["size"] and HEADS[seen["width"]]),
            f"patch {seen['patch']}": seen["patch"] not in (2, 4, 8),
            f"inputs of {channels}×{side}×{side}": channels != 4 or side not in (32, 64),
        }
        if (codec := model.stated("codec")) and codec["component"] == "VAE":
            vae = model.build("codec")
            differences[imagenet.describe_vae(vae)] = vae.signature() != cafm.make("VAE").signature()
        else:
            differences["no VAE"] = bool(codec)
        if adaptation := imagenet.adaptation(model, differences):
            return adaptation
        if self.unused_channels:
            return f"Like the released weights, it loads into a SiT built with learn_sigma=True. Its path is {path}."
        return (
            f"Give SiT's sample.py or sample_ddp.py: --ckpt {shlex.quote(str(out))} "
            f"--model SiT-{seen['size']}/{seen['patch']} --image-size {8 * side} --num-classes {seen['classes']} "
            f"--path-type {path}"
        )


def negated(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the weights of a SiT whose output has the other sign."""
    return {name: -tensor if name in READOUT else tensor for name, tensor in tensors.items()}


def _sizes(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return SiT's arguments, as far as the tensors' shapes reveal them."""
    found = imagenet.sizes_in(tensors, tensors["x_embedder.proj.weight"])
    size = next((size for size, preset in SIZES.items() if preset == (found["depth"], found["width"])), None)
    doubled = len(tensors.get(READOUT[0], ())) == 2 * found["patch"] ** 2 * found["shape"][0]
    return found | {"size": size, "unused_channels": doubled}


def _refuse_lookalikes(checkpoint: Checkpoint) -> None:
    """Refuse another project's model that has SiT's tensors, going by its layers, its args and its name."""
    modules, file = {name.partition(".")[0] for name in checkpoint.tensors}, checkpoint.path
    signs = {
        "DiT": str(checkpoint.arguments.get("model")).startswith("DiT"),
        "AFM": "t_tgt_embedder" in modules or not modules & {"t_embedder", "dis_embed"},
    }
    # A file's name is only a hint, and counts for nothing if SiT's trainer has stated a path.
    names = () if checkpoint.arguments.get("path_type") else (file.name, checkpoint.saved_as)
    for project, (difference, pattern) in LOOKALIKES.items():
        if signs[project]:
            raise UsageError(
                f"{file} is no SiT but a model of {project}, {difference}. cafm cannot compute it."
            )
        if name := next((name for name in names if re.search(pattern, name)), None):
            raise UsageError(
                f"{file} was saved as {name}, like a model of {project}, {difference}. cafm cannot compute "
                "that. If it is a SiT after all, save its state dict under another name."
            )


@torch.no_grad()
def _slope_at_pure_noise(network: Any, model: StoredModel) -> float:
    """Measure the velocity's slope against x. It is 0 if the two are hardly related, as with random weights."""
    network.load_state_dict({name: tensor.float() for name, tensor in model.tensors.items()}, assign=True)
    x = torch.randn(2, *model.arguments["shape"], generator=torch.Generator().manual_seed(0))
    velocity = network(x, torch.ones(2), TensorDict(label=torch.zeros(2, dtype=torch.long), batch_size=[2]))
    step, change = (x[0] - x[1]).flatten(), (velocity[0] - velocity[1]).flatten()  # E[data] cancels
    related = torch.cosine_similarity(step, change, dim=0).abs() > 0.5
    return float(change @ step / (step @ step)) if related else 0.0
