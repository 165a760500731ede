"""The velocity field that a sampler integrates: a generator with its condition and guidance fixed."""

import torch
from tensordict import TensorDict
from torch import Tensor

from cafm.core.generator import Generator
from cafm.models.sampling import Sampling


class GuidedField:
    """One network call for each evaluation: a doubled batch where guidance acts, a plain one elsewhere.

    `empty` is the empty condition for the same samples. Unguided sampling needs none.
    """

    def __init__(
        self, generator: Generator, sampling: Sampling, condition: TensorDict, empty: TensorDict | None = None
    ) -> None:
        self.generator = generator
        self.interpolant = generator.interpolant
        self.sampling = sampling
        self.condition = condition
        self.guided: list[TensorDict] = [] if empty is None else _joined(condition, empty)

    def __call__(self, x: Tensor, t: float, target: float | None = None) -> Tensor:
        times = [min(t, self.generator.latest_time)] if target is None else [t, target]
        scale = self.sampling.guidance_at(t)
        if scale == 1:
            return self._velocity(x, times, self.condition)
        if len(self.guided) == 1:
            conditional, free = self._velocity(torch.cat([x, x]), times, self.guided[0]).chunk(2)
        else:
            conditional, free = (self._velocity(x, times, condition) for condition in self.guided)
        velocity = free + scale * (conditional - free)
        if (channels := self.sampling.channels) is not None:
            velocity[:, channels:] = conditional[:, channels:]
        return velocity

    def _velocity(self, x: Tensor, times: list[float], condition: TensorDict) -> Tensor:
        t, *target = (x.new_full((len(x),), time) for time in times)
        return self.generator(x, t, condition, *target)


def _joined(condition: TensorDict, empty: TensorDict) -> list[TensorDict]:
    """Both as one batch, unless they are padded to different lengths, as prompts may be."""
    if all(value.shape == empty[key].shape for key, value in condition.items(True, True)):
        return [TensorDict.cat([condition, empty])]
    return [condition, empty]
