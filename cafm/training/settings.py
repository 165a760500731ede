"""The settings that a training file binds, besides those of `Data` and of the components."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, ClassVar

import gin
import torch
from torch import Tensor, nn

from cafm.core.contracts.flow import Interpolant, TimeSampler
from cafm.core.contracts.options import OptimizerOptions
from cafm.core.contracts.training import Curve, Objective, OptimizerMethod, Schedule
from cafm.core.registry import make, settings, supply
from cafm.derivatives.attention import Method
from cafm.evaluation import Evaluation
from cafm.models.sampling import Sampling
from cafm.parallel.layout import Parallel
from cafm.training.stopping import EarlyStopping
from cafm.utils.errors import require
from cafm.utils.precision import Precision, storage_type


@settings
@dataclass
class Run:
    """What is trained, and how. A step is one update of either network.

    network: G, and also D unless `discriminator` is set. The scope `discriminator/` reaches D alone.
    init: G's starting weights, as a run's folder or a checkpoint.
    discriminator_init: D's starting weights. Without them D starts from `init`.
    branch: a run or a checkpoint whose whole state this run continues, under its own settings.
    lora: the rank of the adapters that are trained on INIT's frozen weights. None trains all weights.
    lora_base: where the weights under the adapters of INIT, or of a run that continues, are now.
    ema: the decay, per update of G, of the moving average of its weights, which becomes the model.
    stopping: ends the run when its scores stop improving, and makes the best model its result.
    """

    network: Callable[..., nn.Module]
    objective: Objective
    schedule: Schedule
    interpolant: Interpolant
    times: TimeSampler
    sampling: Sampling
    steps: int
    discriminator: Callable[..., nn.Module] | None = None
    init: str | None = None
    discriminator_init: str | None = None
    ema: float = 0.99
    seed: int = 0
    precision: Precision = "float32"
    evaluation: Evaluation | None = None
    branch: str | None = None
    stopping: EarlyStopping | None = None
    lora: int | None = None
    lora_base: str | None = None

    added: ClassVar = {"branch": None, "lora": None}
    adjustable = ("steps", "lora_base")  # the steps within the limits that `length.py` sets

    def __post_init__(self) -> None:
        require(self.steps >= 1, "Run.steps (STEPS) must be at least 1.")
        require(self.lora is None or self.lora >= 1, "Run.lora (LORA) must be at least 1, or None.")
        require(0 <= self.ema < 1, "Run.ema must be at least 0 and below 1.")

    def draw_times(self, count: int, device: torch.device) -> tuple[Tensor, Tensor | None]:
        """Draw `count` times in the run's precision, with their targets if the time sampler draws pairs."""
        drawn, dtype = self.times(count, device), storage_type(self.precision)
        if isinstance(drawn, tuple):
            return drawn[0].to(dtype), drawn[1].to(dtype)
        return drawn.to(dtype), None


@settings
@dataclass
class Optimizer:
    """How one player is optimized: bind it as `generator/Optimizer` or `discriminator/Optimizer`, or for both.

    clip: the largest norm that the whole gradient may have.
    method: a registered optimizer; by default AdamW.
    """

    rate: float | Curve = 1e-4
    betas: tuple[float, float] = (0.9, 0.999)
    weight_decay: float = 0.0
    epsilon: float = 1e-8
    clip: float | None = None
    method: OptimizerMethod | None = None

    OFFERED = ("betas", "weight_decay", "epsilon")  # what a method receives if it names them

    def __post_init__(self) -> None:
        self.method = self.method or make("AdamW")
        require(callable(self.rate) or self.rate >= 0, "Optimizer.rate cannot be negative.")
        require(all(0 <= beta < 1 for beta in self.betas), "Optimizer.betas must be at least 0 and below 1.")
        require(self.clip is None or self.clip > 0, "Optimizer.clip must be positive, or None.")
        require(
            self.weight_decay >= 0 and self.epsilon > 0, "Optimizer needs weight_decay ≥ 0 and epsilon > 0."
        )

    def build(self, parameters: dict[str, nn.Parameter]) -> Any:
        """Make the optimizer of these parameters."""
        assert self.method
        offered = {name: getattr(self, name) for name in self.OFFERED}
        offered["betas"] = tuple(map(float, self.betas))  # torch refuses a mixture of ints and floats
        return supply(partial(self.method, parameters), **offered)

    def state_size(self, parameter: Tensor) -> int:
        """Estimate how many numbers the optimizer keeps for a parameter."""
        state_size = OptimizerOptions(self.method).state_size
        return state_size(parameter, self.betas) if state_size else 2 * parameter.numel()


@settings
@dataclass
class FrozenModel:
    """A model that an objective uses but does not train. Bind it in the model's scope, as `teacher/FrozenModel`.

    init: its weights, as a run's folder or a checkpoint. By default a teacher has those of INIT, and a backbone
        keeps those that its constructor gives it.
    network: by default the one that `init` holds. A teacher whose file does not say has `Run.network`.
    """

    init: str | None = None
    network: Callable[..., nn.Module] | None = None


@settings
@dataclass
class Execution:
    """How a run uses its machines. Any of these may change when it resumes.

    micro_batch: the most samples that one device handles at once; None for its whole share.
    shard_ranks: how many ranks share one copy under FSDP; by default those of one node.
    recompute: activation checkpointing, which trades time for memory.
    compile: None compiles the blocks when the run is long enough to gain from it.
    attention: how D's attention is differentiated twice; "auto" is "plain" up to 512 tokens, then "tiled".
    onednn: whether a CPU's float32 products may go through oneDNN, where that is faster and as exact.
    keep: how many checkpoints stay on disk.
    previews: how many samples a preview shows; by default fewer of large ones. 0 turns previews off.
    """

    micro_batch: int | None = None
    parallel: Parallel = "ddp"
    shard_ranks: int | None = None
    recompute: bool = False
    compile: bool | None = None
    attention: Method = "auto"
    onednn: bool = True
    checkpoint_every: int = 1000
    keep: int = 2
    log_every: int = 100
    preview_every: int | None = 1000
    previews: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value) is int:
                least = 0 if name == "previews" else 1
                require(value >= least, f"Execution.{name} must be at least {least}, not {value}.")
        if self.previews == 0:
            self.previews = self.preview_every = None


Execution.adjustable = tuple(field.name for field in fields(Execution))  # type: ignore[attr-defined]


@gin.register(module="cafm")
def epoch(steps: float | None = None) -> float:
    """In a gin file, `@epoch()` is the number of steps in one pass over the data."""
    require(steps, "@epoch() needs data whose size is known. Count in steps, or set epoch.steps.")
    return steps or 0
