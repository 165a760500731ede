import copy

import pytest
import torch
from torch import nn

from cafm import make
from cafm.core.contracts.data import Cursor
from cafm.parallel.layout import Layout
from cafm.parallel.world import World
from cafm.training.player import Player
from tests.helpers import CPU, SHORT_CAFM, assert_identical, trainer_for


@pytest.mark.parametrize("betas", [(0, 0.95), (0.9, 0.999)])
def test_updates_equal_torchs_adamw_with_clipping_accumulation_and_an_average(betas):
    torch.manual_seed(0)
    ours = nn.Linear(37, 5)
    theirs, average, expected_average = (copy.deepcopy(ours) for _ in range(3))
    rate = make("Ramp", start=0.1, end=0.01, length=5)
    settings = make("Optimizer", rate=rate, betas=betas, weight_decay=0.1, clip=2)
    player = Player(ours, settings, Layout(World(CPU)), average, ema_decay=0.9)
    reference = torch.optim.AdamW(theirs.parameters(), betas=(float(betas[0]), betas[1]), weight_decay=0.1)
    for step in range(6):
        x = torch.randn(4, 37) * (step % 3)
        for half in x.chunk(2):
            ours(half).square().mean().backward()
        norm = player.update(step, micro_batches=2)["gradient_norm"]

        theirs(x).square().mean().backward()
        torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(theirs.parameters(), 2))
        reference.param_groups[0]["lr"] = rate(step)
        reference.step()
        reference.zero_grad()
        expected_average.weight.data.lerp_(theirs.weight.data, 0.1)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    torch.testing.assert_close(average.weight, expected_average.weight)
    assert ("first_moment/weight" in player.state()) == (betas[0] > 0)


def run_step(trainer, step, spoil=False):
    batches = trainer.micro_batches(step, next(trainer.data.source.batches(Cursor(0, 8, step))))
    before = {name: tensor.clone() for name, tensor in trainer.state().items()}
    trainer.step(step, (b._replace(x=b.x * torch.nan) if spoil and i else b for i, b in enumerate(batches)))
    return before, {
        "/".join(name.split("/")[:2]) for name, t in trainer.state().items() if not t.equal(before[name])
    }


def test_a_step_moves_only_its_player_and_the_average_only_with_g():
    trainer = trainer_for("gin/small/cafm.gin", *SHORT_CAFM)
    state = {"weights", "second_moment", "steps", "updates"}
    assert run_step(trainer, 0)[1] == {f"discriminator/{part}" for part in state}
    assert run_step(trainer, 4)[1] == {f"generator/{part}" for part in (*state, "average")}


def test_a_gradient_that_is_not_finite_changes_nothing():
    trainer = trainer_for("gin/small/cafm.gin", *SHORT_CAFM, "MICRO_BATCH=4")
    assert run_step(trainer, 0, spoil=True)[1] == {"discriminator/failures"}
    run_step(trainer, 0)
    clean = trainer_for("gin/small/cafm.gin", *SHORT_CAFM, "MICRO_BATCH=4")
    run_step(clean, 0)
    assert_identical(trainer.state(), clean.state())
