"""`EarlyStopping`: ends a run when its scores stop improving."""

import math
from collections.abc import Mapping
from typing import Any

from cafm.core.contracts.training import GENERATOR
from cafm.core.registry import settings
from cafm.utils.errors import require


@settings
class EarlyStopping:
    """Makes the best model that a run has scored its result, which may be its start, and ends it when gains end.

    The run is scored every `Evaluation.every` steps, if G has changed. Without a reference, it is scored
    against a part of its data. STEPS is only a limit.

    patience: how many scores in a row may fail to improve.
    gain: the share by which a score must beat the last such improvement to count as one.
    idle: how many steps may pass without an update of G, as when D finds nothing to correct.
    updates: how many updates G gets to improve in any case, however often it is scored.
    """

    def __init__(self, patience: int = 3, gain: float = 0.02, idle: int = 4000, updates: int = 0) -> None:
        require(min(patience, idle) >= 1, "EarlyStopping.patience and EarlyStopping.idle must be at least 1.")
        require(0 <= gain < 1, "EarlyStopping.gain must be at least 0 and below 1.")
        require(updates >= 0, "EarlyStopping.updates cannot be negative.")
        self.patience, self.gain, self.idle, self.updates = patience, gain, idle, updates
        self.waited = 0  # the steps since G's last update
        self.changed = False  # whether G has been updated since the last score
        self.reset("")

    def reset(self, ranking: str) -> None:
        """Forget all scores. `ranking` is a digest of how later ones will be measured and ranked."""
        self.ranking = ranking
        self.bar = math.inf  # the loss that the next improvement must get below
        self.failures = self.waited = 0
        self.tried = 0  # G's updates since the last improvement

    @property
    def reason(self) -> str | None:
        """Why the run should end now, if it should."""
        if self.failures >= self.patience and self.tried >= self.updates and not self.changed:
            return f"its score has not improved by {self.gain:.0%} in {self.failures} evaluations"
        return f"G has not been updated in {self.idle:,} steps" if self.waited >= self.idle else None

    def record(self, loss: float) -> None:
        """Take note of a score, where lower is better."""
        self.changed = False
        if loss < self.bar:
            self.bar, self.failures, self.tried = loss - self.gain * abs(loss), 0, 0
        else:
            self.failures += 1

    def observe(self, step: int, player: str, statistics: Mapping[str, float]) -> None:
        """Count the steps since G's last update."""
        self.changed |= player == GENERATOR
        self.tried += player == GENERATOR
        self.waited = 0 if player == GENERATOR else self.waited + 1

    def state_dict(self) -> dict[str, Any]:
        """Return what checkpoints save."""
        names = ("ranking", "bar", "failures", "tried", "waited", "changed")
        return {name: getattr(self, name) for name in names}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what a checkpoint saved."""
        vars(self).update(state)
