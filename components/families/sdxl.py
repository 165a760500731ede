"""Stable Diffusion XL (Podell et al., 2023)."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

import cafm
from cafm.components.pipelines.network import TextToImage
from cafm.components.pipelines.schedule import level_at
from cafm.components.pipelines.text_family import Features, TextToImageFamily
from cafm.core.contracts.family import Pipeline
from cafm.core.contracts.flow import Output, Prediction

SIZE_VALUES = 6  # the original size, the corner of the crop, and the size to draw


@cafm.register("network")
class SDXL(TextToImage):
    """The `UNet2DConditionModel` of Stable Diffusion XL. It is told that each image is uncropped and at full size.

    config: the content of its `config.json`.
    levels: the number of noise levels that it was trained on.
    stride: the pixels along one side of a latent.
    """

    architecture = "UNet2DConditionModel"
    blocks = ("ResnetBlock2D", "BasicTransformerBlock")
    last_layer = "conv_out"

    def __init__(
        self,
        shape: tuple[int, ...],
        config: dict[str, Any],
        output: Output = "field",
        prediction: Prediction = "noise",
        levels: int = 1000,
        stride: int = 8,
    ) -> None:
        super().__init__(shape, output, config)
        self.prediction, self.levels, self.stride = prediction, levels, stride

    @classmethod
    def widths(cls, config: Any) -> tuple[int, int]:
        sizes = SIZE_VALUES * config["addition_time_embed_dim"]
        return config["cross_attention_dim"], config["projection_class_embeddings_input_dim"] - sizes

    def predict(self, x: Tensor, t: Tensor, condition: TensorDict) -> Tensor:
        height, width = (self.stride * side for side in x.shape[2:])
        sizes = torch.stack(
            [torch.full_like(t, value) for value in (height, width, 0, 0, height, width)], dim=1
        )
        added = {"text_embeds": condition["pooled"], "time_ids": sizes}
        return self.model(x, level_at(t, self.levels), condition["text"], added_cond_kwargs=added).sample


@cafm.register("family")
class SDXLFamily(TextToImageFamily):
    """A `StableDiffusionXLPipeline`, with its own noise schedule and scheduler."""

    network = "SDXL"
    pipeline = "StableDiffusionXLPipeline"
    subfolder = "unet"
    is_flow = False
    length = 77
    text_options = ("force_zeros_for_empty_prompt",)

    def unsupported(self, pipeline: Pipeline, config: dict[str, Any]) -> dict[str, Any]:
        return {
            "it is distilled for a few steps, as LCM is": config["time_cond_proj_dim"],
            "its UNet takes an image as well": config["in_channels"] != config["out_channels"],
            "its UNet is not told the image's size": config["addition_embed_type"] != "text_time",
        }

    def arguments(self, pipeline: Pipeline) -> dict[str, Any]:
        return {"stride": 2 ** (len(pipeline.config("vae/config.json")["block_out_channels"]) - 1)}

    def encode(self, pipeline: Any, prompts: list[str], settings: Any, device: torch.device) -> Features:
        text, _, pooled, _ = pipeline.encode_prompt(prompts, device=device, do_classifier_free_guidance=False)
        return Features(text, pooled=pooled)

    def encode_empty(self, pipeline: Any, settings: Any, device: torch.device) -> Features:
        _, text, _, pooled = pipeline.encode_prompt([""], device=device)  # zeros, if the pipeline says so
        return Features(text, pooled=pooled)
