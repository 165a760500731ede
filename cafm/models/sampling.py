"""The choices that lead from a generator's weights to 8-bit images."""

from bisect import bisect_right
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from cafm.core.contracts.data import ArrayInfo, Codec, Condition, Conditioner
from cafm.core.contracts.family import GpuPrecision, LabelOrder
from cafm.core.contracts.options import CodecOptions, ConditionerOptions
from cafm.core.contracts.sampling import Sampler
from cafm.core.registry import make, settings, spec_of
from cafm.models.families import sampling_protocol
from cafm.utils.errors import UsageError, require
from cafm.utils.pictures import Rounding, to_bytes
from cafm.utils.randomness import derive_seed

GOLDEN_RATIO = (1 + 5**0.5) / 2


@settings
class Sampling:
    """A named protocol with any of its choices replaced. The default is 50 unguided Heun steps.

    guidance: the scale w in v_u + w·(v_c − v_u); 1 is unguided.
    interval: guidance acts where low < t < high. A high of 1 includes t = 1.
    channels: how many leading channels are guided.
    noise_scale: the standard deviation of the starting noise.
    labels: the classes of a large job: in turn, in equal sorted runs, or independent uniform draws.
    decoder: the autoencoder that decodes latents, in place of the codec's own.
    rounding: how [−1, 1] becomes 8 bits.
    gpu_precision: the network's arithmetic on a GPU. The state, and everything on a CPU, stays float32.
    """

    def __init__(
        self,
        protocol: str = "default",
        sampler: Sampler | None = None,
        guidance: float = 1.0,
        interval: tuple[float, float] | None = None,
        channels: int | None = None,
        noise_scale: float | None = None,
        labels: LabelOrder | None = None,
        decoder: str | None = None,
        rounding: Rounding | None = None,
        gpu_precision: GpuPrecision | None = None,
    ) -> None:
        self._defaults = defaults = sampling_protocol(protocol)
        self.protocol = protocol
        self.sampler: Sampler = sampler or make(defaults.sampler, steps=defaults.steps)
        self.guidance = float(guidance)
        self.interval = interval or defaults.interval
        self.channels = defaults.channels if channels is None else channels
        self.noise_scale = noise_scale
        self.labels = labels or defaults.labels
        self.decoder = decoder
        self.rounding = rounding or defaults.rounding
        self.gpu_precision = gpu_precision or defaults.gpu_precision
        low, high = self.interval
        require(0 <= self.guidance < torch.inf, f"The guidance scale must be 0 or more, not {guidance}.")
        require(0 <= low < high <= 1, f"The guidance interval needs 0 ≤ low < high ≤ 1, not {low}, {high}.")
        require(channels is None or channels > 0, f"Guide at least one channel, not {channels}.")
        require(
            noise_scale is None or noise_scale > 0, f"The noise scale must be positive, not {noise_scale}."
        )

    def replace(self, **changes: Any) -> "Sampling":
        """Return a copy with other choices, for example `replace(guidance=1.3)`."""
        return make("Sampling", **{**spec_of(self).arguments, **changes})

    def guidance_at(self, t: float) -> float:
        """Return the guidance scale at time t, which is 1 outside the interval."""
        low, high = self.interval
        t = round(t, 9)  # a grid point on the boundary must not fall inside by rounding
        return self.guidance if low < t and (t < high or high == 1) else 1.0

    def noise_scale_for(self, shape: tuple[int, ...]) -> float:
        """Return the standard deviation of the starting noise for samples of this shape."""
        side = self._defaults.noise_side
        return self.noise_scale or (max(1.0, shape[-1] / side) if side else 1.0)

    def decoding(self, codec: Codec) -> Codec:
        """Return the codec that decodes samples. A protocol alone never replaces a user's own VAE."""
        options = CodecOptions(codec)
        wanted = self.decoder or self._defaults.decoders.get(options.weights_name or "")
        if wanted in (None, options.weights_name):
            return codec
        if options.with_decoder is None:
            raise UsageError(f"This model has no autoencoder, so it cannot use the decoder {wanted}.")
        return options.with_decoder(wanted)

    def conditions(
        self, conditioner: Conditioner, count: int, seed: int, arrays: ArrayInfo | None = None
    ) -> list[Condition]:
        """Choose the conditions of `count` samples, for a user who has not given any.

        Classes come equally often, or in the proportions of the table that `arrays` describes.
        """
        if not conditioner.classes:
            return conditioner.examples(count)
        if arrays and len(arrays.class_counts) == conditioner.classes:
            ends = list(accumulate(arrays.class_counts))
            return [bisect_right(ends, self._share(i, count, seed) * ends[-1]) for i in range(count)]
        drawn = ConditionerOptions(conditioner).drawn_classes or range(conditioner.classes)
        classes = len(drawn)
        if self.labels == "random":
            return [drawn[derive_seed(seed, "label", i) % classes] for i in range(count)]
        return [drawn[i * classes // count if self.labels == "sorted" else i % classes] for i in range(count)]

    def _share(self, index: int, count: int, seed: int) -> float:
        """Place a sample in [0, 1). Steps of the golden ratio cover that evenly, however many there are."""
        if self.labels == "random":
            return derive_seed(seed, "label", index) % 2**53 / 2**53
        return (index + 0.5) / count if self.labels == "sorted" else index * GOLDEN_RATIO % 1

    def to_bytes(self, images: Tensor) -> Tensor:
        """Round images in [−1, 1] to uint8."""
        return to_bytes(images, self.rounding)
