"""The assertions from which the checks are made."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from cafm.utils.precision import CPU
from cafm.utils.randomness import seeded


class ContractError(Exception):
    """A component does not keep its contract. The message says how."""


def expect(condition: object, message: str) -> None:
    """Raise a ContractError unless `condition` holds."""
    if not condition:
        raise ContractError(message)


def expect_tensor(value: Any, shape: Sequence[int], what: str) -> None:
    """Expect a finite tensor of the given shape. `what` names it in the message."""
    expect(isinstance(value, Tensor), f"{what} must be a tensor, not a {type(value).__name__}.")
    wanted = f"have the shape {tuple(shape)}" if shape else "be a scalar"
    expect(value.shape == tuple(shape), f"{what} must {wanted}, but has the shape {tuple(value.shape)}.")
    expect(value.isfinite().all(), f"{what} is not finite.")


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the norm of the difference, relative to the larger of the two tensors."""
    actual, expected = actual.detach().double(), expected.detach().double()
    return float((actual - expected).norm() / torch.maximum(actual.norm(), expected.norm()).clamp(min=1e-9))


def expect_derivative(
    claimed: Tensor, function: Callable[[float], Tensor], what: str, tolerance: float
) -> None:
    """Expect `claimed` to be the derivative of `function` at 0.

    Several step sizes are tried, since parts of a float64 network may still round to float32.
    """
    errors = []
    for step in (1e-6, 1e-5, 1e-4, 1e-3):
        errors.append(relative_error(claimed, (function(step) - function(-step)) / (2 * step)))
        if errors[-1] < tolerance:
            return
    raise ContractError(f"{what} is {min(errors):.1%} away from finite differences.")


def under_one_seed(*functions: Callable[[], Tensor]) -> Iterator[Tensor]:
    """Call each function with the same state of torch's default generator."""
    for function in functions:
        with seeded(CPU, "repeat"):
            result = function()
        yield result


def expect_repeatable(draw: Callable[[], Tensor], what: str) -> None:
    """Expect two draws under one seed to be equal."""
    first, second = under_one_seed(draw, draw)
    expect(first.equal(second), f"{what} differ under one seed. Draw from torch's default generator only.")
