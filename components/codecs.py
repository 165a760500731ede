"""The spaces in which a flow can live."""

import hashlib
import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import cafm
from cafm.core.generator import per_sample
from cafm.core.registry import rebuild, spec_of
from cafm.models.integrity import checksum
from cafm.models.pipelines import fetch, fetch_part, variant_in
from cafm.utils.errors import UsageError, import_extra, require
from cafm.utils.files import require_not_url, stamp

SD_VAES = ("stabilityai/sd-vae-ft-mse", "stabilityai/sd-vae-ft-ema")
SD_SCALE = 0.18215  # also diffusers' default, where a config.json gives none
GEOMETRY = {**dict.fromkeys(SD_VAES, (4, 8)), "Tongyi-MAI/Z-Image": (16, 8)}  # known without a download
PIXELS_AT_ONCE = {"cpu": 256 * 256, "cuda": 32 * 256 * 256}  # bounds the VAE's activations


@cafm.register("codec")
@dataclass
class Pixels:
    """Images mapped to [−1, 1], and mirrored half of the time if `flip` is set. Floats keep their values."""

    flip: bool = False

    incidental = ("flip",)
    for_arrays = "Standardized"
    bounds = (-1.0, 1.0)

    def shape(self, sample_shape: tuple[int, ...]) -> tuple[int, ...]:
        return sample_shape

    def compress(self, x: Tensor) -> Tensor:
        return x

    def encode(self, compressed: Tensor, mirrored: Tensor | None = None) -> Tensor:
        x = _to_floats(compressed)
        return _choose(x, x.flip(-1), mirrored) if self.flip else x

    def decode(self, x: Tensor) -> Tensor:
        return x


@cafm.register("codec")
class VAE:
    """The latents of a diffusers AutoencoderKL: (posterior sample − shift) × scale. The default is SiT's.

    `model` is a folder or a name on the Hugging Face Hub. Its weights load on first use. `scale` and `shift`
    are numbers, or lists with one for each channel. By default they are those of the VAE's `config.json`.
    """

    autoencoder = "AutoencoderKL"  # a subclass for another of diffusers' gives the last four methods anew
    inherited = ("model", "subfolder", "scale", "shift")
    inferred = ("scale", "shift")
    locations = ("model", "subfolder")
    incidental = ("flip",)

    def __init__(
        self,
        model: str = SD_VAES[0],
        subfolder: str | None = None,
        scale: float | Sequence[float] | None = None,
        shift: float | Sequence[float] | None = None,
        flip: bool = True,
    ) -> None:
        require_not_url(model)
        require(scale is None or np.all(np.greater(scale, 0)), f"VAE.scale must be positive, not {scale}.")
        self.model, self.subfolder, self.flip = model, subfolder, flip
        self.weights_name = model
        self._decoders: dict[str, VAE] = {}
        given = {"scale": scale, "shift": shift}
        self._given = {name: value for name, value in given.items() if value is not None}

    def __eq__(self, other: object) -> bool:
        names = ("model", "subfolder", "flip", "_given")
        return isinstance(other, VAE) and all(getattr(self, name) == getattr(other, name) for name in names)

    @property
    def scale(self) -> float | Sequence[float]:
        """The factor of the latents: the one that was given, or else the VAE's own."""
        return self._given["scale"] if "scale" in self._given else self._configured["scale"]

    @property
    def shift(self) -> float | Sequence[float]:
        """The offset of the latents: the one that was given, or else the VAE's own."""
        return self._given["shift"] if "shift" in self._given else self._configured["shift"]

    @property
    def stride(self) -> int:
        """The pixels along one side of a latent."""
        return self._geometry[1]

    def adopt(self, signature: Mapping[str, Any]) -> None:
        """Take the scale and shift that shards of this VAE were packed with, unless they are set."""
        if signature["model"] == self._identity:
            self._given = {name: signature[name] for name in self.inferred} | self._given

    def with_decoder(self, model: str) -> "VAE":
        """Return a VAE that decodes with `model`, at its own scale and shift unless this one's were changed."""
        if model not in self._decoders:
            try:
                configured = self._configured
            except UsageError:  # this VAE's folder may be gone, and the decoder be its copy
                configured = {}
            changed = {name: value for name, value in self._given.items() if value != configured.get(name)}
            spec = spec_of(self).to_json()
            spec["arguments"] |= {"model": model, "subfolder": None, "scale": None, "shift": None, **changed}
            files = stamp(sorted(Path(model).expanduser().glob("*.*")))
            self._decoders[model] = _shared_vae(json.dumps(spec), files)
        return self._decoders[model]

    def shape(self, sample_shape: tuple[int, ...]) -> tuple[int, ...]:
        channels, stride = self._geometry
        require(
            sample_shape[0] in (1, 3), f"A VAE needs grey or colour images, not samples of {sample_shape}."
        )
        require(
            len(sample_shape) == 3 and not any(side % stride for side in sample_shape[1:]),
            f"The VAE {self.model} needs images whose sides are multiples of {stride}, not {sample_shape}. "
            "Pack them at such a size, and for buckets with the model as --pipeline.",
        )
        return channels, sample_shape[1] // stride, sample_shape[2] // stride

    def compress(self, x: Tensor) -> Tensor:
        """Return (B, views, 2, C, h, w): the posterior's unscaled mean and std, for the image and any mirror image."""
        x = _to_floats(x)
        return torch.stack([self._posterior(view) for view in ([x, x.flip(-1)] if self.flip else [x])], dim=1)

    def encode(self, compressed: Tensor, mirrored: Tensor | None = None) -> Tensor:
        if not self.flip:
            return self._sample_latents(compressed[:, 0])
        require(
            compressed.shape[1] > 1, "These latents were packed without mirror images. Set VAE.flip=False."
        )
        return self._sample_latents(_choose(compressed[:, 0], compressed[:, 1], mirrored))

    def compress_and_encode(self, x: Tensor, mirrored: Tensor | None = None) -> Tensor:
        """Compute `encode(compress(x))`, with the same random numbers, in one pass through the encoder."""
        return self._sample_latents(self._posterior(Pixels(self.flip).encode(x, mirrored)))

    def decode(self, x: Tensor) -> Tensor:
        pixels = x[0, 0].numel() * self.stride**2
        latents = x / self._by_channel(self.scale, x) + self._by_channel(self.shift, x)
        return self._in_chunks(self._images, latents, pixels)

    def signature(self) -> dict[str, Any]:
        return {"model": self._identity, "scale": self.scale, "shift": self.shift}

    @cached_property
    def digest(self) -> str:
        """A digest of the weights as loaded, which is the same for a name on the Hub and for a copy."""
        return checksum(self._network.state_dict())

    @cached_property
    def _identity(self) -> str:
        """The name on the Hub, or for a folder a digest of its weights, so that it may move but not change."""
        folder = self._folder / (self.subfolder or "")
        if not folder.is_dir():
            return "/".join(filter(None, [self.model, self.subfolder]))
        digest = hashlib.sha256()
        for path in sorted(folder.glob("*.safetensors")):
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        return f"sha256:{digest.hexdigest()[:16]}"

    @cached_property
    def _configured(self) -> dict[str, Any]:
        return self._stated_scaling()

    def _by_channel(self, values: float | Sequence[float], latents: Tensor) -> Tensor | float:
        if not isinstance(values, Sequence):
            return values
        require(
            len(values) == latents.shape[1],
            f"VAE.scale and VAE.shift need one number, or one for each of {latents.shape[1]} channels.",
        )
        return latents.new_tensor(values)[:, None, None]

    def _posterior(self, x: Tensor) -> Tensor:
        self.shape(tuple(x.shape[1:]))  # a bucket's sides may not fit, although the square's do
        return self._in_chunks(lambda images: torch.stack(self._moments(images), dim=1), x, x[0, 0].numel())

    def _sample_latents(self, posterior: Tensor) -> Tensor:
        mean, std = posterior.float().unbind(1)
        sample = mean + std * torch.randn(mean.shape, device=mean.device)
        return (sample - self._by_channel(self.shift, sample)) * self._by_channel(self.scale, sample)

    def _in_chunks(self, function: Callable[[Tensor], Tensor], x: Tensor, pixels_each: int) -> Tensor:
        if self._network.device != x.device:
            self._network.to(x.device)
        at_once = max(1, PIXELS_AT_ONCE["cpu" if x.is_cpu else "cuda"] // pixels_each)
        with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
            return torch.cat([function(part) for part in x.float().split(at_once)])

    @property
    def _folder(self) -> Path:
        return Path(self.model).expanduser()

    @property
    def _is_part_on_hub(self) -> bool:
        return bool(self.subfolder) and not self._folder.exists() and not self._folder.is_absolute()

    @cached_property
    def _place(self) -> str:
        """Where diffusers finds it. A pipeline's VAE is downloaded like the pipeline's other parts."""
        if self._is_part_on_hub:
            return str(fetch(self.model, [f"{self.subfolder}/config.json"]))
        return str(self._folder) if self._folder.is_dir() else self.model

    @cached_property
    def _geometry(self) -> tuple[int, int]:
        """The latent channels and the stride."""
        return self._stated_geometry()

    @cached_property
    def _config(self) -> dict[str, Any]:
        return self._fetch("load_config")

    @cached_property
    def _network(self) -> Any:
        if self._is_part_on_hub:
            fetch_part(self.model, self.subfolder or "")
        variant = variant_in(Path(self._place, self.subfolder or ""))
        options = {"use_safetensors": True, "low_cpu_mem_usage": False, "variant": variant}
        # Building the layers draws random numbers, which must not disturb the step that first needs them.
        with torch.random.fork_rng([]), torch.inference_mode(False):
            network, report = self._fetch("from_pretrained", output_loading_info=True, **options)
        require(
            not report["missing_keys"], f"{self.model} does not hold the weights of an {self.autoencoder}."
        )
        return network.eval().requires_grad_(False)

    def _fetch(self, method: str, **options: Any) -> Any:
        autoencoder = getattr(import_extra("diffusers", "latents"), self.autoencoder)
        require(
            self._folder.exists() or not self._folder.is_absolute(),
            f"The VAE {self.model} cannot be loaded: the folder is gone. "
            "Give its new place as VAE.model, --decoder or --pipeline.",
        )
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", module="huggingface_hub")  # about how diffusers calls it
                return getattr(autoencoder, method)(self._place, subfolder=self.subfolder, **options)
        except (OSError, ValueError) as error:
            raise UsageError(
                f"The VAE {self.model} cannot be loaded: {str(error).strip().splitlines()[0]}\nGive a name "
                "on the Hugging Face Hub, or a folder with config.json and weights as safetensors."
            ) from error

    def _stated_scaling(self) -> dict[str, Any]:
        """Return the scale and shift of `config.json`, where diffusers has (sample − mean) / std × factor."""
        config = {} if self.model in SD_VAES else self._config
        factor, shift = config.get("scaling_factor") or SD_SCALE, config.get("shift_factor") or 0.0
        mean, std = config.get("latents_mean"), config.get("latents_std")
        require(
            not (mean and shift),
            f"The VAE {self.model} has both shift_factor and latents_mean, and pipelines use only one. "
            "Set VAE.scale and VAE.shift.",
        )
        return {"scale": [factor / each for each in std] if std else factor, "shift": mean or shift}

    def _stated_geometry(self) -> tuple[int, int]:
        if self.model in GEOMETRY:
            return GEOMETRY[self.model]
        return self._config.get("latent_channels", 4), 2 ** (len(self._config["block_out_channels"]) - 1)

    def _moments(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the standard deviation of the images' unscaled latents."""
        posterior = self._network.encode(
            images.expand(-1, self._network.config.in_channels, -1, -1)
        ).latent_dist
        return posterior.mean, posterior.std

    def _images(self, latents: Tensor) -> Tensor:
        """Decode unscaled latents."""
        return self._network.decode(latents).sample


@lru_cache(1)
def _shared_vae(spec: str, files: str) -> VAE:
    """Build a decoder once for all models of a sweep, and again if the stamp of its `files` changes."""
    return rebuild(json.loads(spec))


def _to_floats(x: Tensor) -> Tensor:
    return x.float() / 127.5 - 1 if x.dtype == torch.uint8 else x.float()


def _choose(plain: Tensor, mirror: Tensor, mirrored: Tensor | None) -> Tensor:
    """Take the mirror image of the samples that `mirrored` (B,) marks, by default of a random half."""
    if mirrored is None:
        mirrored = torch.rand(len(plain), device=plain.device) < 0.5
    return torch.where(per_sample(mirrored, plain), mirror, plain)
