"""Turns a source's batches into the networks' inputs."""

import inspect
import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import cached_property

import torch
from tensordict import TensorDict
from torch import Tensor

from cafm.core.contracts.data import ArrayInfo, Codec, Conditioner, Cursor, Source
from cafm.core.contracts.options import CodecOptions, ConditionerOptions
from cafm.core.generator import per_sample
from cafm.core.registry import settings, spec_of, supply
from cafm.data.signatures import check_codec, check_conditioner
from cafm.data.statistics import ArrayStatistics
from cafm.training.latents import ForeignLatents
from cafm.utils.errors import require
from cafm.utils.pictures import is_image
from cafm.utils.precision import CPU
from cafm.utils.randomness import seeded

MEASURED_SAMPLES, MEASURED_VALUES = 4096, 1 << 22  # of data that was packed without statistics


@settings
class Data:
    """What a run learns from. `batch` is global; `dropout` is the share of samples that lose their condition.

    `margin` clears faint noise from black and white areas. Training sees black as −1 − margin and white as 1 + margin,
    so G's small errors there vanish when a sample is clipped. It does not apply to latents, arrays or floats.
    """

    def __init__(
        self,
        source: Source,
        codec: Codec,
        conditioner: Callable[..., Conditioner],
        batch: int,
        dropout: float = 0.1,
        margin: float = 0.0,
    ) -> None:
        require(batch >= 1, "Data.batch (BATCH) must be at least 1.")
        require(0 <= dropout <= 1, "Data.dropout must lie between 0 and 1.")
        require(0 <= margin <= 1, "Data.margin must lie between 0 and 1.")
        self.source, self.batch, self.dropout, self.margin = source, batch, dropout, margin
        self.info, self.latents = source.info, None
        if self.info.latents:
            self.latents = ForeignLatents(self.info.latents, self.info.shape, codec)
            with seeded(CPU, "latents"):
                self.latents.check(self.first_samples(64)["x"])
            self.info = replace(self.info, shape=self.latents.image_shape)
        self.use_codec(codec)
        self.conditioner: Conditioner = supply(
            conditioner,
            classes=self.info.classes,
            class_names=self.info.class_names,
            empty_classes=self.info.empty_classes,
            fields=dict(self.info.fields),
        )
        check_conditioner(self.info, self.conditioner)
        require(
            not self.info.fields or ConditionerOptions(self.conditioner).fields == self.info.fields,
            f"DATA has the fields {', '.join(self.info.fields)}, but {type(self.conditioner).__name__} would "
            "ignore them. Set Data.conditioner to one that takes `fields` and keeps them as self.fields.",
        )

    def use_codec(self, codec: Codec) -> None:
        """Give a codec what it takes from the data, and refuse one that does not suit it."""
        packed, options = self.info.codec, CodecOptions(codec)
        if packed and options.adopt and packed["component"] == spec_of(codec).name:
            options.adopt(packed["arguments"])
        check_codec(self.info, codec)
        no_images = self.info.arrays or (self.info.floats and self.info.shape[0] not in (1, 3))
        require(
            self.latents or not (options.weights_name and no_images),
            f"DATA holds arrays of shape {self.info.shape}, but a VAE encodes images. If they are its latents, "
            "set Shards.latents to 'scaled', 'unscaled', 'mean_std' or 'mean_logvar'.",
        )
        if options.fit:
            options.fit(self.statistics)
        self.codec, self.shape = codec, tuple(codec.shape(self.info.shape))
        flips = getattr(codec, "flip", False) and not self.latents
        self.mirrors_fields = bool(self.info.fields and flips)
        require(
            not self.mirrors_fields or "mirrored" in inspect.signature(codec.encode).parameters,
            f"{type(codec).__name__} mirrors samples without their fields. Give its `encode` the parameter "
            "`mirrored`, or turn its `flip` off.",
        )

    @property
    def arrays(self) -> ArrayInfo | None:
        """What the samples are, if the codec takes them as arrays in their own units."""
        return CodecOptions(self.codec).arrays

    @property
    def has_images(self) -> bool:
        """Whether the samples are pictures."""
        return not self.arrays and is_image(self.info.shape)

    @cached_property
    def statistics(self) -> ArrayInfo:
        """The statistics that were packed with the data, or else those of some samples."""
        if self.info.arrays:
            return self.info.arrays
        count = max(16, min(MEASURED_SAMPLES, MEASURED_VALUES // math.prod(self.info.shape)))
        x = self.first_samples(min(count, self.info.count or count))["x"]
        return ArrayStatistics([x.double().numpy()]).described(ArrayInfo(), 0 if x.ndim == 2 else None)

    def first_samples(self, count: int) -> TensorDict:
        """Read a batch that is the same on every rank and in every run."""
        with closing(self.source.batches(Cursor(seed=0, batch=count))) as batches:
            return next(batches)

    def prepare(self, fields: TensorDict, device: torch.device) -> tuple[Tensor, TensorDict]:
        """Return a batch's samples in the flow's space, and their condition after dropout."""
        mirrored = torch.rand(len(fields), device=device) < 0.5 if self.mirrors_fields else None
        x = self._with_margin(self.encode(fields, device, mirrored))
        if self.info.fields:
            fields = self._placed(fields, device, mirrored)
        return x, self.conditioner(fields, torch.rand(len(x), device=device) < self.dropout)

    def encode(self, fields: TensorDict, device: torch.device, mirrored: Tensor | None = None) -> Tensor:
        """Return a batch's samples in the flow's space, whether or not they were stored compressed.

        `mirrored` (B,) says which of them the codec mirrors; by default it chooses.
        """
        x, chosen = (
            fields["x"].to(device, non_blocking=True),
            {} if mirrored is None else {"mirrored": mirrored},
        )
        if self.latents:
            return self.latents.encode(x)
        if not self.info.codec and (compress_and_encode := CodecOptions(self.codec).compress_and_encode):
            return compress_and_encode(x, **chosen)
        return self.codec.encode(x if self.info.codec else self.codec.compress(x), **chosen)

    def round_trip(self, fields: TensorDict) -> Tensor:
        """Encode and decode real samples, which gives them as a perfect model would draw them."""
        upright = torch.zeros(len(fields), dtype=torch.bool) if self.mirrors_fields else None
        with seeded(CPU, "real"):
            return self.codec.decode(self.encode(fields, CPU, upright))

    def _with_margin(self, x: Tensor) -> Tensor:
        """Move black and white pixels outwards. Clipping gives back the same image."""
        bounds = CodecOptions(self.codec).bounds if self.margin else None
        if not bounds or not self.has_images or self.info.floats:
            return x
        black, white = bounds
        half_level, margin = (white - black) / 510, self.margin * (white - black) / 2
        return x + margin * ((x > white - half_level).to(x.dtype) - (x < black + half_level).to(x.dtype))

    def _placed(self, fields: TensorDict, device: torch.device, mirrored: Tensor | None) -> TensorDict:
        """Move the further members to the device, and mirror the images and masks among them with their samples."""
        fields = fields.copy()
        for name, field in self.info.fields.items():
            value = fields[name].to(device, non_blocking=True)
            if mirrored is not None and field["kind"] != "array":
                value = torch.where(per_sample(mirrored, value), value.flip(-1), value)
            fields[name] = value
        never = torch.zeros(len(fields), dtype=torch.bool, device=device)
        return fields.set("mirrored", never if mirrored is None else mirrored)
