"""Both modes against finite differences, in float64."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import cafm
from cafm.derivatives import attention, forward_mode, reverse_mode, runner
from cafm.derivatives.staged import prepare
from cafm.derivatives.structure import structure_of
from tests.helpers import TINY, TinyBuilder, labels, randomized, relative_error
from tests.zimage import TINY_ZIMAGE

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
MODES = {"reverse": reverse_mode, "forward": forward_mode}
STEP = 1e-6


@pytest.fixture(autouse=True)
def same_numbers():
    """Networks and inputs are all drawn on the CPU, so that a GPU gets the very same problem."""
    torch.manual_seed(0)


class Foreign(nn.Module):
    """A network without stages, around torch's own norms and attention."""

    def __init__(self, norm):
        super().__init__()
        self.embed, self.norm, self.head = nn.Linear(3, 4), norm, nn.Linear(4, 1)
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, x, t, condition):
        h = self.norm(self.embed(x) * (1 + t[:, None, None])).tanh()
        return self.head(self.attention(h, h, h, need_weights=False)[0] + h).mean((1, 2))


def check_against_finite_differences(network, shape, differentiate, device):
    network = randomized(network).to(device, torch.float64)
    x, *velocities = torch.randn(3, 4, *shape, dtype=torch.float64).to(device)
    t, condition = torch.rand(4, dtype=torch.float64).to(device), labels([0, 1, 5, 2]).to(device)

    def loss():
        logits, potential = differentiate(network, x, t, condition, torch.stack(velocities))
        return logits.sin().sum() + potential.square().sum(), logits

    value, logits = loss()
    for logit, w in zip(logits, velocities, strict=True):
        ahead, behind = (network(x + h * w, t + h, condition).detach() for h in (STEP, -STEP))
        assert relative_error(logit, (ahead - behind) / (2 * STEP)) < 1e-6

    parameters = list(network.parameters())
    directions = [torch.randn(p.shape, dtype=p.dtype).to(device) for p in parameters]
    value.backward()
    slope = sum((p.grad * d).sum() for p, d in zip(parameters, directions, strict=True))
    ends = []
    for h in (STEP / 10, -2 * STEP / 10):
        torch._foreach_add_([p.data for p in parameters], directions, alpha=h)
        ends.append(loss()[0].detach())
    assert relative_error(slope, (ends[0] - ends[1]) / (2 * STEP / 10)) < 1e-6


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("staged", [False, True], ids=["whole", "staged"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("norm", ["rms", "layer"])
@pytest.mark.parametrize("name", TINY)
def test_every_discriminator(name, norm, mode, staged, device):
    network = TinyBuilder(name, norm=norm).discriminator()
    if staged:
        prepare(network, recompute=False, compiled=False)
    check_against_finite_differences(network, TINY[name]["shape"], MODES[mode], device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "norm",
    [
        lambda: nn.LayerNorm(4),
        lambda: nn.RMSNorm(4),
        lambda: nn.GroupNorm(2, 6),
        lambda: nn.InstanceNorm1d(6, affine=True),
    ],
    ids=["layer", "rms", "group", "instance"],
)
def test_torchs_own_norms(norm, mode, device):
    check_against_finite_differences(Foreign(norm()), (6, 3), MODES[mode], device)


@pytest.mark.parametrize("name", ["SiT", "JiT"])
def test_tiled_attention(name):
    with attention.using("tiled"):
        check_against_finite_differences(
            TinyBuilder(name).discriminator(), TINY[name]["shape"], reverse_mode, "cpu"
        )


def test_blocks_of_one_structure_are_traced_once_whatever_the_depth(monkeypatch):
    def programs(depth):
        monkeypatch.setattr(runner, "_PROGRAMS", {})
        network = TinyBuilder("SiT", depth=depth).discriminator()
        prepare(network, recompute=False, compiled=False)
        reverse_mode(
            network, torch.zeros(2, 4, 8, 8), torch.zeros(2), labels([0, 1]), torch.zeros(1, 2, 4, 8, 8)
        )
        return len(runner._PROGRAMS)

    assert programs(2) == programs(7) == 2  # the last block has a structure of its own


def test_batch_norm_in_forward_mode():
    check_against_finite_differences(
        Foreign(nn.BatchNorm1d(6, track_running_stats=False)), (6, 3), forward_mode, "cpu"
    )


def test_a_frozen_discriminator_builds_no_second_derivative():
    network = randomized(TinyBuilder("SiT").discriminator()).requires_grad_(False)
    x, t = torch.randn(2, 4, 8, 8), torch.rand(2)
    assert not reverse_mode(network, x, t, labels([0, 1]), x[None]).logits.requires_grad
    assert reverse_mode(network, x, t, labels([0, 1]), x[None].requires_grad_()).logits.requires_grad


def test_ddp_does_not_cut_compiled_blocks(monkeypatch):
    seen = []

    def compile(graph, **options):
        return lambda *tensors: seen.append(torch._dynamo.config.optimize_ddp) or graph(*tensors)

    monkeypatch.setattr(torch, "compile", compile)
    monkeypatch.setattr(runner, "_PROGRAMS", {})
    network = TinyBuilder("MLP").discriminator()
    prepare(network, recompute=False, compiled=True)
    network(torch.zeros(2, 3), torch.zeros(2), labels([0, 1]))
    assert seen == [False, False] and torch._dynamo.config.optimize_ddp


class Configured(nn.Module):
    def __init__(self, setting, read):
        super().__init__()
        self.layer, self.setting, self.read = nn.Linear(8, 8), setting, read

    def forward(self, h, c):
        return self.read(self.setting) * self.layer(h + c).tanh()


@pytest.mark.parametrize(
    ("wrap", "read"),
    [
        (lambda n: {"scale": n}, lambda setting: setting["scale"]),
        (lambda n: [[n]], lambda setting: setting[0][0]),
        (lambda n: {n}, min),
        (lambda n: SimpleNamespace(scale=n), lambda setting: setting.scale),
        (lambda n: type("Options", (), {"scale": n})(), lambda setting: setting.scale),
        (lambda n: lambda: n, lambda setting: setting()),
        (lambda n: partial(float, n), lambda setting: setting()),
        (lambda n: torch.tensor([n]), lambda setting: setting),
        (lambda n: np.array([n]), lambda setting: float(setting[0])),
    ],
)
def test_blocks_that_differ_in_any_attribute_get_graphs_of_their_own(wrap, read):
    network = TinyBuilder("MLP").discriminator()
    network.blocks = nn.ModuleList(Configured(wrap(n), read) for n in (1.0, 2.0))
    inputs = torch.randn(2, 3), torch.rand(2), labels([0, 1]), torch.randn(1, 2, 3)
    expected = reverse_mode(network, *inputs)
    prepare(network, recompute=False, compiled=False)
    torch.testing.assert_close(reverse_mode(network, *inputs), expected)


def test_equal_settings_and_z_images_blocks_still_share():
    first, second = (Configured({"scale": [1.0]}, min) for _ in range(2))
    assert structure_of(first) == structure_of(second)
    assert len(set(map(structure_of, cafm.make("ZImage", **TINY_ZIMAGE).layers))) == 1
