"""Notices a run that is going nowhere."""

import logging
from itertools import islice

from cafm.contracts.training import ADVANTAGE, DISCRIMINATOR, GENERATOR
from cafm.errors import Diverged
from cafm.training.experiment import Experiment
from cafm.training.logs import Row
from cafm.training.player import Player

PATIENCE = 10  # skipped updates in a row
STUMBLE = 2  # skipped updates in a row after which a state is not saved, and a run cannot end
LEAST_ADVANTAGE = 0.01  # under least squares, a loss of 1.99 where guessing gives 2
logger = logging.getLogger(__name__)


class Health:
    def __init__(self, experiment: Experiment, players: dict[str, Player], step: int) -> None:
        self.players, self.updates, self.steps = players, experiment.updates, experiment.run.steps
        run = experiment.run
        first, *second = islice((s for s in range(2 * run.steps + 1) if run.schedule(s) == GENERATOR), 2)
        has_warmup = first > 0 and (not second or first >= second[0] - first)
        self.warmup_end = first if has_warmup and step <= first else None

    def stumbling(self) -> bool:
        """Whether a player's latest updates were skipped. Such a state must not displace a good checkpoint."""
        return any(player.failures >= STUMBLE for player in self.players.values())

    def check(self, step: int, row: Row) -> None:
        for name, player in self.players.items():
            limit = min(PATIENCE if step < self.steps else STUMBLE, self.updates[name])
            if (failures := int(player.failures)) >= limit:
                raise Diverged(
                    f"The run has diverged: at step {step}, the {name}'s loss or gradient had not been finite "
                    f"for {failures} updates. None of them reached the weights, and the last checkpoint is kept. "
                    "Try a lower Optimizer.rate or an Optimizer.clip, and check the data for NaN."
                )
        advantage = row.get(f"{DISCRIMINATOR}/{ADVANTAGE}")
        if self.warmup_end is not None and step > self.warmup_end and advantage is not None:
            self.warmup_end = None
            if not advantage > LEAST_ADVANTAGE:
                logger.warning(
                    f"Warning: the discriminator has learnt nothing in its warm-up (its advantage over guessing "
                    f"is {advantage:.3f}), so G may drift. Raise WARMUP, or change discriminator/Optimizer.rate."
                )
