"""A trained generator with everything needed to sample from it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from cafm.core.contracts.data import AnyCondition, ArrayInfo, Codec, Conditioner, Field
from cafm.core.contracts.options import CodecOptions, ConditionerOptions, NetworkOptions
from cafm.core.generator import Generator
from cafm.core.registry import make, written
from cafm.models.conditions import listed, raw_fields, with_fields
from cafm.models.guidance import GuidedField
from cafm.models.noise import Noise
from cafm.models.sampling import Sampling
from cafm.utils.errors import require
from cafm.utils.pictures import is_image
from cafm.utils.precision import arithmetic
from cafm.utils.threads import forward_work, threads_for

Conditions = AnyCondition | Sequence[AnyCondition] | Tensor | TensorDict


@dataclass
class Model:
    """A generator with everything needed to sample from it. `cafm.load` returns one.

    generator: the `nn.Module` that maps (x, t, condition) to a velocity. Its `network` holds the weights.
    shape: that of one sample in the flow's space, such as (4, 32, 32) for latents.
    codec: turns that space back into images.
    conditioner: turns classes or prompts into the network's condition.
    sampling: the sampler, the guidance and the other choices of `Sampling`.

    A condition is a class number, a class name, a prompt, or None for the empty condition. Several are given as
    a sequence, as a tensor of class numbers, or as the TensorDict that `condition` returns. If the model has
    `fields`, a condition is a dictionary of one sample's, with any class as "label" or prompt as "text".
    """

    generator: Generator
    shape: tuple[int, ...]
    codec: Codec
    conditioner: Conditioner
    sampling: Sampling = field(default_factory=lambda: make("Sampling"))

    @property
    def device(self) -> torch.device:
        """The device that holds the weights."""
        return next(self.generator.parameters()).device

    @property
    def batch(self) -> int:
        """How many samples `sample` draws at once by default: from 16 large ones to 1,024 small ones."""
        return min(max(2**18 // math.prod(self.shape), 16), 1024)

    @property
    def any_size(self) -> bool:
        """Whether `with_size` can change the size of the images."""
        return NetworkOptions(self.generator.network).any_size

    @property
    def decoder(self) -> Codec:
        """The codec that decodes samples: `codec`, unless `sampling` names another autoencoder."""
        return self.sampling.decoding(self.codec)

    @property
    def sample_shape(self) -> tuple[int, ...]:
        """The shape of one decoded sample, such as (3, 256, 256)."""
        stride = CodecOptions(self.decoder).stride if len(self.shape) == 3 else None
        probe = (self.shape[0], 2, 2) if stride else self.shape  # a large image takes minutes on a CPU
        with torch.no_grad():
            decoded = self.decoder.decode(torch.zeros(1, *probe, device=self.device)).shape[1:]
        return (decoded[0], *(stride * side for side in self.shape[1:])) if stride else tuple(decoded)

    @property
    def arrays(self) -> ArrayInfo | None:
        """A table's columns and the channels' statistics, if the samples are numbers in their own units."""
        return CodecOptions(self.codec).arrays

    @property
    def draws_images(self) -> bool:
        """Whether the samples are pictures."""
        return not self.arrays and is_image(self.sample_shape)

    @property
    def fields(self) -> Mapping[str, Field]:
        """The further members, such as a mask, that each sample's condition needs."""
        return ConditionerOptions(self.conditioner).fields

    def to(self, device: torch.device | str) -> "Model":
        """Move the weights to `device`, in place, and return the model."""
        self.generator.to(device)
        return self

    def with_sampling(self, **changes: Any) -> "Model":
        """Return a model that shares these weights and samples in another way.

        `changes` are parameters of `Sampling`, as in `with_sampling(guidance=1.3, sampler=cafm.make("Euler"))`.
        """
        return replace(self, sampling=self.sampling.replace(**changes))

    def with_size(self, height: int, width: int) -> "Model":
        """Return a model that shares these weights and draws images of `height` × `width` pixels.

        Raises `UsageError` if the network takes one size only, or if its patches do not divide the sides.
        """
        require(self.any_size, "This model draws samples of one size only.")
        require(min(height, width) > 0, f"The sides must be positive, not {width}×{height}.")
        shape = tuple(self.codec.shape((self.sample_shape[0], height, width)))
        patch = NetworkOptions(self.generator.network).patch
        multiple = height // shape[-2] * patch if isinstance(patch, int) else 1
        require(
            height % multiple == 0 and width % multiple == 0,
            f"This model needs sides that are multiples of {multiple}, not {width}×{height}.",
        )
        return replace(self, shape=shape)

    def protocol(self) -> dict[str, Any]:
        """Return every choice that shapes the samples, as JSON values that can be stored beside them."""
        sampling = self.sampling
        return {
            "protocol": sampling.protocol,
            "sampler": written(sampling.sampler),
            "guidance": sampling.guidance,
            "interval": [float(end) for end in sampling.interval],
            "channels": sampling.channels,
            "noise_scale": float(sampling.noise_scale_for(self.shape)),
            "labels": sampling.labels,
            "decoder": CodecOptions(self.decoder).weights_name,
            "rounding": sampling.rounding,
            "precision": sampling.gpu_precision if self.device.type == "cuda" else "float32",
            **({"shape": list(self.shape)} if self.any_size else {}),
        }

    def velocity(self, x: Tensor, t: Tensor | float, condition: Conditions = None) -> Tensor:
        """Return the unguided velocity dx/dt, in the shape of x. It is differentiable by x.

        x: (B, *shape) in the flow's space, with the weights' type and device.
        t: a number or (B,), from 0 (data) to 1 (noise).
        condition: one for all samples, or one for each.
        """
        dtype = next(self.generator.parameters()).dtype
        require(
            isinstance(x, Tensor) and (x.dtype == dtype or torch.is_autocast_enabled(x.device.type)),
            f"x must be a tensor of the weights' type. Give torch.as_tensor(x, dtype={dtype}).",
        )
        times = torch.as_tensor(t, dtype=x.dtype)
        # Reading times on a GPU would wait for it. The margin is for a solver's rounding.
        require(
            not times.is_cpu or ((times - 0.5).abs() < 0.501).all(),
            "t must lie between 0 (data) and 1 (noise).",
        )
        return self.generator(x, times.to(x.device).expand(len(x)), self.condition(condition).expand(len(x)))

    def sample(
        self,
        condition: Conditions = None,
        seed: int = 0,
        batch: int | None = None,
        noise: Tensor | None = None,
        fields: Mapping[str, Any] | None = None,
    ) -> Tensor:
        """Draw one sample for each condition, and return them decoded as (N, *sample_shape) on `device`.

        Images are floats in about [−1, 1]. Sample i depends only on `seed`, on i and on its condition.

        condition: one condition, or N of them. `[None] * 8` gives eight unconditional samples.
        batch: how many samples go through the network at once.
        noise: (N, *shape), standard normal, to start from. One condition then serves all N. `seed` still gives
            the noise that a stochastic sampler adds on the way.
        fields: for a model that takes fields, each as (N, ...), as in a batch of its data.
        """
        if fields is not None:
            condition = with_fields(self.conditioner, condition, fields)
        conditions: Any = condition if isinstance(condition, TensorDict) else listed(condition)
        if noise is not None:
            noise = torch.as_tensor(noise)
            require(
                noise.shape[1:] == tuple(self.shape) and noise.is_floating_point(),
                f"noise must be floats of the shape (N, {', '.join(map(str, self.shape))}), not {tuple(noise.shape)}.",
            )
            require(
                len(conditions) in (1, len(noise)),
                f"Give one condition, or one for each of the {len(noise)} noises, not {len(conditions)}.",
            )
            if len(conditions) == 1:
                is_list = isinstance(conditions, list)
                conditions = conditions * len(noise) if is_list else conditions.expand(len(noise))
        require(len(conditions), "There is nothing to sample: give at least one condition.")
        indices, batch = range(len(conditions)), batch or self.batch
        spans = [slice(start, start + batch) for start in indices[::batch]]
        parts = ((conditions[s], indices[s], seed, None if noise is None else noise[s]) for s in spans)
        return torch.cat([self.sample_batch(*part) for part in parts])

    @torch.no_grad()
    def sample_batch(
        self, conditions: Conditions, indices: Sequence[int], seed: int, noise: Tensor | None = None
    ) -> Tensor:
        """Draw the samples of `seed` that have the given indices, in one batch, as (len(indices), *sample_shape).

        `conditions` and any `noise` have one entry for each index. Use this to divide a large job among processes.
        """
        if self.sampling.guidance == 1:
            condition, empty = self.condition(conditions), None
        elif isinstance(conditions, TensorDict):
            condition, empty = self.condition(conditions), self.condition(None).expand(len(conditions))
        else:  # prompts are then padded alike, so every rank of a sharded model makes the same calls
            both = self.condition([*listed(conditions), None])
            condition, empty = both[:-1], both[-1:].expand(len(both) - 1)
        if offload := ConditionerOptions(self.conditioner).offload:
            offload()
        velocities = GuidedField(self.generator, self.sampling, condition, empty)
        draw = Noise(seed, indices, self.shape, like=next(self.generator.parameters()))
        first = draw()  # also with given noise, so that the later draws stay the same
        start = self.sampling.noise_scale_for(self.shape) * (first if noise is None else noise.to(first))
        with (
            _evaluating(self.generator),
            arithmetic(self.device, self.sampling.gpu_precision),
            threads_for(forward_work(self.generator, self.shape, len(indices))),
        ):
            x = self.sampling.sampler(velocities, start, draw)
        return self.decoder.decode(x)

    def condition(self, conditions: Conditions) -> TensorDict:
        """Turn N conditions into the TensorDict of batch size N that `generator` takes, on `device`."""
        if isinstance(conditions, TensorDict):
            return conditions.to(self.device)
        values = listed(conditions)
        drop = torch.tensor([value is None for value in values], device=self.device)
        return self.conditioner(raw_fields(self.conditioner, values, self.any_size), drop)


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    """Use evaluation mode inside the block, since dropout would make a sample depend on its batch."""
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for part, training in modes.items():  # `train()` would also thaw the parts that were frozen
            part.training = training
