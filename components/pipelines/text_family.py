"""The part of a family that concerns a pipeline's VAE and text encoders."""

from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

import cafm
from cafm.components.pipelines.family import DiffusersFamily, other_part, public
from cafm.core.contracts.family import Pipeline
from cafm.core.registry import find
from cafm.core.stored import StoredModel
from cafm.models.pipelines import INDEX, fetch_part, pipeline_config


class Features(NamedTuple):
    """What a pipeline's text encoders make of B prompts."""

    text: Tensor  # (B, L, width)
    mask: Tensor | None = None  # (B, L); None if the network reads every token
    pooled: Tensor | None = None  # (B, pooled width)


class TextToImageFamily(DiffusersFamily):
    """The base of the families with a VAE and text encoders. A subclass gives `encode`."""

    codec = "VAE"
    side = 1024  # of images by default, in pixels, unless the network's configuration has a `sample_size`
    patch = 2  # the side of the square of latents that counts as one token for the shift
    length = 512  # the pipeline's default `max_sequence_length`
    extra_tokens = 0  # that a caption has beyond `length`
    masks_text = False  # whether the network ignores padding, or else needs captions of the full length
    text_options: ClassVar[tuple[str, ...]] = ()  # the entries of model_index.json that change the encoding

    def encode(self, pipeline: Any, prompts: list[str], settings: Any, device: torch.device) -> Features:
        """Encode prompts as the pipeline does. `settings` is the `PipelinePrompts` that asks."""
        raise NotImplementedError

    def encode_empty(self, pipeline: Any, settings: Any, device: torch.device) -> Features:
        """Encode the one condition that the pipeline guides away from."""
        return self.encode(pipeline, [""], settings, device)

    def log_shift(self, config: dict[str, Any], latents: int, steps: int) -> float:
        """Return μ for a scheduler whose shift grows with the number of latent pixels."""
        low, high = config.get("base_image_seq_len", 256), config.get("max_image_seq_len", 4096)
        least, most = config.get("base_shift", 0.5), config.get("max_shift", 1.15)
        return least + (most - least) * (latents / self.patch**2 - low) / (high - low)

    def guidance_options(self, scale: float, network: Any) -> dict[str, Any]:
        """Return the pipeline's arguments for cafm's guidance scale."""
        return {"guidance_scale": scale}

    def space(self, pipeline: Pipeline, config: dict[str, Any]) -> tuple[tuple[int, ...], Any, Any]:
        codec = cafm.make(self.codec, model=pipeline.location, subfolder="vae", flip=False)
        shape = codec.shape((3, self.side, self.side))
        if isinstance(side := config.get("sample_size"), int):
            shape = (shape[0], side, side)
        width, pooled = find(self.network).cls.widths(config)  # type: ignore[attr-defined]
        sizes = {"width": width, "pooled_width": pooled, "length": self.length}
        return (
            shape,
            codec,
            cafm.make("PipelinePrompts", model=pipeline.location, pipeline=self.pipeline, **sizes),
        )

    def other_parts(self, model: StoredModel) -> tuple[dict[str, Any], dict[str, Path]]:
        parts = other_part(model, "codec", self.codec) | other_part(model, "conditioner", "PipelinePrompts")
        model.refuse_export(self.pipeline, parts)
        prompts, vae = model.build("conditioner"), model.build("sampling").decoding(model.build("codec"))
        own = cafm.make(self.codec, model=vae.model, subfolder=vae.subfolder)
        rescaled = (vae.scale, vae.shift) != (own.scale, own.shift)
        model.refuse_export(self.pipeline, {"its latents are not scaled as its VAE states": rescaled})
        copies = {folder: fetch_part(prompts.model, folder) for folder in prompts.folders()}
        # Parts that are not copied, such as an image encoder, are marked as absent.
        index = {
            name: [None, None] if isinstance(entry, list) and name not in copies else entry
            for name, entry in public(pipeline_config(prompts.model, INDEX)).items()
        }
        index |= {"_class_name": prompts.family.pipeline, "vae": ["diffusers", vae.autoencoder]}
        return index, copies | {"vae": fetch_part(vae.model, vae.subfolder or "")}

    def call_options(self, model: StoredModel, network: Any) -> dict[str, Any]:
        assert model.card
        prompts = model.build("conditioner")
        height, width = (side * model.build("codec").stride for side in model.card["shape"][1:])
        options = {"prompt": "…", "height": height, "width": width}
        options |= prompts.family.guidance_options(model.build("sampling").guidance, network)
        return options | ({} if prompts.length == self.length else {"max_sequence_length": prompts.length})
