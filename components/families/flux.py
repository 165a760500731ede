"""FLUX.1 (Black Forest Labs, 2024)."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.nn import functional

import cafm
from cafm.components.pipelines.network import TextToImage, from_tokens, grid_positions, to_tokens
from cafm.components.pipelines.text_family import Features, TextToImageFamily
from cafm.core.contracts.family import Pipeline


@cafm.register("network")
class Flux(TextToImage):
    """diffusers' `FluxTransformer2DModel`. `config` is the content of its `config.json`.

    A guidance-distilled model is given the scale 1 in training, and `Sampling.guidance` when it samples.
    """

    architecture = "FluxTransformer2DModel"
    blocks = ("FluxTransformerBlock", "FluxSingleTransformerBlock")
    patch = 2

    def adapt(self) -> None:
        self.takes_guidance = bool(self.model.config.guidance_embeds)

    @property
    def channels(self) -> int:
        return super().channels // self.patch**2

    def predict(self, x: Tensor, t: Tensor, condition: TensorDict) -> Tensor:
        text = condition["text"]
        tokens = self.model(
            hidden_states=to_tokens(x, self.patch),
            encoder_hidden_states=text,
            timestep=t,
            guidance=condition.get("guidance", torch.ones_like(t)) if self.takes_guidance else None,
            **self._placement(x, text, condition),
        ).sample
        return from_tokens(tokens, x, self.patch)

    def _placement(self, x: Tensor, text: Tensor, condition: TensorDict) -> dict[str, Tensor]:
        """Return the tokens' positions, and the other arguments in which FLUX.2 differs."""
        return {
            "img_ids": functional.pad(grid_positions(x, self.patch), (1, 0)),
            "txt_ids": text.new_zeros(text.shape[1], 3),
            "pooled_projections": condition["pooled"],
        }


@cafm.register("family")
class FluxFamily(TextToImageFamily):
    """A `FluxPipeline`, such as FLUX.1-dev."""

    network = "Flux"
    pipeline = "FluxPipeline"
    steps = 28
    even_times = True

    def unsupported(self, pipeline: Pipeline, config: dict[str, Any]) -> dict[str, Any]:
        return {
            "its transformer takes an image as well": config["out_channels"]
            not in (None, config["in_channels"])
        }

    def encode(self, pipeline: Any, prompts: list[str], settings: Any, device: torch.device) -> Features:
        text, pooled, _ = pipeline.encode_prompt(prompts, None, device, max_sequence_length=settings.length)
        return Features(text, pooled=pooled)

    def guidance_options(self, scale: float, network: Any) -> dict[str, Any]:
        if network.takes_guidance:
            return {"guidance_scale": scale}
        return {"true_cfg_scale": scale, "negative_prompt": ""} if scale != 1 else {}
