"""Every choice between a generator's weights and its 8-bit images, and the published sets of choices."""

import json
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from cafm.core.contracts.data import Codec, Condition, Conditioner
from cafm.core.contracts.sampling import Sampler
from cafm.core.registry import make, rebuild, settings, spec_of
from cafm.utils.errors import require
from cafm.utils.files import stamp
from cafm.utils.pictures import Rounding, to_bytes
from cafm.utils.randomness import derive_seed

Name = Literal["default", "sit", "jit"]
LabelOrder = Literal["cycle", "sorted", "random"]
GpuPrecision = Literal["float32", "tf32", "bf16"]


@dataclass(frozen=True)
class _Defaults:
    sampler: str = "Heun"
    steps: int = 50
    interval: tuple[float, float] = (0.0, 1.0)
    channels: int | None = None
    labels: LabelOrder = "cycle"
    rounding: Rounding = "nearest"
    gpu_precision: GpuPrecision = "float32"
    decoders: tuple[tuple[str, str], ...] = ()  # a codec's autoencoder, and the one that decodes for it


_PROTOCOLS = {
    "default": _Defaults(),
    "sit": _Defaults(
        "EulerMaruyama",
        250,
        channels=3,
        labels="random",
        rounding="half_up",
        gpu_precision="tf32",
        decoders=(("stabilityai/sd-vae-ft-mse", "stabilityai/sd-vae-ft-ema"),),  # they share their encoder
    ),
    "jit": _Defaults(interval=(0.0, 0.9), labels="sorted", gpu_precision="bf16"),
}


@settings
class Sampling:
    """A named protocol with any of its choices replaced. The default is 50 unguided Heun steps.

    guidance: the scale w in v_u + w·(v_c − v_u); 1 is unguided.
    interval: guidance acts where low < t < high. A high of 1 includes t = 1.
    channels: how many leading channels are guided.
    noise_scale: the deviation of the starting noise.
    labels: the classes of a large job: in turn, in equal sorted runs, or independent uniform draws.
    decoder: the autoencoder that decodes latents, in place of the codec's own.
    rounding: how [−1, 1] becomes 8 bits.
    gpu_precision: the network's arithmetic on a GPU. The state, and everything on a CPU, stays float32.
    """

    def __init__(
        self,
        protocol: Name = "default",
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
        defaults = _PROTOCOLS[protocol]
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
        """A copy with other choices, for example `replace(guidance=1.3)`."""
        return make("Sampling", **{**spec_of(self).arguments, **changes})

    def guidance_at(self, t: float) -> float:
        low, high = self.interval
        t = round(t, 9)  # a grid point on the boundary must not fall inside by rounding
        return self.guidance if low < t and (t < high or high == 1) else 1.0

    def noise_scale_for(self, shape: tuple[int, ...]) -> float:
        """JiT's noise grows with the image: 1 at 256 px, 2 at 512 px."""
        return self.noise_scale or (max(1.0, shape[-1] / 256) if self.protocol == "jit" else 1.0)

    def decoding(self, codec: Codec) -> Codec:
        """The codec with this protocol's decoder. The protocol itself never replaces a user's own VAE."""
        own = getattr(codec, "model", None)
        wanted = self.decoder or dict(_PROTOCOLS[self.protocol].decoders).get(own or "", own)
        require(own or not wanted, f"This model has no autoencoder, so it cannot use the decoder {wanted}.")
        if not wanted or wanted == own:
            return codec
        decoders = vars(codec).setdefault("_decoders", {})
        if wanted not in decoders:
            spec = spec_of(codec).to_json()
            spec["arguments"] |= codec.for_decoder() if hasattr(codec, "for_decoder") else {}
            files = stamp(sorted(Path(wanted).expanduser().glob("*.*")))
            decoders[wanted] = _with_decoder(json.dumps(spec), wanted, files)
        return decoders[wanted]

    def conditions(self, conditioner: Conditioner, count: int, seed: int) -> list[Condition]:
        """What each of `count` samples shows, when the user has not said."""
        if not conditioner.classes:
            return conditioner.examples(count)
        drawn = getattr(conditioner, "drawn_classes", range(conditioner.classes))
        classes = len(drawn)
        if self.labels == "random":
            return [drawn[derive_seed(seed, "label", i) % classes] for i in range(count)]
        return [drawn[i * classes // count if self.labels == "sorted" else i % classes] for i in range(count)]

    def to_bytes(self, images: Tensor) -> Tensor:
        return to_bytes(images, self.rounding)


@lru_cache(1)
def _with_decoder(codec: str, decoder: str, files: str) -> Codec:
    """The models of a sweep share one decoder, for as long as the stamp of its `files` stays the same."""
    return rebuild(json.loads(codec), model=decoder, subfolder=None)


def named_protocol(name: str, shape: tuple[int, ...]) -> Sampling:
    """The published protocol "sit" or "jit", unguided, for a model whose samples have the given shape."""
    sampling: Sampling = make("Sampling", protocol=name)
    return sampling.replace(noise_scale=sampling.noise_scale_for(shape))
