import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import cafm
from cafm.models.guidance import GuidedField
from tests.gaussians import DEVIATION, gaussian_model

PARITY = Path(__file__).parents[1] / "fixtures" / "parity"


@pytest.mark.parametrize(
    ("name", "network", "guidance"), [("sit", {"heads": 2}, 1.3), ("jit", {"context_start": 1}, 1.8)]
)
def test_a_public_checkpoint_samples_as_its_published_code_does(name, network, guidance):
    expected = load_file(PARITY / f"{name}_expected.safetensors")
    model = cafm.load(PARITY / f"{name}_generator.safetensors", **network).with_sampling(guidance=guidance)
    sampler = cafm.make("EulerMaruyama", steps=10) if name == "sit" else model.sampling.sampler
    condition = model.condition(expected["sampler.label"])
    field = GuidedField(model.generator, model.sampling, condition, model.condition([None] * len(condition)))
    draws = iter(expected.get("sampler.step_noise", ()))
    output = sampler(field, expected["sampler.noise"], lambda: next(draws))
    assert (output - expected["sampler.output"]).norm() / expected["sampler.output"].norm() < 1e-5


def assert_gaussian(samples, mean):
    assert samples.mean() == pytest.approx(mean, abs=0.025)
    assert samples.std() == pytest.approx(DEVIATION, abs=0.025)


@pytest.mark.parametrize("interpolant", ["Linear", "GVP", "VP"])
@pytest.mark.parametrize("shift", [1, 2])
@pytest.mark.parametrize(("sampler", "steps"), [("Euler", 200), ("Heun", 50), ("EulerMaruyama", 250)])
def test_every_sampler_reaches_the_data_on_every_path(interpolant, sampler, steps, shift):
    sampler = cafm.make(sampler, steps=steps, shift=shift)
    assert_gaussian(gaussian_model((4000,), interpolant=interpolant, sampler=sampler).sample([2, 2]), 2)


@pytest.mark.parametrize(
    "choices",
    [
        {"diffusion": form, "last_step": "euler"}
        for form in ("constant", "linear", "decreasing", "increasing-decreasing")
    ]
    + [{"last_step": kind} for kind in ("euler", "tweedie", "none")]
    + [{"strength": 0.0}, {"strength": 2.0}],
)
def test_every_form_of_the_sde_keeps_the_distribution(choices):
    """The last step "mean" drifts without its noise, which narrows the samples where g is large."""
    assert_gaussian(gaussian_model((8000,), sampler=cafm.make("EulerMaruyama", **choices)).sample(1), 1)


def test_sbdm_works_only_where_it_is_finite():
    sampler = cafm.make("EulerMaruyama", diffusion="sbdm", last_step="euler")
    assert_gaussian(gaussian_model((8000,), interpolant="VP", sampler=sampler).sample(1), 1)
    with pytest.raises(cafm.UsageError, match="infinite at t = 1"):
        gaussian_model(sampler=sampler).sample(1)


@pytest.mark.parametrize(("sampler", "order"), [("Euler", 1), ("Heun", 2)])
def test_order_of_convergence(sampler, order):
    def error(steps):
        model = gaussian_model(sampler=cafm.make(sampler, steps=steps))
        field = GuidedField(model.generator, model.sampling, model.condition(0))
        with torch.no_grad():
            return abs(float(model.sampling.sampler(field, torch.ones(1, 1).double(), None)) - DEVIATION)

    assert math.log2(error(100) / error(200)) == pytest.approx(order, abs=0.15)


def times_of(sampler, **model):
    model = gaussian_model(sampler=sampler, **model)
    model.sample(0)
    return [t for t, _ in model.generator.network.calls]


def test_grids():
    assert times_of(cafm.make("Euler", steps=4, shift=3)) == pytest.approx([1, 0.9, 0.75, 0.5])
    assert times_of(cafm.make("Heun", steps=2)) == [1, 0.5, 0.5]
    assert times_of(cafm.make("EulerMaruyama", steps=3)) == pytest.approx([1, 0.52, 0.04])
    assert times_of(cafm.make("Heun", steps=2), interpolant="VP") == pytest.approx([1, 0.5005, 0.5005])


@pytest.mark.parametrize("choices", [{"steps": 1}, {"shift": 0}, {"strength": -1}, {"last_time": 1}])
def test_senseless_settings_are_refused(choices):
    with pytest.raises(cafm.UsageError, match=f"EulerMaruyama.{next(iter(choices))}"):
        cafm.make("EulerMaruyama", **choices)
