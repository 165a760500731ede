"""Measures how far one update moves the generator's output."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cafm.core.contracts.training import Batch
from cafm.core.generator import interpolate
from cafm.utils.precision import tensor_cores
from cafm.utils.randomness import seeded

PROBED_SHARE, MOST_PROBED = 4, 16  # a quarter of a micro-batch is probed, but no more than 16 samples


def watch_output(generator: Any, batch: Batch) -> Callable[[], Tensor]:
    """Record G's velocity on a few samples. The result, called after an update, gives the size of the change.

    That is the root mean square of the change, as a share of that of G's error, u − v.
    """
    first = slice(max(1, min(len(batch.x) // PROBED_SHARE, MOST_PROBED)))
    t, condition = batch.t[first], batch.condition[first]
    target = () if batch.target is None else (batch.target[first],)
    x_t, real = interpolate(generator.interpolant, batch.x[first], batch.noise[first], t)

    @torch.no_grad()
    def error() -> Tensor:
        # Dropout must repeat itself, and the rounding of bf16 or TF32 would be as large as the change.
        with seeded(x_t.device, "probe"), tensor_cores("float32", x_t.device):
            predicted, true = generator.damped(generator(x_t, t, condition, *target), real, t)
        return predicted - true

    before = error()
    return lambda: (error() - before).norm() / before.norm()
