"""Latents that another program computed, declared as those of the run's VAE."""

import math
from typing import get_args

import torch
from torch import Tensor

from cafm.core.contracts.data import Codec, LatentForm, Latents
from cafm.core.contracts.options import CodecOptions
from cafm.utils.errors import UsageError, require

PROBE = 1024  # a side that every stride divides
USUAL_SPREAD = 2  # scaled latents have a deviation within this factor of 1


class ForeignLatents:
    """Turns stored arrays of one `LatentForm` into samples in the flow's space."""

    def __init__(self, latents: Latents, stored: tuple[int, ...], codec: Codec) -> None:
        self.form, self.codec = latents.form, codec
        require(CodecOptions(codec).weights_name, "Shards.latents needs their VAE. Set Data.codec=@VAE().")
        channels, rows, _ = codec.shape((3, PROBE, PROBE))
        self.parts = 2 if self.form.startswith("mean") else 1
        require(
            len(stored) >= 3 and math.prod(stored[:-2]) == self.parts * channels,
            f"The VAE's latents have {channels} channels, so the form {self.form!r} needs arrays of the shape "
            f"({self.parts * channels}, h, w), but DATA has {stored}. "
            f"The forms are: {', '.join(get_args(LatentForm))}.",
        )
        self.image_shape = (3, *(side * PROBE // rows for side in stored[-2:]))
        require(
            latents.size is None or self.image_shape[1:] == (latents.size, latents.size),
            f"These latents stand for images of {self.image_shape[2]}×{self.image_shape[1]} pixels, but the "
            f"run's size is {latents.size}. Set Shards.size to match, or to None.",
        )

    def encode(self, stored: Tensor) -> Tensor:
        """Return float32 (B, C, h, w), drawn from the posterior if the arrays describe one."""
        x = self._parts(stored)
        if self.form == "scaled":
            return x[:, 0]
        if self.form == "mean_logvar":
            return self._sampled(x[:, 0], (x[:, 1].clamp(-30, 20) / 2).exp())
        return self._sampled(x[:, 0], x[:, 1] if self.parts == 2 else torch.zeros_like(x[:, 0]))

    def check(self, stored: Tensor) -> None:
        """Refuse some real arrays if their values contradict the declared form."""
        x = self._parts(stored)
        if self.form == "mean_std" and (x[:, 1] < 0).any():
            raise UsageError("These latents have negative deviations. Set Shards.latents='mean_logvar'.")
        if self.form == "mean_logvar" and (x[:, 1] >= 0).all():
            raise UsageError("No log-variance of these latents is negative. Set Shards.latents='mean_std'.")
        means = x[:, 0]
        as_scaled, as_unscaled = (
            float(z.std()) for z in (means, self._sampled(means, torch.zeros_like(means)))
        )
        ours, other = (as_scaled, as_unscaled) if self.form == "scaled" else (as_unscaled, as_scaled)
        if ours and abs(math.log(ours)) > max(math.log(USUAL_SPREAD), abs(math.log(other))):
            remedy = {"scaled": "Set Shards.latents='unscaled'.", "unscaled": "Set Shards.latents='scaled'."}
            raise UsageError(
                f"Read as {self.form!r}, these latents have a deviation of {ours:.2g}, where a model expects about "
                f"1. {remedy.get(self.form, 'They seem to be scaled already: store the posterior unscaled.')}"
            )

    def _parts(self, stored: Tensor) -> Tensor:
        return stored.float().reshape(len(stored), self.parts, -1, *stored.shape[-2:])

    def _sampled(self, mean: Tensor, std: Tensor) -> Tensor:
        """Pass a posterior to the codec as packed shards hold it. It stands in for its mirror image too."""
        return self.codec.encode(torch.stack([mean, std], dim=1)[:, None].expand(-1, 2, -1, -1, -1, -1))
