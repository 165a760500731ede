"""On two Gaussians, whose marginal velocity is known in closed form."""

import pytest
import torch

import cafm
from cafm.core.contracts.data import Cursor
from cafm.core.generator import interpolate

MIXTURE = cafm.make("Mixture")
REAL = next(MIXTURE.batches(Cursor(seed=99, batch=4000)))["x"]


def trained(file, folder, *overrides):
    return cafm.load(cafm.train(file, [*overrides, "Execution.preview_every=None", "Run.ema=0.95"], folder))


def test_the_closed_form_is_the_mean_of_the_conditional_velocities():
    torch.manual_seed(0)
    x, t = REAL.repeat(100, 1), torch.tensor([0.6])
    x_t, velocity = interpolate(cafm.make("GVP"), x, torch.randn_like(x), t)
    for point in (-1.0, 0.3):
        exact = MIXTURE.velocity(cafm.make("GVP"), torch.tensor([[point]]), t)
        assert velocity[(x_t - point).abs() < 0.05].mean() == pytest.approx(exact.item(), abs=0.06)


@pytest.mark.parametrize(
    ("file", "steps", "bound"), [("gin/toy/fm.gin", 1000, 0.15), ("gin/toy/cafm.gin", 3000, 0.25)]
)
def test_training_from_scratch_approaches_the_marginal_velocity(tmp_path, file, steps, bound):
    """A velocity of zero would have the relative error 1."""
    model = trained(file, tmp_path, f"STEPS={steps}")
    torch.manual_seed(0)
    t = torch.rand(len(REAL))
    x_t, _ = interpolate(model.generator.interpolant, REAL, torch.randn_like(REAL), t)
    exact = MIXTURE.velocity(model.generator.interpolant, x_t, t)
    assert (model.velocity(x_t, t) - exact).norm() / exact.norm() < bound


@pytest.mark.parametrize("jumps", [1, 4])
def test_afm_learns_the_mixture(tmp_path, jumps):
    """The best single Gaussian lies at a Wasserstein distance of about 0.6."""
    samples = trained("gin/toy/afm.gin", tmp_path, "STEPS=2000", f"JUMPS={jumps}").sample([None] * len(REAL))
    assert (samples.flatten().sort().values - REAL.flatten().sort().values).abs().mean() < 0.25
    assert (samples > 0).float().mean() == pytest.approx(0.5, abs=0.07)
