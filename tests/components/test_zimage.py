"""The network and its conditioners against diffusers, and the discriminator's derivatives."""

import copy
import json
import shutil

import pytest
import torch
from tensordict import TensorDict

import cafm
from cafm import UsageError
from cafm.checks.flow import perturbed
from cafm.derivatives import forward_mode, reverse_mode
from cafm.derivatives.runner import StageRunner
from cafm.derivatives.staged import prepare
from cafm.models.noise import Noise
from tests.helpers import relative_error
from tests.zimage import PROMPTS, TINY_ZIMAGE, save_pipeline

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def pipeline(tiny_pipeline):
    from diffusers import ZImagePipeline

    return ZImagePipeline.from_pretrained(tiny_pipeline)


@pytest.fixture(scope="module")
def model(tiny_pipeline):
    assert len(list(tiny_pipeline.glob("transformer/*.safetensors"))) > 1
    return cafm.load(tiny_pipeline)


@pytest.mark.parametrize("size", [(4, 6), (8, 16), (10, 14)], ids=str)
@torch.no_grad()
def test_velocities_equal_diffusers_with_unequal_captions(model, pipeline, size):
    torch.manual_seed(0)
    x, t = torch.randn(4, 4, *size), torch.rand(4)
    captions, _ = pipeline.encode_prompt(list(PROMPTS), do_classifier_free_guidance=False)
    assert {-(-len(caption) // 32) for caption in captions} == {1, 2, 3}
    expected = -torch.stack(pipeline.transformer(list(x[:, :, None]), 1 - t, captions).sample)[:, :, 0]
    assert relative_error(model.velocity(x, t, PROMPTS), expected) < 1e-5


@torch.no_grad()
def test_long_prompts_are_cut_and_dropped_ones_are_empty_as_in_the_pipeline(model, pipeline):
    prompts = ["word " * 200, "a cat", "a dog"]
    condition = model.conditioner(model.conditioner.parse(prompts), torch.tensor([False, False, True]))
    positive, negative = pipeline.encode_prompt(list(prompts))
    assert condition["mask"].shape == (3, 512)
    for row, expected in zip(condition, [*positive[:2], negative[2]], strict=True):
        torch.testing.assert_close(row["text"][row["mask"]], expected)
        assert not row["text"][~row["mask"]].any()


def test_half_of_an_emoji_is_read_as_in_a_pack(model):
    condition = model.condition([json.loads(r'"cut \ud83d"'), "cut ?"])
    torch.testing.assert_close(*condition["text"])


def test_the_encoder_loads_once_however_its_device_is_spelt(tiny_pipeline, monkeypatch):
    """Like "cuda", "cpu:0" differs from the device that its tensors report."""
    prompts, device = cafm.make("Prompts", model=str(tiny_pipeline), width=12), torch.device("cpu:0")
    (first,) = prompts.encode(["a"], device)
    monkeypatch.delattr("cafm.components.text.fetch_part")
    assert prompts.encode(["a"], device)[0].equal(first)


def test_weights_stored_like_the_released_ones_give_diffusers_images(tiny_pipeline, tmp_path):
    """All in bf16, and the encoder in shards as a language model whose head is tied to its embedding."""
    from diffusers import ZImagePipeline
    from transformers import Qwen3ForCausalLM

    theirs = ZImagePipeline.from_pretrained(tiny_pipeline).to(torch.bfloat16)
    theirs.save_pretrained(tmp_path)
    encoder = Qwen3ForCausalLM.from_pretrained(tmp_path / "text_encoder", tie_word_embeddings=True)
    shutil.rmtree(tmp_path / "text_encoder")
    encoder.save_pretrained(tmp_path / "text_encoder", max_shard_size="4KB")

    model = cafm.load(tmp_path).with_size(32, 48).with_sampling(sampler=cafm.make("Euler", steps=1))
    noise = Noise(0, [0], model.shape, like=torch.zeros(()))()
    options = {"height": 32, "width": 48, "num_inference_steps": 1, "guidance_scale": 0}
    expected = theirs.to(torch.float32)("a cat", latents=noise, output_type="pt", **options).images
    assert ((model.sample("a cat") / 2 + 0.5).clamp(0, 1) - expected).abs().max() < 0.1 / 255


def test_an_encoder_is_known_by_its_weights_and_not_its_place(tiny_pipeline, tmp_path):
    folders = (
        tiny_pipeline,
        shutil.copytree(tiny_pipeline, tmp_path / "moved"),
        save_pipeline(tmp_path / "b", 1),
    )
    ours, moved, other = (cafm.make("Prompts", model=str(folder)).signature() for folder in folders)
    assert ours == moved != other


def test_a_hub_name_fetches_each_part_when_it_is_needed(model, tiny_pipeline, tmp_path, monkeypatch):
    def snapshot_download(name, allow_patterns):
        for pattern in allow_patterns:
            for file in tiny_pipeline.glob(pattern):
                (target := tmp_path / name / file.relative_to(tiny_pipeline)).parent.mkdir(
                    parents=True, exist_ok=True
                )
                shutil.copyfile(file, target)
        return tmp_path / name

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    fetched = cafm.load("owner/name")
    assert not (tmp_path / "owner/name/text_encoder").exists()
    x = torch.ones(1, 4, 4, 4)
    assert fetched.velocity(x, 0.5, "a cat").equal(model.velocity(x, 0.5, "a cat"))
    assert fetched.codec.model == "owner/name"


def test_mistakes_are_named(model, tiny_pipeline, tmp_path):
    with pytest.raises(UsageError, match="needs captions"):
        model.conditioner(TensorDict(label=torch.zeros(1), batch_size=[1]), torch.tensor([False]))
    with pytest.raises(UsageError, match="has the width 12, not 2560"):
        cafm.make("Prompts", model=str(tiny_pipeline)).encode(["a"], torch.device("cpu"))
    with pytest.raises(UsageError, match="multiples of 16"):
        model.with_size(24, 32)
    with pytest.raises(UsageError, match="does not divide"):
        model.velocity(torch.ones(1, 4, 3, 4), 0.5, "a")
    broken = shutil.copytree(tiny_pipeline, tmp_path / "broken")
    next(broken.glob("transformer/*-00001-*")).unlink()
    with pytest.raises(UsageError, match=r"00001.* is missing"):
        cafm.load(broken)
    (broken / "model_index.json").write_text('{"_class_name": "KandinskyPipeline"}')
    with pytest.raises(UsageError, match=r"holds a KandinskyPipeline.*FluxPipeline"):
        cafm.load(broken)


def test_words_ignore_case_and_punctuation_and_keep_their_vectors():
    words = cafm.make("Words", width=2, class_prompts=["a one", "a two"])
    condition = words(words.parse(["A  two!", 1, None]), torch.zeros(3, dtype=torch.bool))
    assert condition["mask"].sum(1).tolist() == [3, 3, 1]
    assert condition["text"][0].equal(condition["text"][1])
    assert condition["text"][0, 2].tolist() == pytest.approx(
        [-1.5394, 1.5186], abs=1e-4
    )  # stored models depend on it


def logits_and_gradients(network, differentiate, device, bf16=False):
    torch.manual_seed(1)
    dtype = next(network.parameters()).dtype
    x, *velocities = torch.randn(3, 3, *TINY_ZIMAGE["shape"], dtype=dtype).to(device)
    mask = torch.arange(7) < torch.tensor([[1], [4], [7]])
    condition = TensorDict(text=torch.randn(3, 7, 12), mask=mask, batch_size=[3]).to(device)
    with torch.autocast(device, torch.bfloat16, enabled=bf16):
        logits, potential = differentiate(network, x, torch.rand(3).to(x), condition, torch.stack(velocities))
    (logits.float().sum() + logits.square().sum() + potential.square().sum()).backward()
    gradients = [parameter.grad.flatten() for parameter in network.parameters()]
    assert all(gradient.any() for gradient in gradients)
    return logits.detach(), torch.cat(gradients)


def discriminator(**changes):
    torch.manual_seed(0)
    return perturbed(cafm.make("ZImage", **TINY_ZIMAGE | changes, output="scalar", padding=4))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("recompute", [None, False, True], ids=["whole", "staged", "checkpointed"])
@pytest.mark.parametrize("differentiate", [reverse_mode, forward_mode])
def test_logits_and_gradients_agree_between_modes(differentiate, recompute, device):
    network = discriminator().to(device, torch.float64)
    other = forward_mode if differentiate is reverse_mode else reverse_mode
    expected = logits_and_gradients(copy.deepcopy(network), other, device)
    if recompute is not None:
        assert len(prepare(network, recompute, compiled=False)) == 4
        assert isinstance(network.context_refiner[0], StageRunner)
    errors = list(map(relative_error, logits_and_gradients(network, differentiate, device), expected))
    assert max(errors) < 1e-5  # diffusers' norms round to float32


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("differentiate", [reverse_mode, forward_mode])
def test_bf16_stays_near_float32(differentiate, device):
    network = discriminator().to(device)
    expected = logits_and_gradients(copy.deepcopy(network), differentiate, device)
    prepare(network, recompute=True, compiled=False)
    errors = list(
        map(relative_error, logits_and_gradients(network, differentiate, device, bf16=True), expected)
    )
    assert max(errors) < 0.2


@pytest.mark.slow
def test_compiled_blocks_give_the_same_numbers():
    network = discriminator(refiners=0)  # each kind of block takes most of a minute
    expected = logits_and_gradients(copy.deepcopy(network), reverse_mode, "cpu")
    prepare(network, recompute=False, compiled=True)
    assert max(map(relative_error, logits_and_gradients(network, reverse_mode, "cpu"), expected)) < 1e-4
