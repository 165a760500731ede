"""Stops a run that diverges, and warns of a discriminator that does not learn."""

import logging
from itertools import islice

from cafm.core.contracts.training import ADVANTAGE, DISCRIMINATOR, GENERATOR
from cafm.training.experiment import Experiment
from cafm.training.meter import LogRow
from cafm.training.player import Player
from cafm.training.stateful import is_adaptive
from cafm.utils.errors import Diverged

PATIENCE = 10  # skipped updates in a row
DIVERGING_AFTER = 2  # skipped updates in a row after which a state is not saved, and a run cannot end
MIN_ADVANTAGE = 0.01  # under least squares, a loss of 1.99 where guessing gives 2
logger = logging.getLogger(__name__)


class HealthMonitor:
    """Watches a run that starts or resumes at `step`."""

    def __init__(self, experiment: Experiment, players: dict[str, Player], step: int) -> None:
        self.players, self.steps = players, experiment.run.steps
        self.schedule = experiment.run.schedule
        # A schedule that adapts is its own judge of the warm-up.
        self.warming_up = not is_adaptive(self.schedule) and (
            step == 0 or not players[GENERATOR].counts.any()
        )

    def is_diverging(self) -> bool:
        """Whether a player's latest updates were skipped. Such a state must not displace a good checkpoint."""
        return any(player.skipped >= DIVERGING_AFTER for player in self.players.values())

    def check(self, step: int, row: LogRow) -> None:
        """Raise `Diverged` after too many skipped updates, and judge D's warm-up once it is over."""
        for name, player in self.players.items():
            limit = PATIENCE
            if step >= self.steps:
                limit = DIVERGING_AFTER if player.counts.any() else 1
            if (skipped := int(player.skipped)) >= limit:
                raise Diverged(
                    f"The run has diverged: at step {step}, the {name}'s loss or gradient had not been finite "
                    f"for {skipped} updates. None of them reached the weights, and the last checkpoint is kept. "
                    "Try a lower Optimizer.rate or an Optimizer.clip, and check the data for NaN."
                )
        advantage = row.get(f"{DISCRIMINATOR}/{ADVANTAGE}")
        if self.warming_up and advantage is not None and self.players[GENERATOR].counts.any():
            self.warming_up = False
            if self._had_warmup(step) and not advantage > MIN_ADVANTAGE:
                logger.warning(
                    f"Warning: the discriminator has learnt nothing in its warm-up (its advantage over guessing "
                    f"is {advantage:.3f}), so G may drift. Raise WARMUP, or change discriminator/Optimizer.rate."
                )

    def _had_warmup(self, step: int) -> bool:
        """Whether G, which has been updated by `step`, waited longer for its first update than for its second."""
        first, *second = islice((s for s in range(2 * step + 1) if self.schedule(s) == GENERATOR), 2)
        return first > 0 and (not second or first >= second[0] - first)
