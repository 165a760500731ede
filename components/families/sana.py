"""Sana and Sana 1.5 (Xie et al., 2024)."""

import inspect
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

import cafm
from cafm.components.codecs import VAE
from cafm.components.pipelines.network import TextToImage
from cafm.components.pipelines.text_family import Features, TextToImageFamily
from cafm.core.contracts.family import Pipeline
from cafm.core.stored import StoredModel


@cafm.register("network")
class Sana(TextToImage):
    """diffusers' `SanaTransformer2DModel`. `config` is the content of its `config.json`."""

    architecture = "SanaTransformer2DModel"
    blocks = ("SanaTransformerBlock",)

    def adapt(self) -> None:
        self.patch, layer = self.model.config.patch_size, self.model.patch_embed
        if layer.pos_embed is not None:
            # This table is in no state dict, so nothing would fill it later. The layer computes it anew
            # for any size other than its own, and then needs only its width.
            width = layer.pos_embed.shape[-1]
            del layer.pos_embed
            layer.pos_embed, layer.height = torch.empty(0, width, device="cpu"), None

    @classmethod
    def widths(cls, config: Any) -> tuple[int, int]:
        return config["caption_channels"], 0

    def predict(self, x: Tensor, t: Tensor, condition: TensorDict) -> Tensor:
        timestep = 1000 * t * self.model.config.timestep_scale
        return self.model(x, condition["text"], timestep, encoder_attention_mask=condition["mask"]).sample


@cafm.register("codec")
class SanaAutoencoder(VAE):
    """Sana's deep compression autoencoder, whose latents are not random. The parameters are those of `VAE`."""

    autoencoder = "AutoencoderDC"

    def _stated_scaling(self) -> dict[str, Any]:
        return {"scale": self._config["scaling_factor"], "shift": 0.0}

    def _stated_geometry(self) -> tuple[int, int]:
        return self._config["latent_channels"], 2 ** (len(self._config["encoder_block_out_channels"]) - 1)

    def _moments(self, images: Tensor) -> tuple[Tensor, Tensor]:
        latents = self._network.encode(images.expand(-1, 3, -1, -1)).latent
        return latents, torch.zeros_like(latents)


@cafm.register("family")
class SanaFamily(TextToImageFamily):
    """A `SanaPipeline`."""

    network = "Sana"
    pipeline = "SanaPipeline"
    codec = "SanaAutoencoder"
    steps = 20
    patch = 1
    length = 300
    masks_text = True

    def unsupported(self, pipeline: Pipeline, config: dict[str, Any]) -> dict[str, Any]:
        return {"it is distilled for a few steps, as Sana-Sprint is": config["guidance_embeds"]}

    def encode(self, pipeline: Any, prompts: list[str], settings: Any, device: torch.device) -> Features:
        # By default, the pipeline puts an instruction for its language model before each prompt.
        instruction = inspect.signature(pipeline.__call__).parameters["complex_human_instruction"].default
        options = {"max_sequence_length": settings.length, "complex_human_instruction": instruction}
        return Features(*pipeline.encode_prompt(prompts, False, device=device, **options)[:2])

    def encode_empty(self, pipeline: Any, settings: Any, device: torch.device) -> Features:
        return Features(*pipeline.encode_prompt([""], device=device, max_sequence_length=settings.length)[2:])

    def call_options(self, model: StoredModel, network: Any) -> dict[str, Any]:
        return super().call_options(model, network) | {"use_resolution_binning": False}
