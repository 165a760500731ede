"""Turns a source's batches into the networks' inputs."""

from collections.abc import Callable

import torch
from tensordict import TensorDict
from torch import Tensor

from cafm.core.contracts.data import Codec, Conditioner, Source
from cafm.core.contracts.options import CodecOptions
from cafm.core.registry import settings, spec_of, supply
from cafm.data.signatures import check_codec, check_conditioner
from cafm.utils.errors import require
from cafm.utils.precision import CPU
from cafm.utils.randomness import seeded


@settings
class Data:
    """What a run learns from. `batch` is global; `dropout` is the share of samples that lose their condition."""

    def __init__(
        self,
        source: Source,
        codec: Codec,
        conditioner: Callable[..., Conditioner],
        batch: int,
        dropout: float = 0.1,
    ) -> None:
        require(batch >= 1, "Data.batch (BATCH) must be at least 1.")
        require(0 <= dropout <= 1, "Data.dropout must lie between 0 and 1.")
        self.source, self.codec, self.batch, self.dropout = source, codec, batch, dropout
        self.info = source.info
        packed, adopt = self.info.codec, CodecOptions(codec).adopt
        if packed and adopt and packed["component"] == spec_of(codec).name:
            adopt(packed["arguments"])
        check_codec(self.info, codec)
        self.shape = tuple(codec.shape(self.info.shape))
        self.conditioner: Conditioner = supply(
            conditioner,
            classes=self.info.classes,
            class_names=self.info.class_names,
            empty_classes=self.info.empty_classes,
        )
        check_conditioner(self.info, self.conditioner)

    def prepare(self, fields: TensorDict, device: torch.device) -> tuple[Tensor, TensorDict]:
        """Return a batch's samples in the flow's space, and their condition after dropout."""
        x = self.encode(fields, device)
        return x, self.conditioner(fields, torch.rand(len(x), device=device) < self.dropout)

    def encode(self, fields: TensorDict, device: torch.device) -> Tensor:
        """Return a batch's samples in the flow's space, whether or not they were stored compressed."""
        x = fields["x"].to(device, non_blocking=True)
        if not self.info.codec and (compress_and_encode := CodecOptions(self.codec).compress_and_encode):
            return compress_and_encode(x)
        return self.codec.encode(x if self.info.codec else self.codec.compress(x))

    def round_trip(self, fields: TensorDict) -> Tensor:
        """Encode and decode real samples, which gives them as a perfect model would draw them."""
        with seeded(CPU, "real"):
            return self.codec.decode(self.encode(fields, CPU))
