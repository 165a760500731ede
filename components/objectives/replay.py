"""Replay: the discriminator trains several times on each pass of the generator."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

import cafm
from cafm.components.objectives.cafm import Candidates
from cafm.core.contracts.training import ADVANTAGE, DISCRIMINATOR, Batch, Losses, NetworkBuilder, Objective
from cafm.utils.errors import require


@cafm.register("objective")
class Replay:
    """CAFM in which only one of every `reuse` steps of D runs G. The others draw a stored (x_t, v, u).

    `advantage` is logged only for fresh batches, which D has not trained on.

    objective: the CAFM to train.
    batches: how many fresh steps the buffer reaches back.
    megabytes: the most that the buffer holds on each device. It always keeps the latest micro-batch.
    """

    per_rank = True

    def __init__(
        self, objective: Objective, reuse: int = 4, batches: int = 50, megabytes: float = 512
    ) -> None:
        require(min(reuse, batches) >= 1, "Replay.reuse and Replay.batches must be at least 1.")
        require(megabytes > 0, "Replay.megabytes must be positive.")
        self.objective: Any = objective
        require(hasattr(self.objective, "propose"), "Replay.objective must be @CAFM(), or a subclass of it.")
        self.reuse, self.batches, self.limit = reuse, batches, megabytes * 2**20
        self.turn = 0  # how many steps D has taken
        self.buffer: deque[tuple[int, Candidates]] = deque()  # micro-batches, each with its turn
        self.size = 0  # of the buffer, in bytes

    def models(self, build: NetworkBuilder) -> dict[str, nn.Module]:
        return self.objective.models(build)

    def needs_batch(self, player: str) -> bool:
        return player != DISCRIMINATOR or self.turn % self.reuse == 0

    def __call__(self, player: str, models: Mapping[str, Any], batch: Batch, step: int) -> Losses:
        if not self.needs_batch(player):
            _, stored = self.buffer[int(torch.randint(len(self.buffer), ()))]
            losses = self.objective.judge(player, models, stored, step)
            del losses.statistics[ADVANTAGE]
            return losses
        candidates = self.objective.propose(player, models, batch)
        if player == DISCRIMINATOR and self.reuse > 1:
            self._store(candidates)
        return self.objective.judge(player, models, candidates, step)

    def observe(self, step: int, player: str, statistics: Mapping[str, float]) -> None:
        self.turn += player == DISCRIMINATOR

    def state_dict(self) -> dict[str, Any]:
        return {"turn": self.turn, "buffer": [(turn, tuple(stored)) for turn, stored in self.buffer]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.buffer = deque((turn, Candidates(*stored)) for turn, stored in state["buffer"])
        self.size = sum(_bytes_of(stored) for _, stored in self.buffer)
        self.turn = state["turn"] if self.buffer else 0  # a branch may have raised `reuse` from 1

    def state_bytes(self, batch: Batch, micro_batches: int) -> float:
        each = _bytes_of(Candidates(batch.x, batch.t, batch.condition, batch.x, batch.x, batch.x))
        return min(self.batches * micro_batches * each, max(self.limit, each)) if self.reuse > 1 else 0

    def _store(self, candidates: Candidates) -> None:
        self.buffer.append((self.turn, candidates))
        oldest = self.turn - (self.batches - 1) * self.reuse
        self.size += _bytes_of(candidates)
        while len(self.buffer) > 1 and (self.buffer[0][0] < oldest or self.size > self.limit):
            self.size -= _bytes_of(self.buffer.popleft()[1])


def _bytes_of(candidates: Candidates) -> int:
    condition = candidates.condition.values(include_nested=True)
    return sum(part.nbytes for part in (*candidates, *condition) if isinstance(part, Tensor))
