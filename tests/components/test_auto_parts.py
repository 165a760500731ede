"""The components of gin/auto.gin, each by itself."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict

import cafm
from cafm.core import registry
from cafm.core.contracts.training import Batch
from cafm.core.generator import interpolate
from cafm.evaluation.frechet import frechet_distance, moments_of
from cafm.evaluation.samples import SampleBatch, Samples
from cafm.utils.windows import geometry, windows
from tests.helpers import TinyBuilder, labels, randomized

SHAPES = [(2,), (1500,), (3, 50), (1, 14, 14), (4, 9, 33), (2, 3, 10, 10), (2, 2, 2, 6, 6)]


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 11), min_size=1, max_size=4))
def test_the_pyramid_reads_every_value_of_any_shape(shape):
    shape = (min(shape[0], 3), *shape[1:])
    values, grid = geometry(shape)
    x = torch.randn(2, *shape, requires_grad=True)
    assert windows(x).shape == (2, *grid, values)
    network = randomized(cafm.make("Pyramid", shape=shape, width=4, hidden=8))
    network(x, torch.rand(2), labels([0, 0])).sum().backward()
    assert x.grad.ne(0).all()


@pytest.mark.parametrize("shape", SHAPES)
def test_the_pyramid_has_exact_derivatives(shape):
    cafm.check("Pyramid", shape=shape, width=4, hidden=8)


@pytest.mark.parametrize("path", registry.components("interpolant"))
def test_the_pyramid_whitens_noisy_samples_at_every_time(path):
    torch.manual_seed(0)
    x = 3 + torch.randn(4000, 3) @ torch.tensor([[2.0, 2, 0], [0, 0.1, 0], [0, 1, 1]])
    network = cafm.make("Pyramid", shape=(3,))
    network.fit(x)
    network.use_path(interpolant := cafm.make(path))
    for t in torch.tensor([0.01, 0.1, 0.8])[:, None].expand(3, 4000):
        white = network._whitened(interpolate(interpolant, x, torch.randn_like(x), t)[0], t)
        assert (white.T @ white / 4000 - torch.eye(3)).abs().max() < 0.1


def test_the_pyramid_takes_other_aspect_ratios_and_reads_captions_but_not_their_padding():
    network = randomized(cafm.make("Pyramid", shape=(4, 16, 16), width=4, hidden=8))
    x, t, text = torch.randn(1, 4, 8, 40), torch.rand(1), torch.randn(1, 5, 300)

    def judge(text, tokens):
        mask = torch.arange(text.shape[1])[None] < tokens
        return network(x, t, TensorDict(text=text, mask=mask, batch_size=[1])).item()

    assert judge(text, 3) == pytest.approx(judge(text[:, :3], 3)) != judge(text, 4)


def test_the_pyramid_sees_a_field_that_is_called_mask():
    network = randomized(cafm.make("Pyramid", shape=(1, 8, 8), width=4, hidden=8))
    x, t = torch.randn(1, 1, 8, 8), torch.rand(1)
    empty, full = (network(x, t, TensorDict(mask=mask, batch_size=[1])) for mask in (x * 0, x * 0 + 1))
    assert empty != full


def objective(**options):
    return cafm.make(
        "CAFM", formulation=registry.find("JVP").cls, contrastive=cafm.make("LeastSquares"), **options
    )


def replayed(steps, **options):
    replay = cafm.make("Replay", objective=objective(), **options)
    builder = TinyBuilder("MLP")
    builder.discriminator = lambda: cafm.make("Pyramid", shape=(3,), classes=5, hidden=8)
    models, passes, fresh = replay.models(builder), [], []
    models["generator"].register_forward_hook(lambda *_: passes.append(1))
    for step in range(steps):
        batch = Batch(*torch.randn(2, 8, 3), torch.rand(8), labels([0] * 8))
        losses = replay("discriminator", models, batch if replay.needs_batch("discriminator") else None, step)
        fresh.append("advantage" in losses.statistics)
        replay.observe(step, "discriminator", {})
    return replay, len(passes), fresh


def test_replay_runs_g_once_in_four_steps_and_reports_only_unseen_batches():
    replay, passes, fresh = replayed(20, batches=3)
    assert passes == 5 and fresh == [True, False, False, False] * 5
    assert [turn for turn, _ in replay.buffer] == [8, 12, 16]


def test_the_buffer_keeps_within_its_bytes():
    replay, _, _ = replayed(20, megabytes=1000 / 2**20)
    assert len(replay.buffer) == 2 and replay.size <= 1000


def turns(advantages):
    schedule, players = cafm.make("Gated"), []
    for step, advantage in enumerate(advantages):
        players.append(schedule(step))
        schedule.observe(step, players[-1], {"advantage": advantage})
    return [step for step, player in enumerate(players) if player == "generator"]


def test_g_waits_while_d_only_guesses_however_noisily():
    noise = torch.randn(3000, generator=torch.Generator().manual_seed(0)).tolist()
    assert turns(noise) == turns([math.nan] * 500) == turns([0.005] * 500) == []


def test_the_warm_up_lasts_while_d_improves_fast_and_g_pauses_when_d_forgets():
    steps = turns([0.02 * 1.01**n for n in range(300)] + [0.4] * 300 + [0.0] * 400)
    assert 300 < steps[0] < 400 and steps[1] == steps[0] + 5 and 600 < steps[-1] < 730


class InMemory(Samples):
    def __init__(self, x):
        self.x, self.count, self.shape = x, len(x), tuple(x.shape[1:])

    def read(self, share):
        return (SampleBatch(self.x[span.start : span.stop]) for span in share.spans())


@pytest.mark.parametrize("batch", [1, 16, 256])
def test_a_small_subset_of_a_large_reference_stays_small(batch):
    reference = InMemory(torch.arange(20_000)[:, None])
    reference.batch = batch
    chosen = reference.subset(16, lambda x: x).x
    assert 12 <= len(chosen) <= 20 and chosen.max() > 18_000


def distances(real, *others):
    extractor = cafm.make("RandomFeatures")
    extractor.fit(InMemory(real))
    first, *rest = (moments_of(extractor(x)["vectors"]) for x in (real, *others))
    return [frechet_distance(first, moments) for moments in rest]


def test_random_features_see_faint_noise_and_blur():
    real, other = next(cafm.make("Shards", path="digits").once(1000))["x"].split(500)
    noisy = (other + 6 * torch.randn(other.shape, generator=torch.Generator().manual_seed(0))).clamp(0, 255)
    blurred = 0.8 * other + 0.2 * other.roll(1, -1)
    same, *spoilt = distances(real, other, noisy.byte(), blurred.byte())
    assert min(spoilt) > 2 * same


def test_random_features_tell_a_ring_from_a_gaussian_of_its_moments():
    torch.manual_seed(0)
    real, other = torch.nn.functional.normalize(torch.randn(2, 1000, 2), dim=2)
    same, gaussian = distances(real, other, torch.randn(1000, 2) / 2**0.5)
    assert gaussian > 10 * same


@pytest.mark.parametrize("shape", SHAPES)
def test_random_features_take_any_shape(shape):
    real, other = torch.randn(2, 40, *shape, generator=torch.Generator().manual_seed(0))
    same, wider = distances(real, other, 3 * other)
    assert same < wider
