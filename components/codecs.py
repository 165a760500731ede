"""The spaces in which a flow can live."""

from dataclasses import dataclass

import torch
from torch import Tensor

import cafm


@cafm.register("codec")
@dataclass
class Pixels:
    """Images mapped to [−1, 1], and mirrored half of the time if `flip` is set. Floats keep their values."""

    flip: bool = False

    def shape(self, sample_shape: tuple[int, ...]) -> tuple[int, ...]:
        return sample_shape

    def compress(self, x: Tensor) -> Tensor:
        return x

    def encode(self, compressed: Tensor) -> Tensor:
        x = compressed.float()
        if self.flip:
            mirrored = torch.rand(len(x), 1, 1, 1, device=x.device) < 0.5
            x = torch.where(mirrored, x.flip(-1), x)
        return x / 127.5 - 1 if compressed.dtype == torch.uint8 else x

    def decode(self, x: Tensor) -> Tensor:
        return x
