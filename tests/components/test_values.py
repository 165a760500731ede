"""The small components against values worked out by hand."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cafm import make
from cafm.core.contracts.training import Contest
from cafm.core.generator import Generator, interpolate
from cafm.models.guidance import GuidedField
from tests.helpers import CPU


def softplus(x):
    return math.log1p(math.exp(x))


@pytest.mark.parametrize(
    ("name", "discriminator", "generator"),
    [
        ("LeastSquares", (1 + 2.25 + 1 + 4) / 2, (0.25 + 16) / 2),
        ("Hinge", (0 + 1.5 + 1 + 0) / 2, 1.25),
        (
            "NonSaturating",
            (softplus(-2) + softplus(0.5) + softplus(0) + softplus(-3)) / 2,
            (softplus(-0.5) + softplus(3)) / 2,
        ),
        ("Relativistic", (softplus(-1.5) + softplus(-3)) / 2, (softplus(1.5) + softplus(3)) / 2),
    ],
)
def test_contrastive_functions(name, discriminator, generator):
    real, fake = torch.tensor([2.0, 0.0]), torch.tensor([0.5, -3.0])
    assert make(name).discriminator(real, fake).item() == pytest.approx(discriminator)
    assert make(name).generator(real, fake).item() == pytest.approx(generator)


@pytest.mark.parametrize(
    ("name", "alpha", "sigma"),
    [
        ("Linear", 0.75, 0.25),
        ("GVP", math.cos(math.pi / 8), math.sin(math.pi / 8)),
        ("VP", math.exp(-19.9 / 64 - 0.0125), math.sqrt(1 - math.exp(-19.9 / 32 - 0.025))),
    ],
)
def test_interpolants(name, alpha, sigma):
    assert [value.item() for value in make(name)(torch.tensor(0.25))[:2]] == pytest.approx([alpha, sigma])
    assert all(value.isfinite().all() for value in make(name)(torch.tensor([0.0, 1.0])))


@pytest.mark.parametrize("path", ["Linear", "GVP", "VP"])
@pytest.mark.parametrize("prediction", ["velocity", "data", "noise"])
def test_a_perfect_prediction_of_any_kind_gives_the_velocity(path, prediction):
    torch.manual_seed(0)
    x, noise = torch.randn(2, 4, 3, dtype=torch.float64)
    t = torch.tensor([0.001, 0.3, 0.6, 0.999], dtype=torch.float64)
    x_t, velocity = interpolate(make(path), x, noise, t)

    class Oracle(torch.nn.Module):
        def forward(self, *inputs):
            return {"velocity": velocity, "data": x, "noise": noise}[prediction]

    Oracle.prediction = prediction
    generator = Generator(Oracle(), make(path))
    torch.testing.assert_close(generator(x_t, t, None), velocity)
    Oracle.floor = 0.05
    for each in (generator, Generator(Oracle(), make(path))):
        torch.testing.assert_close(*each.damped(each(x_t, t, None), velocity, t))


@pytest.mark.parametrize("path", ["Linear", "GVP", "VP"])
@pytest.mark.parametrize("prediction", ["data", "noise"])
def test_the_best_prediction_gives_the_marginal_velocity_up_to_both_ends(path, prediction):
    data, interpolant = make("Mixture", means=[[3.0]], deviation=1.0), make(path)

    class Best(torch.nn.Module):
        def forward(self, x, t, condition):
            alpha, sigma, _, _ = interpolant(t[:, None])
            residual = (x - 3 * alpha) / (alpha**2 + sigma**2)
            return sigma * residual if prediction == "noise" else 3 + alpha * residual

    Best.prediction = prediction
    t = torch.tensor([0, 0.01, 0.5, 0.9, 0.99, 1], dtype=torch.float64)
    x = torch.ones(6, 1, dtype=torch.float64)
    actual, expected = Generator(Best(), interpolant)(x, t, None), data.velocity(interpolant, x, t)
    torch.testing.assert_close(actual[1:-1], expected[1:-1])
    torch.testing.assert_close(actual, expected, rtol=0, atol=0.04)  # a limit, where the divisor is 0


@pytest.mark.parametrize(
    ("name", "arguments", "quartiles"),
    [
        ("Uniform", {"low": 0.2}, [0.4, 0.6, 0.8]),
        ("LogitNormal", {"mean": 0.8, "deviation": 0.8}, [0.565, 0.690, 0.792]),
        ("Shifted", {"shift": 3}, [0.5, 0.75, 0.9]),
    ],
)
def test_time_distributions(name, arguments, quartiles):
    torch.manual_seed(0)
    found = make(name, **arguments)(100_000, CPU).quantile(torch.tensor([0.25, 0.5, 0.75]))
    assert found.tolist() == pytest.approx(quartiles, abs=0.005)


def test_pairs_of_times():
    torch.manual_seed(0)
    start, end = make("FixedSteps", steps=4)(1000, CPU)
    assert start.unique().tolist() == [0.25, 0.5, 0.75, 1] and (start - end == 0.25).all()
    start, end = make("AnyStep")(100_000, CPU)
    assert [start.mean(), end.mean()] == pytest.approx([0.5, 0.25], abs=0.005)


def test_curves():
    held = make("Held", points=[(0, 4), (2, 1)], unit=2.5)
    assert [held(step) for step in (0, 4, 5, 99)] == [4, 4, 1, 1]
    shape = {"start": 2, "end": 0, "length": 12, "delay": 3}
    assert [make("Ramp", **shape)(step) for step in (0, 3, 7, 15, 99)] == pytest.approx([2, 2, 4 / 3, 0, 0])
    assert [make("Cosine", **shape)(step) for step in (0, 3, 7, 15, 99)] == pytest.approx([2, 2, 1.5, 0, 0])


def test_a_schedule_warms_up_then_changes_its_ratio():
    schedule = make("Alternating", ratio=1, warmup=2, changes=[(3, 3)], unit=2)
    assert "".join(schedule(step)[0] for step in range(14)) == "dd" + "dgdg" + "dddgdddg"


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.integers(1, 20), st.integers(0, 50), st.integers(1, 5))
def test_each_cycle_has_one_generator_step(ratio, warmup, cycles):
    schedule = make("Alternating", ratio=ratio, warmup=warmup)
    turns = [step for step in range(warmup + cycles * (ratio + 1)) if schedule(step) == "generator"]
    assert turns == [warmup + cycle * (ratio + 1) + ratio for cycle in range(cycles)]


@pytest.mark.parametrize(("name", "squared_gradient"), [("R1", 4 * 3), ("R2", 36 * 3)])
def test_gradient_penalties_estimate_the_squared_gradient(name, squared_gradient):
    torch.manual_seed(0)
    count = 80_000
    candidates = torch.tensor([1.0, 3.0], dtype=torch.float64)[:, None, None].expand(2, count, 3)
    sizes = []

    def score(others):
        sizes.append(others.shape[1])
        return others.square().sum(2)

    contest = Contest(candidates, score(candidates), None, None, torch.full((count,), 0.5), score)
    assert make(name)(contest).item() == pytest.approx(0.5 * squared_gradient, rel=0.03)
    assert sizes[-1] == count // 4


@pytest.mark.parametrize(("path", "latest"), [("Linear", 0.95), ("GVP", 0.968), ("VP", 1)])
def test_samplers_keep_a_noise_predictor_away_from_a_path_without_signal(path, latest):
    class Slightly(torch.nn.Module):
        prediction = "noise"

        def forward(self, x, t, condition):
            return make(path)(t[:, None]).sigma * x + 0.05

    generator = Generator(Slightly(), make(path))
    assert generator.latest_time == pytest.approx(latest, abs=2e-3)
    field = GuidedField(generator, make("Sampling"), None)
    assert field(torch.zeros(1, 1), 1.0).abs() < 1.7
