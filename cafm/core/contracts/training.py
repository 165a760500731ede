"""Objectives and their parts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

from tensordict import TensorDict
from torch import Tensor, nn

from cafm.utils.errors import UsageError

if TYPE_CHECKING:
    from cafm.core.generator import Generator

GENERATOR = "generator"
DISCRIMINATOR = "discriminator"
ADVANTAGE = "advantage"  # the statistic that says how far D's loss lies below that of guessing


@runtime_checkable
class Curve(Protocol):
    """step → a number, such as a learning rate or a loss weight."""

    def __call__(self, step: int) -> float: ...


def value_at(setting: float | Curve, step: int) -> float:
    return setting(step) if callable(setting) else setting


@runtime_checkable
class Schedule(Protocol):
    """step (from 0) → the name of the player that it updates. A pure function."""

    def __call__(self, step: int) -> str: ...


class Batch(NamedTuple):
    """One micro-batch, with its random draws."""

    x: Tensor  # (B, ...): clean samples in the flow's space
    noise: Tensor  # (B, ...)
    t: Tensor  # (B,)
    condition: TensorDict  # after dropout, so that G and D see the same
    target: Tensor | None = None  # (B,): where a discrete step from t is to arrive
    noise_scale: float = 1.0  # the deviation of `noise`


@dataclass
class Losses:
    """Scalar terms, whose sum is minimised, and scalar statistics, which are only logged."""

    terms: dict[str, Tensor]
    statistics: dict[str, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, value in (*self.terms.items(), *self.statistics.items()):
            if getattr(value, "shape", None) != ():
                raise UsageError(f"The loss term or statistic {name} must be a scalar tensor. Take its mean.")


class NetworkBuilder(Protocol):
    """Builds the configured networks. Arguments replace the run's own, such as `shape`."""

    shape: tuple[int, ...]

    def generator(self, **arguments: Any) -> "Generator": ...

    def discriminator(self, **arguments: Any) -> nn.Module: ...


@runtime_checkable
class Objective(Protocol):
    """Names the players' models, and gives one player's losses. The loop owns the backward pass.

    Only the model of `player` has trainable parameters during the call.
    If it is an `nn.Module`, its buffers are saved in checkpoints.
    """

    def models(self, build: NetworkBuilder) -> dict[str, nn.Module]: ...

    def __call__(self, player: str, models: Mapping[str, nn.Module], batch: Batch, step: int) -> Losses: ...


class Verdict(NamedTuple):
    logits: Tensor  # (K, B), one row for each candidate
    potential: Tensor  # (B,), D's own value


@runtime_checkable
class Formulation(Protocol):
    """An `nn.Module` that owns D and judges K velocities (K, B, ...) at x (B, ...) and t (B,).

    Its constructor receives `build`, a `NetworkBuilder`.
    """

    def forward(self, x: Tensor, t: Tensor, condition: TensorDict, velocities: Tensor) -> Verdict: ...


@runtime_checkable
class Contrastive(Protocol):
    """Logits (B,) of real and generated candidates → each player's scalar loss."""

    def discriminator(self, real: Tensor, fake: Tensor) -> Tensor: ...

    def generator(self, real: Tensor, fake: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Contest:
    """The record of one micro-batch of an adversarial objective."""

    candidates: Tensor  # (2, B, ...): what D judged, real then generated
    logits: Tensor  # (2, B)
    potential: Tensor  # (B,)
    velocity: Tensor  # (B, ...): G's
    span: Tensor  # (B,): the time that a step of G covers, at least 0.001; 1 in continuous time
    rescore: Callable[[Tensor], Tensor]  # other candidates (K, b, ...) for the first b samples → (K, b)


@runtime_checkable
class Regularizer(Protocol):
    """contest → a scalar, which is multiplied by `weight` and added to the loss of `player`."""

    player: str
    weight: float | Curve

    def __call__(self, contest: Contest) -> Tensor: ...


KINDS: dict[str, type] = {
    "objective": Objective,
    "formulation": Formulation,
    "contrastive": Contrastive,
    "regularizer": Regularizer,
    "schedule": Schedule,
    "curve": Curve,
}
