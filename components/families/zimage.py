"""Z-Image's diffusers pipeline."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import cafm
from cafm.components.networks.zimage import CONFIG_NAMES
from cafm.core.contracts.family import Pipeline, PipelineExport
from cafm.core.contracts.options import SamplerOptions
from cafm.core.registry import spec_for
from cafm.core.stored import Card, StoredModel, make_card
from cafm.models.pipelines import INDEX, fetch_part, loading_call, read_json
from cafm.utils.errors import import_extra, require

LATENT_SIDE = 64  # of samples by default: the paper's 512 pixels


@cafm.register("family")
class ZImageFamily:
    """Z-Image as a folder or a name on the Hugging Face Hub. It adds `cafm export --format diffusers`."""

    network = "ZImage"
    pipeline = "ZImagePipeline"
    format = "diffusers"

    def describe(self, pipeline: Pipeline) -> Card:
        transformer, vae = pipeline.config("transformer/config.json"), pipeline.config("vae/config.json")
        scheduler, location = pipeline.config("scheduler/scheduler_config.json"), pipeline.location
        require(
            not scheduler.get("use_dynamic_shifting"),
            f"The scheduler in {location} shifts by the image's size, unlike Z-Image's. Give it a fixed shift.",
        )
        require(
            len(transformer["all_patch_size"]) == 1 and not transformer.get("siglip_feat_dim"),
            "Variants of Z-Image with several patch sizes or with image inputs are not supported.",
        )
        shape = (transformer["in_channels"], LATENT_SIDE, LATENT_SIDE)
        sizes = {ours: transformer[theirs] for ours, theirs in CONFIG_NAMES.items()}
        scale, shift = vae["scaling_factor"], vae.get("shift_factor") or 0.0
        sizes |= {"patch": transformer["all_patch_size"][0], "padding": 32}
        sampler = cafm.make("Euler", steps=50, shift=scheduler["shift"])
        return make_card(
            shape,
            network=spec_for("ZImage", shape=shape, **sizes),
            interpolant=cafm.make("Linear"),
            codec=cafm.make("VAE", model=location, subfolder="vae", scale=scale, shift=shift, flip=False),
            conditioner=cafm.make("Prompts", model=location, width=sizes["text_width"]),
            sampling=cafm.make("Sampling", sampler=sampler, gpu_precision="bf16"),
        )

    def export(self, model: StoredModel) -> PipelineExport:
        assert model.card
        network: Any = model.meta_network()
        prompts, sampling = model.build("conditioner"), model.build("sampling")
        vae, sampler = sampling.decoding(model.build("codec")), SamplerOptions(sampling.sampler)
        needed = {"codec": "VAE", "conditioner": "Prompts", "interpolant": "Linear"}
        found = {part: model.card[part]["component"] for part in needed}
        by_channel = found["codec"] == "VAE" and any(isinstance(v, Sequence) for v in (vae.scale, vae.shift))
        obstacles = {
            **{f"its {part} is {name}": name != needed[part] for part, name in found.items()},
            f"its patch is {network.patch}": network.patch != 2,
            f"its padding is {network.padding}": network.padding != 32,
            "it was trained to jump in a few steps": sampler.discrete,
            "its VAE is scaled channel by channel": by_channel,
            "its noise is scaled": model.noise_scale != 1,
        }
        model.refuse_export(self.pipeline, obstacles)
        copies = {
            "vae": fetch_part(vae.model, vae.subfolder or ""),
            "text_encoder": fetch_part(prompts.model, prompts.subfolders[0]),
            "tokenizer": fetch_part(prompts.model, prompts.subfolders[1]),
        }
        configs = _configs(copies, network.config, vae, sampler.shift)

        stride = 2 ** (len(configs["vae/config.json"]["block_out_channels"]) - 1)
        height, width = (stride * side for side in model.arguments["shape"][1:])
        options = f"height={height}, width={width}, guidance_scale={max(sampling.guidance - 1, 0):g}"
        if prompts.length != 512:
            options += f", max_sequence_length={prompts.length}"
        advice = f"(PROMPT, {options}).\nIts guidance_scale is cafm's --guidance less 1."
        return PipelineExport(
            copies, configs, lambda out: f"Use {loading_call(self.pipeline, out, copies.values())}{advice}"
        )


def _configs(copies: dict[str, Path], sizes: dict[str, Any], vae: Any, shift: float) -> dict[str, Any]:
    """Return the JSON files of an exported pipeline, by their relative paths."""
    diffusers = import_extra("diffusers", "text")
    with torch.device("meta"):
        transformer = diffusers.ZImageTransformer2DModel(**sizes)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=shift)
    vae_config = read_json(copies["vae"] / "config.json")
    vae_config.update(scaling_factor=vae.scale, shift_factor=vae.shift, latents_mean=None, latents_std=None)
    encoder = read_json(copies["text_encoder"] / "config.json")["architectures"][0]
    tokenizer = read_json(copies["tokenizer"] / "tokenizer_config.json")["tokenizer_class"]
    index = {
        "_class_name": "ZImagePipeline",
        "_diffusers_version": diffusers.__version__,
        "scheduler": ["diffusers", type(scheduler).__name__],
        "text_encoder": ["transformers", encoder],
        "tokenizer": ["transformers", tokenizer],
        "transformer": ["diffusers", type(transformer).__name__],
        "vae": ["diffusers", "AutoencoderKL"],
    }
    return {
        "transformer/config.json": json.loads(transformer.to_json_string()),
        "scheduler/scheduler_config.json": json.loads(scheduler.to_json_string()),
        "vae/config.json": vae_config,
        INDEX: index,
    }
