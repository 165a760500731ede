"""Qwen-Image (Wu et al., 2025)."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

import cafm
from cafm.components.codecs import VAE
from cafm.components.pipelines.network import TextToImage, from_tokens, to_tokens
from cafm.components.pipelines.text_family import Features, TextToImageFamily
from cafm.core.contracts.family import Pipeline


@cafm.register("network")
class QwenImage(TextToImage):
    """diffusers' `QwenImageTransformer2DModel`. `config` is the content of its `config.json`."""

    architecture = "QwenImageTransformer2DModel"
    blocks = ("QwenImageTransformerBlock",)
    patch = 2

    def adapt(self) -> None:
        rotary = self.model.pos_embed
        with torch.device("cpu"):  # its tables are in no state dict, so nothing would fill them later
            self.model.pos_embed = type(rotary)(rotary.theta, rotary.axes_dim, rotary.scale_rope)

    @property
    def channels(self) -> int:
        return super().channels // self.patch**2

    def predict(self, x: Tensor, t: Tensor, condition: TensorDict) -> Tensor:
        grid = (1, x.shape[2] // self.patch, x.shape[3] // self.patch)
        tokens = self.model(
            hidden_states=to_tokens(x, self.patch),
            encoder_hidden_states=condition["text"],
            encoder_hidden_states_mask=condition["mask"],
            timestep=t,
            img_shapes=[[grid]] * len(x),
        ).sample
        return from_tokens(tokens, x, self.patch)

    def rescale_guided(self, guided: Tensor, conditional: Tensor) -> Tensor:
        """Give each token of the guided velocity the length of the conditional one, as the pipeline does."""
        tokens, wanted = to_tokens(guided, self.patch), to_tokens(conditional, self.patch)
        factor = wanted.norm(dim=-1, keepdim=True) / tokens.norm(dim=-1, keepdim=True)
        return from_tokens(tokens * factor, guided, self.patch)


@cafm.register("codec")
class QwenImageVAE(VAE):
    """Qwen-Image's autoencoder for video, on single frames. The parameters are those of `VAE`."""

    autoencoder = "AutoencoderKLQwenImage"

    def _stated_scaling(self) -> dict[str, Any]:
        return {
            "scale": [1 / std for std in self._config["latents_std"]],
            "shift": self._config["latents_mean"],
        }

    def _stated_geometry(self) -> tuple[int, int]:
        return self._config["z_dim"], 2 ** len(self._config["temperal_downsample"])

    def _moments(self, images: Tensor) -> tuple[Tensor, Tensor]:
        posterior = self._network.encode(images.expand(-1, 3, -1, -1)[:, :, None]).latent_dist
        return posterior.mean[:, :, 0], posterior.std[:, :, 0]

    def _images(self, latents: Tensor) -> Tensor:
        return super()._images(latents[:, :, None])[:, :, 0]


@cafm.register("family")
class QwenImageFamily(TextToImageFamily):
    """A `QwenImagePipeline`."""

    network = "QwenImage"
    pipeline = "QwenImagePipeline"
    codec = "QwenImageVAE"
    even_times = True
    masks_text = True

    def unsupported(self, pipeline: Pipeline, config: dict[str, Any]) -> dict[str, Any]:
        for_editing = any(
            config.get(name) for name in ("zero_cond_t", "use_additional_t_cond", "use_layer3d_rope")
        )
        return {
            "its transformer is one for editing or for layers": for_editing,
            "its transformer takes a guidance scale": config["guidance_embeds"],
        }

    def encode(self, pipeline: Any, prompts: list[str], settings: Any, device: torch.device) -> Features:
        return Features(*pipeline.encode_prompt(prompts, device, max_sequence_length=settings.length))

    def guidance_options(self, scale: float, network: Any) -> dict[str, Any]:
        return {"true_cfg_scale": scale} | ({"negative_prompt": ""} if scale != 1 else {})
