"""Endless samples of simple distributions, in one or two dimensions."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

import cafm
from cafm.core.contracts.data import Batches, Cursor, DataInfo
from cafm.core.contracts.flow import Interpolant
from cafm.utils.errors import require
from cafm.utils.randomness import derive_seed

Draw = Callable[[np.random.Generator, int], tuple[np.ndarray, np.ndarray]]  # → points and labels


@cafm.register("source")
class Mixture:
    """Gaussians of one `deviation` around `means`. With `labelled`, a sample's class is its Gaussian."""

    def __init__(
        self,
        means: Sequence[Sequence[float]] = ((-1.5,), (1.5,)),
        deviation: float = 0.3,
        weights: Sequence[float] | None = None,
        labelled: bool = False,
    ) -> None:
        require(len({len(mean) for mean in means} - {0}) == 1, "Mixture.means must be lists of one length.")
        weights = weights or [1] * len(means)
        require(len(weights) == len(means) and min(weights) > 0, "Give each mean one positive weight.")
        require(deviation > 0, "The deviation must be positive.")
        self.means, self.std = np.array(means, float), deviation
        self.weights = np.array(weights) / sum(weights)
        self.info = DataInfo(self.means.shape[1:], len(means) if labelled else 0)

    def batches(self, cursor: Cursor) -> Batches:
        return _ToyBatches(self._draw, cursor)

    def velocity(self, interpolant: Interpolant, x: Tensor, t: Tensor) -> Tensor:
        """Return the exact marginal velocity at x (B, features) and t (B,), which every objective should approach."""
        alpha, sigma, d_alpha, d_sigma = interpolant(t[:, None, None])
        means = x.new_tensor(self.means)
        offsets = x[:, None] - alpha * means  # (B, Gaussians, features)
        variance = (alpha * self.std) ** 2 + sigma**2
        log_posterior = x.new_tensor(self.weights).log() - (offsets.square() / (2 * variance)).sum(2)
        velocities = d_alpha * means + (alpha * d_alpha * self.std**2 + sigma * d_sigma) / variance * offsets
        return (log_posterior.softmax(1)[..., None] * velocities).sum(1)

    def _draw(self, random: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
        labels = random.choice(len(self.means), count, p=self.weights)
        return random.normal(self.means[labels], self.std), labels


@cafm.register("source")
class Ring(Mixture):
    """Equal Gaussians on a circle."""

    def __init__(
        self, modes: int = 8, radius: float = 2.0, deviation: float = 0.15, labelled: bool = False
    ) -> None:
        angles = [2 * math.pi * mode / modes for mode in range(modes)]
        means = [(radius * math.cos(angle), radius * math.sin(angle)) for angle in angles]
        super().__init__(means, deviation, labelled=labelled)


@cafm.register("source")
class Checkerboard:
    """Uniform on the dark squares of a board that covers [−2, 2]², with an even number of `squares` a side."""

    def __init__(self, squares: int = 4) -> None:
        require(squares > 0 and squares % 2 == 0, "Checkerboard.squares must be even.")
        self.squares = squares
        self.info = DataInfo((2,))

    def batches(self, cursor: Cursor) -> Batches:
        return _ToyBatches(self._draw, cursor)

    def _draw(self, random: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
        column = random.integers(self.squares, size=count)
        row = 2 * random.integers(self.squares // 2, size=count) + column % 2
        points = np.stack([column, row], axis=1) + random.random((count, 2))
        return points * 4 / self.squares - 2, np.zeros_like(column)


class _ToyBatches:
    """Batches that are each a function of the seed and the step, and so need no state."""

    def __init__(self, draw: Draw, cursor: Cursor) -> None:
        self.draw, self.cursor, self.step = draw, cursor, cursor.step

    def __next__(self) -> TensorDict:
        random = np.random.default_rng(derive_seed(self.cursor.seed, "toy", self.step))
        self.step += 1
        share = slice(self.cursor.share.start, self.cursor.share.stop)
        x, label = (torch.from_numpy(values[share]) for values in self.draw(random, self.cursor.batch))
        return TensorDict(x=x.float(), label=label, batch_size=[len(x)])

    def state(self) -> None:
        return None

    def close(self) -> None:
        pass
