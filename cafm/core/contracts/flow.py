"""The path between data and noise, and the networks that work on it."""

from typing import Literal, NamedTuple, Protocol, runtime_checkable

import torch
from tensordict import TensorDict
from torch import Tensor

Prediction = Literal["velocity", "data", "noise"]
Output = Literal["field", "scalar"]


class Coefficients(NamedTuple):
    """x_t = α·x + σ·z and its velocity α′·x + σ′·z (Eqs. 1 and 2). Each has the shape of t."""

    alpha: Tensor
    sigma: Tensor
    d_alpha: Tensor
    d_sigma: Tensor


@runtime_checkable
class Interpolant(Protocol):
    """t → α, σ, α′, σ′."""

    def __call__(self, t: Tensor) -> Coefficients: ...


@runtime_checkable
class TimeSampler(Protocol):
    """count → times (count,), or for a discrete objective the pair (source times, target times)."""

    def __call__(self, count: int, device: torch.device) -> Tensor | tuple[Tensor, Tensor]: ...


@runtime_checkable
class Network(Protocol):
    """An `nn.Module`: x (B, ...), t (B,), condition → x's shape, or (B,) as a discriminator.

    Its constructor receives those of `shape`, `classes`, `output` ("field" or "scalar") and `target_time`
    that it names. With `target_time`, `forward` gets the time (B,) at which a step ends as a fourth argument.
    """

    def forward(self, x: Tensor, t: Tensor, condition: TensorDict) -> Tensor: ...


KINDS: dict[str, type] = {"interpolant": Interpolant, "time_sampler": TimeSampler, "network": Network}
