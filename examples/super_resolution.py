"""Super-resolution of the digits: a conditioner and a network that take a further field, a small image.

`python super_resolution.py` writes the data: digits.npz and digits-test.npz, with the arrays `images` and `small`.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.nn import functional

import cafm
from cafm.contracts.data import Condition, Field
from cafm.contracts.flow import Output

SMALL_SIDE = 5


@cafm.register("conditioner")
class SmallImage:
    """Gives the networks the field "small", in [−1, 1]. The empty condition is an even grey."""

    classes = 0
    takes_prompts = False

    def __init__(self, fields: Mapping[str, Field]) -> None:
        self.fields = fields  # their shapes and types, by which `cafm sample` reads a user's files

    def __call__(self, fields: TensorDict, drop: Tensor) -> TensorDict:
        small = fields["small"].to(drop.device) / 127.5 - 1
        return TensorDict(small=small.masked_fill(drop[:, None, None, None], 0), batch_size=[len(drop)])

    def parse(self, conditions: Sequence[Condition]) -> TensorDict:
        return TensorDict(batch_size=[len(conditions)])  # there are no classes, and cafm adds the fields

    def examples(self, count: int) -> list[Condition]:
        return [None] * count


@cafm.register("network")
class Upscaler(nn.Module):
    """A residual MLP on the noisy image and the small one. G predicts what the enlarged small image lacks."""

    prediction = "data"
    floor = 0.05
    readout = ("last.",)

    def __init__(
        self, shape: tuple[int, ...], output: Output = "field", width: int = 192, depth: int = 3
    ) -> None:
        super().__init__()
        values = shape[0] * shape[1] * shape[2]
        self.scalar = output == "scalar"
        self.first = nn.Linear(values, width)
        self.context = nn.Sequential(nn.Linear(values + 16, width), nn.SiLU(), nn.Linear(width, width))
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.RMSNorm(width), nn.Linear(width, 2 * width), nn.SiLU(), nn.Linear(2 * width, width)
            )
            for _ in range(depth)
        )
        self.last = nn.Linear(width, 1 if self.scalar else values)

    def forward(self, x: Tensor, t: Tensor, condition: TensorDict) -> Tensor:
        enlarged = functional.interpolate(condition["small"].to(x.dtype), x.shape[2:], mode="bilinear")
        angles = t[:, None] * torch.logspace(0, 1, 8, base=30, dtype=t.dtype, device=t.device)
        context = self.context(torch.cat([enlarged.flatten(1), angles.sin(), angles.cos()], dim=1))
        h = self.first(x.flatten(1))
        for block in self.blocks:
            h = h + block(h + context)
        return self.last(h)[:, 0] if self.scalar else enlarged + self.last(h).view_as(x)


def write_pairs(name: str) -> None:
    """Save built-in digits as NAME.npz, each with its label and its reduction to `SMALL_SIDE` pixels a side."""
    digits = torch.cat(list(cafm.make("Shards", path=name).once()))
    small = functional.adaptive_avg_pool2d(digits["x"].float(), SMALL_SIDE).round().byte()
    np.savez(f"{name}.npz", images=digits["x"].numpy(), small=small.numpy(), labels=digits["label"].numpy())


if __name__ == "__main__":
    write_pairs("digits")
    write_pairs("digits-test")
