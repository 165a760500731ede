"""A tiny random pipeline of each diffusers family, saved in the real layout."""

import functools

import pytest
import torch

from cafm.cli import main
from cafm.models.pipelines import describe
from tests.pretrained import vae
from tests.zimage import TEMPLATE, save_pipeline

NAMES = ["ddpm", "sdxl", "sd3", "flux", "flux2", "klein", "qwen", "sana"]
FILE = "gin/diffusers.gin"
QUICK = ["Shards.workers=0", "BATCH=2", "MICRO_BATCH=2", "Execution.preview_every=None"]
TURNS = ["STEPS=2", "WARMUP=0", "Alternating.ratio=1"]
DYNAMIC = {"use_dynamic_shifting": True, "base_image_seq_len": 2, "max_image_seq_len": 16}
LANGUAGE = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
LANGUAGE |= {"vocab_size": 260, "head_dim": 4}
PARTS_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}{% for part in message.content %}{{ part.text }}"
    "{% endfor %}{% endfor %}"
)


def tokenizer(template=None, length=77):
    """One token for each byte, after an opening one."""
    import tokenizers
    import transformers

    letters = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<s>", "<pad>"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(letters)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", model_max_length=length, chat_template=template
    )


def clip(projected=True):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = {"vocab_size": 260, "bos_token_id": 256, "eos_token_id": 257, "pad_token_id": 257}
    config = transformers.CLIPTextConfig(**sizes, **tokens, projection_dim=10)
    return (transformers.CLIPTextModelWithProjection if projected else transformers.CLIPTextModel)(config)


def t5(width):
    import transformers

    config = transformers.T5Config(vocab_size=260, d_model=width, d_kv=4, d_ff=8, num_layers=1, num_heads=1)
    return transformers.T5EncoderModel(config)


def ddpm(diffusers, transformers):
    unet = diffusers.UNet2DModel(
        sample_size=32,
        block_out_channels=(8, 8),
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=2,
        dropout=0.0,
    )
    return diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())


def sdxl(diffusers, transformers):
    unet = diffusers.UNet2DConditionModel(
        sample_size=4,
        block_out_channels=(8, 8),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=2,
        attention_head_dim=2,
        cross_attention_dim=16,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=6 * 4 + 10,
    )
    betas = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
    scheduler = diffusers.EulerDiscreteScheduler(**betas, timestep_spacing="leading", steps_offset=1)
    return diffusers.StableDiffusionXLPipeline(
        vae(scaling_factor=3.0), clip(False), clip(), tokenizer(), tokenizer(), unet, scheduler
    )


def sd3(diffusers, transformers):
    transformer = diffusers.SD3Transformer2DModel(
        **{"sample_size": 4, "in_channels": 4, "out_channels": 4, "num_layers": 2, "pos_embed_max_size": 8},
        **{"attention_head_dim": 8, "num_attention_heads": 2, "caption_projection_dim": 16},
        **{"joint_attention_dim": 18, "pooled_projection_dim": 20},
        **{"qk_norm": "rms_norm", "dual_attention_layers": (0,)},
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    encoders = clip(), tokenizer(), clip(), tokenizer(), t5(18), tokenizer()
    autoencoder = vae(scaling_factor=1.5, shift_factor=0.1)
    return diffusers.StableDiffusion3Pipeline(transformer, scheduler, autoencoder, *encoders)


def flux(diffusers, transformers):
    transformer = diffusers.FluxTransformer2DModel(
        **{"in_channels": 16, "num_layers": 1, "num_single_layers": 2, "axes_dims_rope": (2, 2, 4)},
        **{"attention_head_dim": 8, "num_attention_heads": 2, "guidance_embeds": True},
        **{"joint_attention_dim": 12, "pooled_projection_dim": 8},
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, **DYNAMIC)
    autoencoder = vae(scaling_factor=0.4, shift_factor=0.1)
    return diffusers.FluxPipeline(
        scheduler, autoencoder, clip(False), tokenizer(), t5(12), tokenizer(), transformer
    )


def flux2_parts(diffusers, **options):
    transformer = diffusers.Flux2Transformer2DModel(
        **{"in_channels": 8, "num_layers": 1, "num_single_layers": 1, "axes_dims_rope": (2, 2, 2, 2)},
        **{"attention_head_dim": 8, "num_attention_heads": 2, "joint_attention_dim": 24, **options},
    )
    autoencoder = vae("AutoencoderKLFlux2", latent_channels=2)
    autoencoder.bn.running_mean.normal_()
    autoencoder.bn.running_var.uniform_(0.5, 2)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True)
    return {"transformer": transformer, "vae": autoencoder, "scheduler": scheduler}


def flux2(diffusers, transformers):
    vision = {"model_type": "pixtral", "hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1}
    config = transformers.Mistral3Config(
        text_config={"model_type": "mistral", "num_hidden_layers": 30, **LANGUAGE},
        vision_config={**vision, "num_attention_heads": 1, "head_dim": 4, "image_size": 8, "patch_size": 4},
        image_token_index=259,
    )
    encoder = transformers.Mistral3ForConditionalGeneration(config)
    processor = transformers.PixtralProcessor(
        transformers.PixtralImageProcessor(), tokenizer(), chat_template=PARTS_TEMPLATE
    )
    return diffusers.Flux2Pipeline(text_encoder=encoder, tokenizer=processor, **flux2_parts(diffusers))


def klein(diffusers, transformers):
    encoder = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(num_hidden_layers=27, **LANGUAGE))
    parts = flux2_parts(diffusers, guidance_embeds=False)
    return diffusers.Flux2KleinPipeline(text_encoder=encoder, tokenizer=tokenizer(TEMPLATE), **parts)


def qwen(diffusers, transformers):
    transformer = diffusers.QwenImageTransformer2DModel(
        **{"in_channels": 16, "out_channels": 4, "num_layers": 2, "axes_dims_rope": (2, 2, 4)},
        **{"attention_head_dim": 8, "num_attention_heads": 2, "joint_attention_dim": 8},
    )
    statistics = {"latents_mean": [0.1, -0.2, 0.3, 0.0], "latents_std": [2.0, 1.5, 0.7, 1.0]}
    autoencoder = diffusers.AutoencoderKLQwenImage(4, 4, [1, 1, 1, 1], num_res_blocks=1, **statistics)
    rope = {"rope_scaling": {"rope_type": "default", "mrope_section": [1, 1, 0]}}
    config = transformers.Qwen2_5_VLConfig(
        text_config={"num_hidden_layers": 1, "bos_token_id": 256, "eos_token_id": 257, **LANGUAGE, **rope},
        vision_config={
            "depth": 1,
            "hidden_size": 8,
            "intermediate_size": 8,
            "num_heads": 2,
            "out_hidden_size": 8,
        },
    )
    encoder = transformers.Qwen2_5_VLForConditionalGeneration(config)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift_terminal=0.02, max_shift=0.9, **DYNAMIC)
    return diffusers.QwenImagePipeline(scheduler, autoencoder, encoder, tokenizer(), transformer)


def sana(diffusers, transformers, depth=4):
    transformer = diffusers.SanaTransformer2DModel(
        **{"in_channels": 4, "out_channels": 4, "num_layers": 2, "sample_size": 4, "caption_channels": 8},
        **{"num_attention_heads": 2, "attention_head_dim": 8, "interpolation_scale": 1},
        **{"num_cross_attention_heads": 2, "cross_attention_head_dim": 8, "cross_attention_dim": 16},
    )
    sizes = {
        "block_out_channels": (8,) * depth,
        "layers_per_block": (1,) * depth,
        "qkv_multiscales": ((),) * depth,
    }
    halves = {f"{half}_{name}": value for half in ("encoder", "decoder") for name, value in sizes.items()}
    autoencoder = diffusers.AutoencoderDC(latent_channels=4, scaling_factor=0.4, **halves)
    encoder = transformers.Gemma2Model(transformers.Gemma2Config(num_hidden_layers=1, **LANGUAGE))
    flow = {"use_flow_sigmas": True, "flow_shift": 3.0, "prediction_type": "flow_prediction"}
    scheduler = diffusers.DPMSolverMultistepScheduler(**flow)
    return diffusers.SanaPipeline(tokenizer(), encoder, autoencoder, transformer, scheduler)


def save_tiny(name, folder, **options):
    import diffusers
    import transformers

    with torch.random.fork_rng([]):
        if name == "zimage":
            return save_pipeline(folder)
        torch.manual_seed(0)
        globals()[name](diffusers, transformers, **options).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(name)` is the folder of that family's pipeline."""
    return functools.cache(lambda name: save_tiny(name, tmp_path_factory.mktemp(name) / "pipeline"))


@pytest.fixture(scope="session")
def tiny_pipeline(tiny):
    return tiny("zimage")


def packed(name, folder, photos, out, size=32, encode_captions=True):
    """Pack as the manual says, and return the settings of a very short run of `FILE` on the result."""
    encoded = [] if name == "ddpm" else [f"--pipeline={folder}", *["--encode-captions"] * encode_captions]
    assert main(["pack", str(photos), str(out), f"--size={size}", "--workers=1", *encoded]) == 0
    steps = "Euler.steps=2" if name == "zimage" else "Scheduler.steps=2"
    return [f"DATA={out}", f"INIT={folder}", *QUICK, steps]


def tiny_arguments(tiny):
    """By name, functions that give the arguments of the components which need a pipeline."""

    def part(name, entry):
        return describe(tiny(name))[1][entry]["arguments"]

    networks = {"UNet2D": "ddpm", "SDXL": "sdxl", "SD3": "sd3", "Flux": "flux", "Flux2": "flux2"}
    networks |= {"QwenImage": "qwen", "Sana": "sana"}
    codecs = {"Flux2VAE": "flux2", "QwenImageVAE": "qwen", "SanaAutoencoder": "sana"}

    def network(name):
        arguments = part(name, "network")
        return arguments | {"shape": (arguments["shape"][0], 4, 6)}

    return {
        **{component: functools.partial(network, name) for component, name in networks.items()},
        **{component: functools.partial(part, name, "codec") for component, name in codecs.items()},
        "PipelinePrompts": functools.partial(part, "sd3", "conditioner"),
    }
