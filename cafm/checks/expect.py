"""The expectations from which the checks are made."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cafm.utils.precision import CPU
from cafm.utils.randomness import seeded


class Breach(Exception):
    pass


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise Breach(otherwise)


def expect_tensor(value: Any, shape: Sequence[int], what: str) -> None:
    expect(isinstance(value, Tensor), f"{what} must be a tensor, not a {type(value).__name__}.")
    wanted = f"have the shape {tuple(shape)}" if shape else "be a scalar"
    expect(value.shape == tuple(shape), f"{what} must {wanted}, but has the shape {tuple(value.shape)}.")
    expect(value.isfinite().all(), f"{what} is not finite.")


def distance(actual: Tensor, expected: Tensor) -> float:
    """Relative to the larger of the two."""
    actual, expected = actual.detach().double(), expected.detach().double()
    return float((actual - expected).norm() / torch.maximum(actual.norm(), expected.norm()).clamp(min=1e-9))


def expect_derivative(
    claimed: Tensor, function: Callable[[float], Tensor], what: str, tolerance: float
) -> None:
    """Several steps are tried, since parts of a float64 network may still round to float32."""
    errors = []
    for step in (1e-6, 1e-5, 1e-4, 1e-3):
        errors.append(distance(claimed, (function(step) - function(-step)) / (2 * step)))
        if errors[-1] < tolerance:
            return
    raise Breach(f"{what} is {min(errors):.1%} away from finite differences.")


def expect_repeatable(draw: Callable[[], Tensor], what: str) -> None:
    draws = []
    for _ in range(2):
        with seeded(CPU, "repeat"):
            draws.append(draw())
    expect(torch.equal(*draws), f"{what} differ under one seed. Draw from torch's default generator only.")
