"""A tiny random Z-Image pipeline, saved in the real layout."""

import numpy as np
import pytest
import torch
from PIL import Image

from tests.helpers import randomized
from tests.pretrained import vae

TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% if not enable_thinking %}<think>{% endif %}{% endif %}"
)
# One token for each character, so that these fill one, two and three blocks of 32.
PROMPTS = ["a cat", "two dogs on a very long sofa", "Größe: " + "very " * 9 + "long", ""]
TINY_ZIMAGE = {"shape": (4, 4, 6), "width": 16, "depth": 2, "refiners": 1, "heads": 2, "text_width": 12}
TINY_ZIMAGE |= {"axes": (4, 2, 2), "time_scale": 3.0}


def save_pipeline(folder, seed=0):
    import diffusers
    import transformers
    from tokenizers import pre_tokenizers

    torch.manual_seed(seed)
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = transformers.Qwen2Tokenizer(
        vocab={token: i for i, token in enumerate([*letters, "<|endoftext|>"])},
        merges=[],
        chat_template=TEMPLATE,
    )
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    sizes = {"hidden_size": 12, "intermediate_size": 16, "num_hidden_layers": 3, "head_dim": 4}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    encoder = transformers.Qwen3Model(transformers.Qwen3Config(vocab_size=len(tokenizer), **sizes, **heads))
    autoencoder = vae(scaling_factor=0.7, shift_factor=0.2)
    transformer = diffusers.ZImageTransformer2DModel(
        **{"in_channels": 4, "dim": 16, "n_layers": 2, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2},
        **{"cap_feat_dim": 12, "axes_dims": [4, 2, 2], "axes_lens": [640, 32, 32]},
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=6.0)
    pipeline = diffusers.ZImagePipeline(
        scheduler, autoencoder, randomized(encoder), tokenizer, randomized(transformer)
    )
    pipeline.save_pretrained(folder)
    (folder / "transformer" / "diffusion_pytorch_model.safetensors").unlink()
    transformer.save_pretrained(folder / "transformer", max_shard_size="600KB")
    return folder


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Captioned noise: 8 wide, 8 tall and 16 square images."""
    folder, random = tmp_path_factory.mktemp("photos"), np.random.RandomState(0)
    for n in range(32):
        size = [(40, 120), (120, 40), (50, 50), (70, 64)][n % 4]
        Image.fromarray(random.randint(256, size=(*size, 3), dtype=np.uint8)).save(folder / f"{n}.png")
        (folder / f"{n}.txt").write_text(f"{PROMPTS[n % 3]} {n}", encoding="utf-8")
    return folder


def short_run(pipeline, data, *overrides):
    """For the files in gin/zimage."""
    return [
        *(f"INIT={pipeline}", f"DATA={data}", "Shards.size=48", "Shards.workers=0", "Prompts.rounding=96"),
        *("STEPS=4", "BATCH=4", "MICRO_BATCH=2", "PRECISION=float32", "Execution.log_every=1"),
        *("Execution.preview_every=None", "Euler.steps=3", *overrides),
    ]
