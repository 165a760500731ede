"""Super-resolution of the digits: a conditioner and a network that take a further field, a small image.

`python -m cafm.examples.super_resolution` writes the data, digits.npz and digits-test.npz.
"""

from collections.abc import Mapping

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.nn import functional

import cafm
from cafm.components.conditioners import Labels
from cafm.contracts.data import Field
from cafm.contracts.flow import Output


@cafm.register("conditioner")
class SmallImage(Labels):
    """Gives the networks the field "small" in [−1, 1], and no class. The empty condition is an even grey."""

    def __init__(self, fields: Mapping[str, Field]) -> None:
        super().__init__(classes=0)
        self.fields = fields  # their shapes and types, by which `cafm sample` reads a user's files

    def __call__(self, fields: TensorDict, drop: Tensor) -> TensorDict:
        small = fields["small"].to(drop.device) / 127.5 - 1
        return super().__call__(fields, drop).set("small", small.masked_fill(drop[:, None, None, None], 0))


@cafm.register("network")
class Upscaler(nn.Module):
    """Shows a built-in network the enlarged small image as further channels. G is a JiT, and D a ConvNet."""

    prediction = "data"
    floor = 0.05

    def __init__(
        self, shape: tuple[int, ...], output: Output = "field", width: int = 64, depth: int = 3
    ) -> None:
        super().__init__()
        both, self.scalar = (2 * shape[0], *shape[1:]), output == "scalar"
        if self.scalar:
            self.body = cafm.make("ConvNet", shape=both, width=width, hidden=width)
        else:
            sizes = {"patch": 7, "depth": depth, "width": width, "heads": 2, "bottleneck": width}
            self.body = cafm.make("JiT", shape=both, context_tokens=1, context_start=0, **sizes)

    def forward(self, x: Tensor, t: Tensor, condition: TensorDict) -> Tensor:
        enlarged = functional.interpolate(condition["small"].to(x.dtype), x.shape[2:])
        output = self.body(torch.cat([x, enlarged], dim=1), t, condition)
        return output if self.scalar else output[:, : x.shape[1]]


def write_pairs(name: str) -> None:
    """Save built-in digits as NAME.npz, each with its label and a copy of half its size."""
    digits = torch.cat(list(cafm.make("Shards", path=name).once()))
    small = functional.avg_pool2d(digits["x"].float(), 2).round().byte()
    np.savez(f"{name}.npz", images=digits["x"].numpy(), small=small.numpy(), labels=digits["label"].numpy())


if __name__ == "__main__":
    write_pairs("digits")
    write_pairs("digits-test")
