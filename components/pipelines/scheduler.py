"""A scheduler of diffusers as a sampler, so that cafm draws what the pipeline draws."""

import inspect
import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

import cafm
from cafm.components.interpolants import Linear
from cafm.components.pipelines.schedule import NoiseSchedule
from cafm.core.contracts.flow import Interpolant
from cafm.core.contracts.sampling import VelocityField
from cafm.models.families import pipeline_family
from cafm.utils.errors import UsageError, import_extra, require

Kind = Literal[
    "FlowMatchEulerDiscreteScheduler",
    "DDIMScheduler",
    "DDPMScheduler",
    "DEISMultistepScheduler",
    "DPMSolverMultistepScheduler",
    "DPMSolverSinglestepScheduler",
    "EulerAncestralDiscreteScheduler",
    "EulerDiscreteScheduler",
    "HeunDiscreteScheduler",
    "PNDMScheduler",
    "UniPCMultistepScheduler",
]
FLOW_EULER: Kind = "FlowMatchEulerDiscreteScheduler"


@cafm.register("sampler")
class Scheduler:
    """One of diffusers' schedulers, on the path `Linear` or `NoiseSchedule`. Pipelines bring their own.

    kind, config: its class, and the content of its `scheduler_config.json`.
    shift: for a flow, a fixed shift in place of that of `config`, which may depend on the image's size.
    pipeline: the class of the pipeline whose choice of times it follows.
    """

    def __init__(
        self,
        kind: Kind = FLOW_EULER,
        config: dict[str, Any] | None = None,
        steps: int = 50,
        shift: float | None = None,
        pipeline: str | None = None,
    ) -> None:
        require(steps >= 1, f"Scheduler.steps must be at least 1, not {steps}.")
        self.kind, self.config, self.steps = kind, dict(config or {}), steps
        self.family: Any = pipeline_family(pipeline, "Scheduler.pipeline") if pipeline else None
        self.is_flow = kind == FLOW_EULER or bool(self.config.get("use_flow_sigmas"))
        self._shift_name = "shift" if kind == FLOW_EULER else "flow_shift"
        if shift is not None:
            require(self.is_flow, f"The {kind} follows a diffusion model's noise levels, and takes no shift.")
            require(0 < shift < math.inf, f"Scheduler.shift must be positive, not {shift}.")
            self.config |= {self._shift_name: shift, "use_dynamic_shifting": False}

    def __call__(self, field: VelocityField, noise: Tensor, draw: Callable[[], Tensor]) -> Tensor:
        scheduler = self.build(field.interpolant)
        try:
            scheduler.set_timesteps(self.steps, **self._times(noise.shape))
        except ValueError as error:
            raise UsageError(f"{self.kind} cannot take {self.steps} steps: {error}") from None
        options = {}
        if "generator" in inspect.signature(scheduler.step).parameters:
            options["generator"] = _generators(draw())
        levels = scheduler.config.num_train_timesteps
        state = noise if self.is_flow else noise * scheduler.init_noise_sigma
        for timestep in scheduler.timesteps:
            if self.is_flow:
                output = field(state, float(timestep) / levels)
            else:
                x, t = scheduler.scale_model_input(state, timestep), (float(timestep) + 1) / levels
                output = _as_prediction(scheduler.config.prediction_type, field, x, t)
            state = scheduler.step(output, timestep, state, **options).prev_sample
        return state

    def build(self, path: Interpolant, **changes: Any) -> Any:
        """Build diffusers' scheduler for a model on `path`."""
        require(
            isinstance(path, Linear if self.is_flow else NoiseSchedule),
            f"This {self.kind} does not follow the model's path, {type(path).__name__}. Choose another sampler.",
        )
        config = self.config | (path.config if isinstance(path, NoiseSchedule) else {}) | changes
        return getattr(import_extra("diffusers", "latents"), self.kind).from_config(config)

    def shift_at(self, shape: tuple[int, ...]) -> float:
        """Return the shift of the times for samples of this shape."""
        if self.config.get("use_dynamic_shifting"):
            mu = self._times(shape)["mu"]
            return mu if self.config.get("time_shift_type") == "linear" else math.exp(mu)
        return float(self.config.get(self._shift_name, 1.0)) if self.is_flow else 1.0

    def _times(self, shape: tuple[int, ...]) -> dict[str, Any]:
        """Return the pipeline's arguments for `set_timesteps`."""
        times = {}
        if self.family and self.family.even_times and self.kind == FLOW_EULER:
            times["sigmas"] = [1 - i / self.steps for i in range(self.steps)]
        if self.config.get("use_dynamic_shifting"):
            require(self.family, "A shift that follows the image's size needs Scheduler.pipeline.")
            return times | {"mu": self.family.log_shift(self.config, shape[-2] * shape[-1], self.steps)}
        return times


def _as_prediction(kind: str, field: VelocityField, x: Tensor, t: float) -> Tensor:
    """Turn the field's velocity into the output that a diffusion scheduler expects, where α² + σ² = 1."""
    alpha, sigma, d_alpha, d_sigma = map(float, field.interpolant(torch.tensor(t, dtype=x.dtype)))
    v = field(x, t) / (alpha * d_sigma - d_alpha * sigma)
    return {"v_prediction": v, "epsilon": sigma * x + alpha * v, "sample": alpha * x - sigma * v}[kind]


def _generators(noise: Tensor) -> list[torch.Generator]:
    """Seed a generator from each sample's own noise, so that its further noise does not depend on the batch."""
    seeds = noise.flatten(1)[:, 0].float().contiguous().view(torch.int32)
    return [torch.Generator().manual_seed(seed) for seed in seeds.tolist()]
