"""FLUX.2 and FLUX.2 [klein] (Black Forest Labs, 2025)."""

from importlib import import_module
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.nn import functional

import cafm
from cafm.components.codecs import VAE
from cafm.components.families.flux import Flux
from cafm.components.pipelines.network import grid_positions
from cafm.components.pipelines.text_family import Features, TextToImageFamily
from cafm.core.contracts.family import Pipeline
from cafm.models.pipelines import INDEX


@cafm.register("network")
class Flux2(Flux):
    """diffusers' `Flux2Transformer2DModel`. Its parameters and its guidance are as for `Flux`."""

    architecture = "Flux2Transformer2DModel"
    blocks = ("Flux2TransformerBlock", "Flux2SingleTransformerBlock")
    patch = 1  # its codec has packed the latents already

    def _placement(self, x: Tensor, text: Tensor, condition: TensorDict) -> dict[str, Tensor]:
        order = torch.arange(text.shape[1], device=x.device)[:, None]
        return {
            "img_ids": functional.pad(grid_positions(x, 1), (1, 1)),
            "txt_ids": functional.pad(order, (3, 0)),
        }


@cafm.register("codec")
class Flux2VAE(VAE):
    """FLUX.2's latents: 2 × 2 of them packed into one, and standardized by the VAE's own statistics.

    The parameters are those of `VAE`. `scale` and `shift` act after that, and are 1 and 0 by default.
    """

    autoencoder = "AutoencoderKLFlux2"

    def _stated_scaling(self) -> dict[str, Any]:
        return {"scale": 1.0, "shift": 0.0}

    def _stated_geometry(self) -> tuple[int, int]:
        channels, stride = super()._stated_geometry()
        return 4 * channels, 2 * stride

    def _moments(self, images: Tensor) -> tuple[Tensor, Tensor]:
        mean, std = (functional.pixel_unshuffle(moment, 2) for moment in super()._moments(images))
        centre, spread = self._statistics()
        return (mean - centre) / spread, std / spread

    def _images(self, latents: Tensor) -> Tensor:
        centre, spread = self._statistics()
        return super()._images(functional.pixel_shuffle(latents * spread + centre, 2))

    def _statistics(self) -> tuple[Tensor, Tensor]:
        norm = self._network.bn
        spread = (norm.running_var + self._network.config.batch_norm_eps).sqrt()
        return norm.running_mean[:, None, None], spread[:, None, None]


@cafm.register("family")
class Flux2Family(TextToImageFamily):
    """A `Flux2Pipeline`, such as FLUX.2-dev, for text to image."""

    network = "Flux2"
    pipeline = "Flux2Pipeline"
    codec = "Flux2VAE"
    even_times = True

    def encode(self, pipeline: Any, prompts: list[str], settings: Any, device: torch.device) -> Features:
        return Features(pipeline.encode_prompt(prompts, device, max_sequence_length=settings.length)[0])

    def log_shift(self, config: dict[str, Any], latents: int, steps: int) -> float:
        return import_module("diffusers.pipelines.flux2.pipeline_flux2").compute_empirical_mu(latents, steps)

    def unsupported(self, pipeline: Pipeline, config: dict[str, Any]) -> dict[str, Any]:
        return {"its transformer takes no guidance scale": not config["guidance_embeds"]}


@cafm.register("family")
class Flux2KleinFamily(Flux2Family):
    """A `Flux2KleinPipeline` with one of the base models, for text to image."""

    pipeline = "Flux2KleinPipeline"

    def unsupported(self, pipeline: Pipeline, config: dict[str, Any]) -> dict[str, Any]:
        is_distilled = pipeline.config(INDEX).get("is_distilled")
        return {
            "it is distilled for a few steps, and predicts no velocity (its base model does)": is_distilled,
            "its transformer takes a guidance scale": config["guidance_embeds"],
        }
