"""The Fréchet distance between Gaussians, in float64 and without the root of an unsymmetric matrix."""

import torch
from torch import Tensor

from cafm.core.contracts.evaluation import Moments


class RunningMoments:
    """Accumulates the sums for a mean and a covariance. The sums of several ranks can be added."""

    def __init__(self, width: int, device: torch.device) -> None:
        self.total = torch.zeros(width, dtype=torch.float64, device=device)
        self.products = torch.zeros(width, width, dtype=torch.float64, device=device)

    def add(self, rows: Tensor) -> None:
        """Add rows of the shape (N, width)."""
        rows = rows.double()
        self.total += rows.sum(0)
        self.products.addmm_(rows.T, rows)

    def moments(self, count: int) -> Moments:
        """Compute the mean and the covariance, once `count` rows have been added."""
        mean = self.total / count
        return Moments(mean, (self.products - count * mean.outer(mean)) / (count - 1))


def moments_of(rows: Tensor) -> Moments:
    """Compute the mean and the covariance of rows (N, features), in float64."""
    rows = rows.double()
    return Moments(rows.mean(0), torch.atleast_2d(rows.T.cov()))


def frechet_distance(first: Moments, second: Moments) -> float:
    """Compute ‖μ₁ − μ₂‖² + tr(Σ₁ + Σ₂ − 2(Σ₁Σ₂)^½).

    With Σ = RRᵀ, the trace of the root is the sum of the singular values of R₁ᵀR₂, which is real and
    accurate however singular the covariances are.
    """
    overlap = torch.linalg.svdvals(_factor(first.covariance).T @ _factor(second.covariance)).sum()
    spread = first.covariance.trace() + second.covariance.trace() - 2 * overlap
    return max(float((first.mean - second.mean).square().sum() + spread), 0.0)


def _factor(covariance: Tensor) -> Tensor:
    """R with RRᵀ = covariance."""
    values, vectors = torch.linalg.eigh(covariance)
    # The square root would turn rounding noise of 1e-16 in the null space into errors of 1e-8 each.
    kept = values > values[-1].abs() * len(values) * torch.finfo(values.dtype).eps
    return vectors[:, kept] * values[kept].sqrt()
