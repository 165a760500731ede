"""A trained generator with everything needed to sample from it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from tensordict import TensorDict
from torch import Tensor

from cafm.contracts.data import Codec, Condition, Conditioner
from cafm.contracts.flow import Interpolant
from cafm.contracts.sampling import Sampler
from cafm.generator import Generator
from cafm.randomness import derive_seed

Conditions = Condition | Sequence[Condition] | Tensor | TensorDict


@dataclass
class Model:
    """What `cafm.load` returns."""

    generator: Generator
    shape: tuple[int, ...]  # of one sample in the flow's space
    codec: Codec
    conditioner: Conditioner
    sampler: Sampler

    @property
    def device(self) -> torch.device:
        return next(self.generator.parameters()).device

    def to(self, device: torch.device | str) -> "Model":
        self.generator.to(device)
        return self

    def velocity(self, x: Tensor, t: Tensor | float, condition: Conditions = None) -> Tensor:
        """dx/dt at x (B, ...). `t` and `condition` are one value for all samples, or one each."""
        times = torch.as_tensor(t, dtype=x.dtype, device=x.device).expand(len(x))
        return self.generator(x, times, self.condition(condition).expand(len(x)))

    @torch.no_grad()
    def sample(self, condition: Conditions = None, seed: int = 0) -> Tensor:
        """One decoded sample for each condition. Sample i depends only on the seed, i and its condition."""
        condition = self.condition(condition)
        streams = [torch.Generator().manual_seed(derive_seed(seed, i)) for i in range(len(condition))]
        dtype = next(self.generator.parameters()).dtype

        def draw() -> Tensor:
            return torch.stack([torch.randn(self.shape, generator=s) for s in streams]).to(self.device, dtype)

        return self.codec.decode(self.sampler(_Field(self.generator, condition), draw(), draw))

    def condition(self, conditions: Conditions) -> TensorDict:
        """The networks' form of class numbers, class names or prompts."""
        if isinstance(conditions, TensorDict):
            return conditions
        values = conditions.tolist() if hasattr(conditions, "tolist") else conditions
        values = [values] if values is None or isinstance(values, int | str) else list(values)
        drop = torch.tensor([value is None for value in values], device=self.device)
        return self.conditioner(self.conditioner.parse(values), drop)


@dataclass
class _Field:
    generator: Generator
    condition: TensorDict

    @property
    def interpolant(self) -> Interpolant:
        return self.generator.interpolant

    def __call__(self, x: Tensor, t: float, target: float | None = None) -> Tensor:
        targets = [] if target is None else [x.new_full((len(x),), target)]
        return self.generator(x, x.new_full((len(x),), t), self.condition, *targets)
