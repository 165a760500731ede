"""Unconditional diffusion models of pixels: a `UNet2DModel` in a DDPM or DDIM pipeline."""

import re
from typing import Any

from tensordict import TensorDict
from torch import Tensor

import cafm
from cafm.components.pipelines.family import DiffusersFamily
from cafm.components.pipelines.network import DiffusersNetwork
from cafm.components.pipelines.schedule import level_at
from cafm.core.contracts.family import Pipeline
from cafm.core.contracts.flow import Output, Prediction
from cafm.core.stored import StoredModel

# The attention layers of files from 2022, such as google/ddpm-cifar10-32.
OLD_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}


@cafm.register("network")
class UNet2D(DiffusersNetwork):
    """diffusers' `UNet2DModel`, which takes no condition.

    config: the content of its `config.json`.
    levels: the number of noise levels that it was trained on.
    """

    architecture = "UNet2DModel"
    blocks = ("ResnetBlock2D", "Attention")
    last_layer = "conv_out"
    extra = "latents"

    def __init__(
        self,
        shape: tuple[int, ...],
        output: Output = "field",
        config: dict[str, Any] | None = None,
        prediction: Prediction = "noise",
        levels: int = 1000,
    ) -> None:
        super().__init__(shape, output, config)
        self.prediction, self.levels = prediction, levels

    def adapt(self) -> None:
        self.patch = 2 ** (len(self.model.config.block_out_channels) - 1)

    def predict(self, x: Tensor, t: Tensor, condition: TensorDict) -> Tensor:
        return self.model(x, level_at(t, self.levels)).sample


@cafm.register("family")
class DDIMFamily(DiffusersFamily):
    """A `DDIMPipeline`, as a folder or a name on the Hugging Face Hub."""

    network = "UNet2D"
    pipeline = "DDIMPipeline"
    subfolder = "unet"
    is_flow = False

    def rename(self, name: str) -> str:
        old = rf"(?<=\d\.)({'|'.join(OLD_NAMES)})(?=\.(weight|bias)$)"
        return super().rename(re.sub(old, lambda found: OLD_NAMES[found[1]], name))

    def scheduler_kind(self, config: dict[str, Any]) -> str:
        return "DDIMScheduler"  # as DDIMPipeline, which converts any other

    def unsupported(self, pipeline: Pipeline, config: dict[str, Any]) -> dict[str, Any]:
        return {
            "its UNet has no sinusoidal embedding of the time": config["time_embedding_type"] != "positional",
            "its UNet takes classes": config["num_class_embeds"] or config["class_embed_type"],
            "its UNet has other output than input channels": config["out_channels"] != config["in_channels"],
            "its UNet has skip blocks": any("Skip" in block for block in config["up_block_types"]),
            "its UNet states no sample_size": not config["sample_size"],
        }

    def other_parts(self, model: StoredModel) -> tuple[dict[str, Any], dict[str, Any]]:
        index, copies = super().other_parts(model)
        return index | {"_class_name": DDIMFamily.pipeline}, copies

    def resized(self, model: StoredModel) -> dict[str, Any]:
        _, height, width = model.arguments["shape"]
        return {"sample_size": height if height == width else [height, width]}


@cafm.register("family")
class DDPMFamily(DDIMFamily):
    """A `DDPMPipeline`, such as google/ddpm-cifar10-32. It is sampled and exported with DDIM."""

    pipeline = "DDPMPipeline"
