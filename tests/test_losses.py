"""CAFM in a user's own loop."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import cafm
from cafm import UsageError
from cafm.core.contracts.training import Batch
from tests.helpers import FIXTURES, ROOT, TinyBuilder, labels, randomized, relative_error
from tests.parallel.launch import ENVIRONMENT, free_port, on_loopback
from tests.test_docs import blocks

LOSSES = {"discriminator": cafm.discriminator_loss, "generator": cafm.generator_loss}


class Net(nn.Module):
    """Has the operators whose own second derivatives are missing or wrong."""

    def __init__(self, outputs, norm=nn.LayerNorm):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(3, 16), norm(16), nn.Linear(16, outputs)

    def forward(self, x, t, shift=0):
        h = self.norm(self.first(torch.cat([x + shift, t[:, None]], dim=1))).view(-1, 1, 4, 4)
        return self.last((h + functional.scaled_dot_product_attention(h, h, h)).flatten(1).tanh())


def players(dtype=torch.float32):
    torch.manual_seed(0)
    return Net(2).to(dtype), Net(1).to(dtype), torch.randn(8, 2, dtype=dtype)


def gradient(module):
    found = torch.cat([p.grad.flatten() for p in module.parameters()])
    module.zero_grad()
    return found


@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_logits_and_all_their_gradients_match_finite_differences(mode):
    _, D, x = players(torch.float64)
    t, velocities = torch.rand(8, dtype=x.dtype), torch.randn(3, 8, 2, dtype=x.dtype)
    logits, potential = cafm.jvp_logits(D, x, t, velocities, mode=mode)
    expected = [(D(x + 1e-6 * w, t + 1e-6) - D(x - 1e-6 * w, t - 1e-6))[:, 0] / 2e-6 for w in velocities]
    torch.testing.assert_close((logits, potential), (torch.stack(expected), D(x, t)[:, 0]))

    def function(weight, *inputs):
        call = lambda x, t: torch.func.functional_call(D, {"first.weight": weight}, (x, t))  # noqa: E731
        return cafm.jvp_logits(call, *inputs, mode=mode)

    inputs = [v.detach().clone().requires_grad_() for v in (D.first.weight, x[:2], t[:2], velocities[:, :2])]
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("mode", ["reverse", "forward"])
@pytest.mark.parametrize("player", LOSSES)
def test_a_loss_is_the_papers_and_reaches_one_player(player, mode):
    G, D, x = players(torch.float64)
    t, noise, shift = torch.rand(8, dtype=x.dtype), torch.randn_like(x), torch.randn_like(x)
    own, other = (G, D) if player == "generator" else (D, G)
    wrapped = lambda x, t, condition: D(x, t, condition["shift"])  # noqa: E731
    field = lambda x, t, condition: G(x, t, **condition)  # noqa: E731
    loss = LOSSES[player](field, wrapped, x, {"shift": shift}, t=t, noise=noise, mode=mode)
    loss.backward()
    assert all(p.grad is None for p in other.parameters())
    found = gradient(own)

    x_t = (1 - t[:, None]) * x + t[:, None] * noise
    (real, fake), potential = cafm.jvp_logits(D, x_t, t, [noise - x, G(x_t, t, shift)], shift)
    expected = (fake - 1).square().mean()
    if player == "discriminator":
        expected = (real - 1).square().mean() + (fake + 1).square().mean() + 0.001 * potential.square().mean()
    expected.backward()
    torch.testing.assert_close((loss, found), (expected, gradient(own)))


@pytest.mark.parametrize("player", LOSSES)
def test_cafms_own_networks_get_the_trainers_loss(player):
    regularizers = [cafm.make(name) for name in ("Centering", "R1", "FMAnchor")]
    options = {"contrastive": cafm.make("Hinge"), "regularizers": regularizers}
    objective = cafm.make("CAFM", formulation=type(cafm.make("JVP", build=TinyBuilder("MLP"))), **options)
    models = {name: randomized(model) for name, model in objective.models(TinyBuilder("MLP")).items()}
    batch = Batch(*torch.randn(2, 6, 3), torch.linspace(0.01, 0.9, 6), labels([0, 1] * 3))
    torch.manual_seed(0)
    expected = sum(objective(player, models, batch, 0).terms.values())
    for G in (models["generator"], models["generator"].network):
        torch.manual_seed(0)
        D = models["discriminator"].network
        loss = LOSSES[player](G, D, batch.x, batch.condition, t=batch.t, noise=batch.noise, **options)
        torch.testing.assert_close(loss, expected)


def test_one_autocast_block_may_hold_both_steps():
    G, D, x = players()
    options = {"t": torch.rand(8), "noise": torch.randn(8, 2)}
    expected = []
    for player, own in (("discriminator", D), ("generator", G)):
        LOSSES[player](G, D, x, **options).backward()
        expected.append(gradient(own))
    with torch.autocast("cpu", torch.bfloat16):
        losses = [loss(G, D, x, **options) for loss in LOSSES.values()]
    for loss, own, exact in zip(losses, (D, G), expected, strict=True):
        loss.backward()
        assert loss.dtype == torch.float32 and 0 < relative_error(gradient(own), exact) < 0.05


def test_a_compiled_discriminator_can_be_trained():
    G, D, x = players()
    options = {"t": torch.rand(8), "noise": torch.randn(8, 2)}
    cafm.discriminator_loss(G, D, x, **options).backward()
    expected = gradient(D)
    cafm.discriminator_loss(G, torch.compile(D, backend="aot_eager"), x, **options).backward()
    torch.testing.assert_close(gradient(D), expected)


def test_mistakes_are_named():
    G, D, x = players()
    mixing = Net(1, nn.BatchNorm1d)
    cases = {
        "BatchNorm": lambda: cafm.discriminator_loss(G, mixing, x),
        "depends on the others": lambda: cafm.generator_loss(G, lambda x, t: mixing(x, t), x),
        "one number for each": lambda: cafm.discriminator_loss(G, G, x),
        "shape of x": lambda: cafm.generator_loss(D, D, x),
        "must be floats": lambda: cafm.generator_loss(G, D, x.byte()),
        "no trainable weights": lambda: cafm.generator_loss(copy.deepcopy(G).requires_grad_(False), D, x),
        "torch.utils.checkpoint": lambda: cafm.discriminator_loss(
            G, lambda x, t: checkpoint(D, x, t, use_reentrant=False), x
        ),
        "replace_all_batch_norm": lambda: cafm.discriminator_loss(G, mixing, x, mode="forward"),
        "'Hinge' is no contrastive": lambda: cafm.generator_loss(G, D, x, contrastive="Hinge"),
        "a single one": lambda: cafm.jvp_logits(D, x, 0.5, x),
        "t must have": lambda: cafm.jvp_logits(D, x, torch.rand(8, 1), [x]),
    }
    for message, mistake in cases.items():
        with pytest.raises(UsageError, match=message):
            mistake()
    torch.func.replace_all_batch_norm_modules_(mixing)
    cafm.discriminator_loss(G, mixing, x, mode="forward").backward()
    assert gradient(mixing).any()


def test_the_readmes_loop_teaches_g_the_datas_mean():
    (loop,) = (text for kind, text in blocks(ROOT / "README.md") if kind == "py")
    G, D, _ = players()
    names = {"cafm": cafm, "G": G, "D": D, "warmup": 50}
    names["batches"] = (torch.tensor([2.0, -1.0]) + 0.1 * torch.randn(64, 2) for _ in range(900))
    names["optimizer_g"] = torch.optim.Adam(G.parameters(), 2e-2, betas=(0.0, 0.95))
    names["optimizer_d"] = torch.optim.Adam(D.parameters(), 1e-2, betas=(0.0, 0.95))
    exec(loop, names)
    x = torch.randn(500, 2)
    with torch.no_grad():
        for t in torch.linspace(1, 0.05, 20):
            x = x - G(x, t.expand(500)) / 20
    assert (x.mean(0) - torch.tensor([2.0, -1.0])).norm() < 0.6  # it began near 0, at a distance of 2.2


def test_a_model_samples_from_given_noise():
    model = cafm.load(FIXTURES / "run_v1").with_sampling(sampler=cafm.make("Euler", steps=1), noise_scale=2)
    noise = torch.randn(3, *model.shape)
    expected = model.codec.decode(2 * noise - model.velocity(2 * noise, 1.0))
    torch.testing.assert_close(model.sample(noise=noise, batch=2, seed=5), expected)
    torch.testing.assert_close(model.sample([None] * 3, noise=noise.double().numpy()), expected)
    for condition, given in ((None, noise[0]), ([None] * 2, noise)):
        with pytest.raises(UsageError, match="noise"):
            model.sample(condition, noise=given)


RANKS = """
import sys
import torch
from torch.nn.parallel import DistributedDataParallel as DDP
import cafm

cafm.discriminator_loss
assert not [name for name in sys.modules if name.startswith(("cafm.training", "tensorboard", "webdataset"))]
from tests.test_losses import LOSSES, gradient, players

torch.distributed.init_process_group("gloo")
G, D, x = players()
t, noise, own = torch.rand(8), torch.randn(8, 2), slice(torch.distributed.get_rank(), None, 2)
for unused in (False, True):
    copies = players()[:2]
    wrapped = [DDP(module, find_unused_parameters=unused) for module in copies]
    for player in ["discriminator", "discriminator", "generator"] * 2:
        index = int(player == "discriminator")
        LOSSES[player](G, D, x, t=t, noise=noise, regularizers=[]).backward()
        LOSSES[player](*wrapped, x[own], t=t[own], noise=noise[own], regularizers=[]).backward()
        torch.testing.assert_close(gradient(copies[index]), gradient((G, D)[index]))
        assert all(p.grad is None for p in copies[1 - index].parameters())
del wrapped
torch.distributed.destroy_process_group()
print("equal")
"""


@pytest.mark.slow
def test_two_ranks_under_ddp_match_one_process_without_the_trainer(tmp_path):
    (tmp_path / "loop.py").write_text(RANKS)
    command = [sys.executable, "-m", "torch.distributed.run", *on_loopback(free_port()), tmp_path / "loop.py"]
    result = subprocess.run(
        command, env=os.environ | ENVIRONMENT, capture_output=True, text=True, timeout=300
    )
    assert result.stdout.count("equal") == 2, result.stderr[-3000:]
