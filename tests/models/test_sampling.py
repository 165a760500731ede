import json
from collections import Counter

import pytest
import torch

import cafm
from cafm.core.registry import rebuild, spec_of
from cafm.utils.pictures import to_bytes
from tests.gaussians import gaussian_model

IMAGENET = cafm.make("Labels", classes=1000)


def test_a_protocol_survives_json():
    sampling = cafm.make("Sampling", protocol="jit", noise_scale=2.0).replace(
        sampler=cafm.make("Euler", shift=2), interval=(0.1, 0.8)
    )
    again = rebuild(json.loads(json.dumps(spec_of(sampling).to_json())))
    assert vars(again) == vars(sampling)


def test_sit_calls_the_network_once_for_each_of_250_steps():
    model = gaussian_model(protocol="sit", guidance=1.5)
    model.sample([0, 1, 2])
    assert [batch for _, batch in model.generator.network.calls] == [6] * 250


@pytest.mark.parametrize(("guidance", "unguided"), [(1.0, 99), (2.2, 11)])
def test_jit_skips_the_unconditional_pass_where_it_changes_nothing(guidance, unguided):
    model = gaussian_model(protocol="jit", guidance=guidance)
    model.sample(0)
    assert [batch for _, batch in model.generator.network.calls] == [1] * unguided + [2] * (99 - unguided)


def test_the_interval_is_open_except_at_one():
    sampling = cafm.make("Sampling", guidance=2, interval=(0.3, 0.7))
    assert [sampling.guidance_at(t) for t in (0.1 + 0.2, 0.31, 0.69, 0.1 + 0.6 - 1e-16)] == [1, 2, 2, 1]
    assert sampling.replace(interval=(0.3, 1)).guidance_at(1.0) == 2


def test_guidance_extrapolates_on_the_chosen_channels():
    plain, guided = (gaussian_model((4, 2, 2), guidance=w, channels=3).sample(1) for w in (1, 1.5))
    assert torch.equal(guided[:, 3], plain[:, 3])
    # With equal deviations, guidance moves the mean to −1 + 1.5·(1 − −1).
    torch.testing.assert_close(guided[:, :3], plain[:, :3] + 1, atol=2e-3, rtol=0)


def test_jit_scales_its_noise_with_the_image():
    sampling = cafm.make("Sampling", protocol="jit")
    assert [sampling.noise_scale_for((3, side, side)) for side in (16, 256, 512)] == [1, 1, 2]
    one, two = (gaussian_model(noise_scale=scale).sample(0) for scale in (1, 2))
    torch.testing.assert_close(two, 2 * one)


def test_labels():
    sit, jit = (cafm.make("Sampling", protocol=name) for name in ("sit", "jit"))
    assert jit.conditions(IMAGENET, 50_000, 0) == [i // 50 for i in range(50_000)]
    drawn = sit.conditions(IMAGENET, 50_000, 0)
    counts = torch.tensor([Counter(drawn)[label] for label in range(0, 1000, 10)]).float()
    assert set(drawn) == set(range(1000))
    assert counts.std() == pytest.approx(50**0.5, rel=0.25)  # independent draws, not a balanced set
    assert sit.conditions(IMAGENET, 10, 0) == drawn[:10] != sit.conditions(IMAGENET, 10, 1)
    assert cafm.make("Sampling").conditions(cafm.make("Labels"), 2, 0) == [None, None]


def test_each_conversion_to_8_bits():
    values = torch.tensor([-3, -1, -0.5, 0, 0.999, 1, 3])
    assert to_bytes(values, "half_up").tolist() == [0, 0, 64, 128, 255, 255, 255]
    assert to_bytes(values, "nearest").tolist() == [0, 0, 64, 128, 255, 255, 255]
    assert to_bytes(values, "down").tolist() == [0, 0, 63, 127, 254, 255, 255]
    tie = torch.tensor([128.5 / 127.5 - 1])
    assert (to_bytes(tie, "half_up").item(), to_bytes(tie, "nearest").item()) == (129, 128)


def test_sit_swaps_only_the_decoder_that_shares_its_encoder():
    sit = cafm.make("Sampling", protocol="sit")
    assert sit.decoding(cafm.make("VAE")).model == "stabilityai/sd-vae-ft-ema"
    assert sit.decoding(own := cafm.make("VAE", model="mine")) is own
    assert sit.replace(decoder="other").decoding(cafm.make("VAE", scale=2.0)) == cafm.make(
        "VAE", model="other", scale=2.0
    )
    with pytest.raises(cafm.UsageError, match="no autoencoder"):
        sit.replace(decoder="other").decoding(cafm.make("Pixels"))


@pytest.mark.parametrize(
    "choices",
    [
        {"guidance": -1},
        {"guidance": float("nan")},
        {"interval": (0.9, 0.1)},
        {"channels": 0},
        {"protocol": "dit"},
    ],
)
def test_senseless_choices_are_refused(choices):
    with pytest.raises(cafm.UsageError):
        cafm.make("Sampling", **choices)
