"""Stable Diffusion 3 and 3.5 (Esser et al., 2024)."""

from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

import cafm
from cafm.components.pipelines.network import TextToImage
from cafm.components.pipelines.text_family import Features, TextToImageFamily
from cafm.utils.errors import require


@cafm.register("network")
class SD3(TextToImage):
    """diffusers' `SD3Transformer2DModel`. `config` is the content of its `config.json`."""

    architecture = "SD3Transformer2DModel"
    blocks = ("JointTransformerBlock",)

    def adapt(self) -> None:
        self.patch = self.model.config.patch_size
        if self.scalar:  # its forward pass arranges this many channels as an image
            self.model.out_channels = self.model.inner_dim // self.patch**2

    def predict(self, x: Tensor, t: Tensor, condition: TensorDict) -> Tensor:
        largest = self.model.config.pos_embed_max_size * self.patch
        require(max(x.shape[2:]) <= largest, f"This SD3 takes latents of at most {largest} × {largest}.")
        return self.model(x, condition["text"], condition["pooled"], 1000 * t).sample

    def initialize(self, name: str, tensor: Tensor) -> None:
        if name != "model.pos_embed.pos_embed":
            super().initialize(name, tensor)
            return
        layer, table = (
            self.model.pos_embed,
            import_module("diffusers.models.embeddings").get_2d_sincos_pos_embed,
        )
        tensor.copy_(
            table(tensor.shape[-1], layer.pos_embed_max_size, base_size=layer.base_size, output_type="pt")
        )


@cafm.register("family")
class SD3Family(TextToImageFamily):
    """A `StableDiffusion3Pipeline`, with or without its T5 encoder."""

    network = "SD3"
    pipeline = "StableDiffusion3Pipeline"
    steps = 28
    length = 256
    extra_tokens = 77  # CLIP's, which come before T5's

    def encode(self, pipeline: Any, prompts: list[str], settings: Any, device: torch.device) -> Features:
        # Without T5, the pipeline asks its transformer how wide the zeros in their place must be.
        vars(pipeline)["transformer"] = SimpleNamespace(
            config=SimpleNamespace(joint_attention_dim=settings.width)
        )
        text, _, pooled, _ = pipeline.encode_prompt(
            prompts,
            None,
            None,
            device,
            do_classifier_free_guidance=False,
            max_sequence_length=settings.length,
        )
        return Features(text, pooled=pooled)
