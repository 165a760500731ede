"""Flow matching."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import cafm
from cafm.core.contracts.training import GENERATOR, Batch, Losses, NetworkBuilder
from cafm.core.generator import interpolate
from cafm.utils.errors import require


@cafm.register("objective")
class FM:
    """Regression on the conditional velocity: mean((u − v)²) (Eq. 5).

    `metric` is a positive definite matrix M over the first axis of a sample (features, or an image's
    channels), for the loss (u − v)ᵀM(u − v) of Appendix C. `sharpness` adds that multiple of the squared
    differences between neighbouring pixels, which is such a metric over space.
    """

    def __init__(self, metric: Sequence[Sequence[float]] | None = None, sharpness: float = 0.0) -> None:
        require(sharpness >= 0, "FM.sharpness cannot be negative.")
        self.sharpness = sharpness
        self.factor = None if metric is None else _cholesky(metric)

    def models(self, build: NetworkBuilder) -> dict[str, nn.Module]:
        size = build.shape[0]
        require(self.factor is None or len(self.factor) == size, f"FM.metric must be {size} × {size} here.")
        require(not self.sharpness or len(build.shape) > 1, "FM.sharpness needs images, not vectors.")
        return {GENERATOR: build.generator()}

    def __call__(self, player: str, models: Mapping[str, Any], batch: Batch, step: int) -> Losses:
        generator = models[GENERATOR]
        x_t, velocity = interpolate(generator.interpolant, batch.x, batch.noise, batch.t)
        predicted, velocity = generator.damped(generator(x_t, batch.t, batch.condition), velocity, batch.t)
        error = predicted - velocity
        if self.factor is not None:
            self.factor = self.factor.to(error)
            error = (error.movedim(1, -1)[..., None] * self.factor).sum(-2).movedim(-1, 1)  # M = LLᵀ
        terms = {"matching": error.square().mean()}
        if self.sharpness:
            edges = sum(error.diff(dim=dim).square().sum() for dim in range(2, error.ndim))
            terms["sharpness"] = self.sharpness * torch.as_tensor(edges) / error.numel()
        return Losses(terms)


def _cholesky(rows: Sequence[Sequence[float]]) -> Tensor:
    require(rows and all(len(row) == len(rows) for row in rows), "FM.metric must be a square matrix.")
    matrix = torch.tensor(rows, dtype=torch.float64)
    factor, failed = torch.linalg.cholesky_ex(matrix)
    require(not failed and matrix.equal(matrix.T), "FM.metric must be symmetric and positive definite.")
    return factor
