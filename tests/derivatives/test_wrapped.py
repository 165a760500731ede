"""Blocks that are wrapped from outside give the plain path's logits and gradients."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from cafm.core.blocks import likely_blocks
from cafm.core.state_dicts import plain_name, tensors_of
from cafm.derivatives import forward_mode, reverse_mode, runner
from cafm.derivatives.staged import prepare
from cafm.training.memory import _PeakMemory
from cafm.utils.errors import UsageError
from tests.helpers import labels, relative_error
from tests.tangled import Tangled, Unlisted

WAYS = {
    "traced": (False, False),
    "recomputed": (True, False),
    "compiled": (False, True),
    "both": (True, True),
}


@pytest.fixture(autouse=True)
def same_numbers():
    torch.manual_seed(0)


@pytest.fixture
def without_inductor(monkeypatch):
    """The traced graphs run as they are."""
    monkeypatch.setattr(torch, "compile", lambda graph, **_: lambda *tensors: graph(*tensors))
    monkeypatch.setattr(runner, "_PROGRAMS", {})


def inputs_for(shape, dtype=torch.float64):
    x, *velocities = torch.randn(3, 2, *shape, dtype=dtype)
    return x, torch.rand(2, dtype=dtype), labels([0, 1]), torch.stack(velocities)


def outcome(network, inputs, mode=reverse_mode):
    logits, potential = mode(network, *inputs)
    (logits.sin().sum() + potential.square().sum()).backward()
    gradients = {plain_name(name): p.grad for name, p in network.named_parameters()}
    gradients = {name: g for name, g in gradients.items() if g is not None and g.any()}
    with torch.no_grad():
        return {
            "logits": logits,
            "potential": potential,
            "frozen": mode(network, *inputs).logits,
            **gradients,
        }


def assert_same_outcome(network, inputs, way, tolerance=1e-10, mode=reverse_mode):
    wrapped = copy.deepcopy(network)
    assert prepare(wrapped, *WAYS[way])
    assert tensors_of(wrapped).keys() == tensors_of(network).keys()
    found, expected = outcome(wrapped, inputs, mode), outcome(network, inputs, mode)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("way", WAYS)
def test_skips_keywords_shared_blocks_and_unused_outputs(way, without_inductor):
    assert_same_outcome(Tangled((1, 4, 4), 2, "scalar").double(), inputs_for((1, 4, 4)), way)


class Wiring(nn.Module):
    """Each block reads a random choice of all that came before it, and of x and t."""

    def __init__(self, seed):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(3, 3), nn.Tanh()) for _ in range(4))
        self.mix, self.constant = nn.Linear(3, 3), nn.Parameter(torch.randn(3))
        self.reads = (torch.rand(5, 7, generator=torch.Generator().manual_seed(seed)) < 0.4).tolist()

    def repeated(self):
        return list(self.blocks)

    def forward(self, x, t, condition):
        known = [self.constant.expand_as(x), x, t[:, None].expand_as(x)]
        for block, reads in zip([*self.blocks, self.mix], self.reads, strict=True):
            h, *others = [h for h, on in zip(known, reads, strict=False) if on] or known[-1:]
            for other in others:
                h = h + self.mix(h * other).sin()
            known.append(block(h))
        return (known[-1] * x.cos()).sum(1) + t


@pytest.mark.parametrize("seed", range(12))
def test_any_wiring(seed):
    assert_same_outcome(Wiring(seed).double(), inputs_for((3,)), "recomputed" if seed % 3 else "traced")


def test_unlisted_blocks_are_only_ever_recomputed():
    network = Unlisted((1, 4, 4), 2, "scalar").double()
    assert likely_blocks(network) == [*network.down, *network.up[:1]]
    assert not prepare(copy.deepcopy(network), recompute=False, compiled=True, sharded=True)
    assert not any(r.compiled or r.traced for r in prepare(copy.deepcopy(network), True, True))
    assert_same_outcome(network, inputs_for((1, 4, 4)), "recomputed")


@pytest.mark.parametrize("way", ["recomputed", "traced"])
def test_a_diffusers_unet_inside_a_users_module(way):
    from diffusers import UNet2DModel

    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            kinds = {
                "down_block_types": ("AttnDownBlock2D", "DownBlock2D"),
                "up_block_types": ("UpBlock2D",) * 2,
            }
            self.unet = UNet2DModel(block_out_channels=(8, 8), norm_num_groups=2, layers_per_block=1, **kinds)

        def forward(self, x, t, condition):
            return self.unet(x, t).sample.mean((1, 2, 3))

    if way == "traced":
        Outer.repeated = lambda self: [self.unet.down_blocks[0], self.unet.mid_block]
    assert_same_outcome(Outer(), inputs_for((3, 4, 4), torch.float32), way, 1e-4)


def test_recomputing_under_autocast_saves_memory():
    network, inputs = Tangled((1, 16, 16), 2, "scalar", depth=8), inputs_for((1, 16, 16), torch.float32)
    wrapped = copy.deepcopy(network)
    prepare(wrapped, recompute=True, compiled=False)
    peaks, gradients = [], []
    for model in (network, wrapped):
        with _PeakMemory() as memory:
            with torch.autocast("cpu", torch.bfloat16):
                logits = reverse_mode(model, *inputs).logits
            logits.sum().backward()
        peaks.append(memory.peak)
        gradients.append(torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]))
    assert relative_error(*gradients) < 0.05 and peaks[1] < 0.4 * peaks[0]


def test_forward_mode_passes_compiled_blocks_by_and_refuses_recomputed_ones():
    network, inputs = Wiring(1).double(), inputs_for((3,))
    assert_same_outcome(network, inputs, "compiled", mode=forward_mode)
    prepare(network, recompute=True, compiled=False)
    with pytest.raises(UsageError, match="mode = 'reverse'"):
        forward_mode(network, *inputs)


class One(nn.Module):
    def __init__(self, inside=lambda h: h, around=lambda block, x: block(x)):
        super().__init__()
        self.block, self.around = nn.Sequential(nn.Linear(3, 3)), around
        self.block.register_forward_hook(lambda module, arguments, h: inside(h))

    def repeated(self):
        return [self.block]

    def forward(self, x, t, condition):
        return self.around(self.block, x).tanh().sum(1)


def write_to_a_slice(h):
    h[:, 0] = 0
    return h


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"around": lambda block, x: block(x).relu_()}, "in.place"),
        ({"around": lambda block, x: block(SimpleNamespace(x=x))}, "SimpleNamespace"),
        ({"inside": write_to_a_slice}, "part of a tensor"),
        ({"inside": lambda h: h - h.mean(0).square()}, "depends on the others"),
    ],
)
def test_what_would_be_wrong_is_refused(parts, message):
    network = One(**parts).double()
    prepare(network, recompute=False, compiled=False)
    with pytest.raises((UsageError, RuntimeError), match=message):  # autograd itself may object first
        reverse_mode(network, *inputs_for((3,)), check=True)


def test_a_wrong_list_of_blocks_is_refused(monkeypatch):
    for listing, message in (
        (lambda self: [nn.Linear(1, 1)], "parts of it"),
        (lambda self: [self.block, self.block[0]], "inside"),
    ):
        monkeypatch.setattr(One, "repeated", listing)
        with pytest.raises(UsageError, match=message):
            prepare(One(), recompute=True, compiled=False)


def test_a_wrapper_passes_for_its_block():
    network = One()
    block = network.block
    prepare(network, recompute=True, compiled=False)
    network.block.scale = 2
    assert block.scale == network.block.scale == 2 and network.block[0] is block[0]
    assert isinstance(network.block, nn.Sequential) and network.block is not block
