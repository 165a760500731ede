"""Against the numbers that the published SiT, JiT and CAFM implementations compute."""

from functools import partial

import pytest
import torch

import cafm
from cafm.core.contracts.training import Batch
from cafm.core.generator import interpolate
from cafm.core.state_dicts import plain_name
from cafm.derivatives import attention
from cafm.derivatives.staged import prepare
from cafm.training.costs import can_compile
from tests.helpers import TinyBuilder, labels, parity, relative_error

TOLERANCE = 1e-4
PATHS = {
    "whole": None,
    "staged": {"recompute": False, "compiled": False},
    "recomputed": {"recompute": True, "compiled": False},
    "compiled": {"recompute": False, "compiled": True},
}
EAGER = ["whole", "staged", "recomputed"]


@pytest.fixture(params=["SiT", "JiT"])
def name(request):
    return request.param


def contest(name, mode, path="whole", shortcut=True):
    regularizers = [cafm.make("Centering", weight=0.001), cafm.make("OptimalTransport", weight=0.01)]
    formulation = partial(cafm.core.registry.find("JVP").cls, mode=mode)
    objective = cafm.make(
        "CAFM",
        damp_real=False,
        formulation=formulation,
        contrastive=cafm.make("LeastSquares"),
        regularizers=regularizers,
    )
    models = objective.models(TinyBuilder(name, shortcut=shortcut))
    for player, model in models.items():
        model.network.load_state_dict(parity(name, player))
        if PATHS[path]:
            prepare(model, **PATHS[path])
    expected = parity(name, "expected")
    batch = Batch(expected["data"], expected["noise"], expected["t"], labels(expected["label"]))
    return objective, models, batch, expected


@pytest.mark.parametrize("shortcut", [True, False])
@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_velocity_potential_and_logits(name, mode, shortcut):
    _, models, batch, expected = contest(name, mode, shortcut=shortcut)
    x_t, real = interpolate(cafm.make("Linear"), batch.x, batch.noise, batch.t)
    fake = models["generator"](x_t, batch.t, batch.condition)
    logits, potential = models["discriminator"](x_t, batch.t, batch.condition, torch.stack([real, fake]))
    actual = {"velocity": fake, "potential": potential, "logit_real": logits[0], "logit_fake": logits[1]}
    for key, value in actual.items():
        assert relative_error(value, expected[key]) < TOLERANCE, key


@pytest.mark.parametrize("path", EAGER)
@pytest.mark.parametrize("player", ["discriminator", "generator"])
@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_losses_and_gradients(name, mode, player, path):
    check_loss_and_gradients(player, *contest(name, mode, path))


@pytest.mark.parametrize("path", EAGER)
def test_gradients_with_tiled_attention(name, path):
    with attention.using("tiled"):
        check_loss_and_gradients("discriminator", *contest(name, "reverse", path))


@pytest.mark.slow
@pytest.mark.skipif(not can_compile("cpu"), reason="needs a C++ compiler")
def test_compiled_gradients():
    with attention.using("tiled"):
        check_loss_and_gradients("discriminator", *contest("SiT", "reverse", "compiled", shortcut=False))


def check_loss_and_gradients(player, objective, models, batch, expected):
    for other, model in models.items():
        model.requires_grad_(other == player)
    loss = sum(objective(player, models, batch, 0).terms.values())
    loss.backward()

    assert relative_error(loss, expected[f"{player}_loss"]) < TOLERANCE
    gradients = {
        f"{player}_grad.{plain_name(n)}": p.grad for n, p in models[player].network.named_parameters()
    }
    assert gradients.keys() == {key for key in expected if key.startswith(f"{player}_grad.")}
    for key, gradient in gradients.items():
        assert relative_error(gradient, expected[key]) < TOLERANCE, key


def test_fresh_positions_are_the_published_ones(name):
    fresh = TinyBuilder(name).generator().network.pos_embed
    assert relative_error(fresh, parity(name, "generator")["pos_embed"]) < 1e-6
