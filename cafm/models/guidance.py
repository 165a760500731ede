"""The velocity field that a sampler integrates: a generator with its condition and guidance fixed."""

import torch
from tensordict import TensorDict
from torch import Tensor

from cafm.core.contracts.options import NetworkOptions
from cafm.core.generator import Generator
from cafm.models.sampling import Sampling
from cafm.utils.errors import require


class GuidedField:
    """Applies classifier-free guidance to a generator.

    `empty` is the empty condition for the same samples. Unguided sampling needs none. Where guidance acts,
    both conditions go through the network as one batch of twice the size, if their shapes allow that.
    A network that takes the scale itself gets it as condition["guidance"], in one pass.
    """

    def __init__(
        self, generator: Generator, sampling: Sampling, condition: TensorDict, empty: TensorDict | None = None
    ) -> None:
        self.generator = generator
        self.interpolant = generator.interpolant
        self.sampling = sampling
        self.condition = condition
        self.empty = empty
        self.options = NetworkOptions(generator.network)
        require(
            not self.options.takes_guidance or sampling.channels is None,
            "This model takes the guidance scale as an input, so it cannot guide only some channels.",
        )
        self.both = None  # stays so for prompts that are padded to different lengths
        if empty is not None and all(v.shape == empty[key].shape for key, v in condition.items(True, True)):
            self.both = TensorDict.cat([condition, empty])

    def __call__(self, x: Tensor, t: float, target: float | None = None) -> Tensor:
        times = [min(t, self.generator.latest_time)] if target is None else [t, target]
        scale = self.sampling.guidance_at(t)
        if scale == 1:
            return self._velocity(x, times, self.condition)
        if self.options.takes_guidance:
            return self._velocity(
                x, times, self.condition.copy().set("guidance", x.new_full((len(x),), scale))
            )
        if self.both is not None:
            conditional, null = self._velocity(torch.cat([x, x]), times, self.both).chunk(2)
        else:
            conditional, null = self._velocity(x, times, self.condition), self._velocity(x, times, self.empty)
        velocity = null + scale * (conditional - null)
        if rescale := self.options.rescale_guided:
            velocity = rescale(velocity, conditional)
        if (channels := self.sampling.channels) is not None:
            velocity[:, channels:] = conditional[:, channels:]
        return velocity

    def _velocity(self, x: Tensor, times: list[float], condition: TensorDict | None) -> Tensor:
        t, *target = (x.new_full((len(x),), time) for time in times)
        return self.generator(x, t, condition, *target)
