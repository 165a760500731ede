"""Objectives and their parts. A "player" is a model with its own optimizer: the generator or the discriminator."""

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
OUTPUT_CHANGE = "output_change"  # the statistic that says how far an update has moved G's velocity


@runtime_checkable
class Curve(Protocol):
    """Gives a number that changes during training, such as a learning rate or a loss weight."""

    def __call__(self, step: int) -> float:
        """Return the value at `step`, which counts from 0. Without `state_dict`, it may depend on nothing else."""


def value_at(setting: float | Curve, step: int) -> float:
    """Return the value at `step` of a setting that is either a constant or a curve."""
    return setting(step) if callable(setting) else setting


@runtime_checkable
class Schedule(Protocol):
    """Decides which player each step updates."""

    def __call__(self, step: int) -> str:
        """Return "generator" or "discriminator" for `step`, which counts from 0.

        Without `state_dict`, the answer may depend on nothing else. With it, the run calls this once a step.
        """


@runtime_checkable
class OptimizerMethod(Protocol):
    """Makes the optimizer of one player."""

    def __call__(self, parameters: dict[str, nn.Parameter]) -> Any:
        """Return a `torch.optim.Optimizer` of the parameters, whose `step` needs no closure.

        Add any of the keywords `betas`, `weight_decay` and `epsilon` to receive those settings of `Optimizer`.
        Before each step, the run sets a group's "lr" to `Optimizer.rate`, times its "lr_scale" if it has one.
        """


class Batch(NamedTuple):
    """One micro-batch, with its random draws."""

    x: Tensor  # (B, ...): clean samples in the flow's space
    noise: Tensor  # (B, ...)
    t: Tensor  # (B,)
    condition: TensorDict  # after dropout, so that G and D see the same
    target: Tensor | None = None  # (B,): where a discrete step from t is to arrive
    noise_scale: float = 1.0  # the standard deviation of `noise`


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
    """Builds the networks that the run configures. Arguments replace the run's own, such as `shape`."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one sample in the flow's space."""

    def generator(self, **arguments: Any) -> "Generator":
        """Build `Run.network`, wrapped so that it returns a velocity."""

    def discriminator(self, **arguments: Any) -> nn.Module:
        """Build `Run.discriminator`, or else `Run.network` with one number as its output."""

    def teacher(self, name: str = "teacher") -> "Generator":
        """Build a frozen generator, as the bindings of `name/FrozenModel` say. By default it has INIT's weights."""

    def backbone(self, name: str = "backbone", **arguments: Any) -> nn.Module:
        """Build the frozen network `name/FrozenModel.network`, whose output may be anything."""


@runtime_checkable
class Objective(Protocol):
    """Defines which models are trained, and the loss of each.

    The loop owns the backward pass. If the objective is an `nn.Module`, its buffers are saved in checkpoints.
    """

    def models(self, build: NetworkBuilder) -> dict[str, nn.Module]:
        """Build each player's model, and any frozen ones. One must be "generator", from `build.generator()`."""

    def __call__(self, player: str, models: Mapping[str, nn.Module], batch: Batch, step: int) -> Losses:
        """Return the losses of `player` on one micro-batch. Only its model is trainable during the call."""


class Verdict(NamedTuple):
    """The discriminator's output for K candidate velocities of each of B samples."""

    logits: Tensor  # (K, B), one row for each candidate
    potential: Tensor  # (B,), D's own value


@runtime_checkable
class Formulation(Protocol):
    """An `nn.Module` that owns D, and defines how D turns a velocity into a logit.

    Its constructor receives `build`, a `NetworkBuilder`.
    """

    def forward(self, x: Tensor, t: Tensor, condition: TensorDict, velocities: Tensor) -> Verdict:
        """Judge K velocities (K, B, ...) at x (B, ...) and t (B,). Return logits (K, B) and D's value (B,)."""


@runtime_checkable
class Contrastive(Protocol):
    """Turns the logits of real and generated candidates into each player's adversarial loss."""

    def discriminator(self, real: Tensor, fake: Tensor) -> Tensor:
        """Return D's scalar loss for logits (B,). It falls as `real` rises and as `fake` falls."""

    def generator(self, real: Tensor, fake: Tensor) -> Tensor:
        """Return G's scalar loss for logits (B,). It falls as `fake` rises."""


@dataclass(frozen=True)
class Contest:
    """What an adversarial objective computed for one micro-batch. Regularizers read it."""

    candidates: Tensor  # (2, B, ...): what D judged, real then generated
    logits: Tensor  # (2, B): D's logits for those
    potential: Tensor  # (B,): D's own value
    velocity: Tensor  # (B, ...): G's velocity
    span: Tensor  # (B,): the time that a step of G covers, at least 0.001; 1 in continuous time
    # The logits (K, b) of other candidates (K, b, ...) of the first b samples.
    rescore: Callable[[Tensor], Tensor]
    # CAFM and AFM fill in the rest. An objective of your own may leave out what its regularizers do not read.
    x_t: Any = None  # (B, ...): G's input
    t: Any = None  # (B,): its time
    condition: Any = None  # a TensorDict of B conditions, after dropout
    target: Tensor | None = None  # (B, ...): what flow matching compares `velocity` with; None under AFM
    models: Mapping[str, Any] = field(default_factory=dict)  # the players' and the frozen ones, by name


@runtime_checkable
class Regularizer(Protocol):
    """Adds a term, multiplied by `weight`, to the loss of `player`: "generator" or "discriminator"."""

    player: str
    weight: float | Curve

    def __call__(self, contest: Contest) -> Tensor:
        """Return the term as a scalar, without its weight."""
