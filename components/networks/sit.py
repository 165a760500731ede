"""SiT (Ma et al., 2024), and the discriminator that the CAFM paper makes of it."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.nn import functional

import cafm
from cafm.components.networks.layers import Attention, Block, FinalLayer, Norm, make_norm
from cafm.components.networks.transformer import Transformer
from cafm.core.contracts.flow import Output, Prediction
from cafm.core.network import Carry, Stage, initialize_all
from cafm.utils.errors import UsageError

SIZES = {"S": (12, 384), "B": (12, 768), "L": (24, 1024), "XL": (28, 1152)}  # depth, width
HEADS = {384: 6, 768: 12, 1024: 16, 1152: 16}  # by width


@cafm.register("network")
class SiT(Transformer):
    """A diffusion transformer, usually on latents. `depth` and `width` replace those of `size`.

    `norm` defaults to LayerNorm in a generator and RMSNorm in a discriminator. `unused_channels` doubles
    the output as the released weights do. `shortcut` lets a discriminator's last block skip unread tokens.
    With `timed=False` the network is not told the time, which suits one-step AFM and nothing else.
    """

    set_by_size = ("depth", "width", "heads")

    def __init__(
        self,
        shape: tuple[int, ...],
        classes: int = 0,
        output: Output = "field",
        target_time: bool = False,
        size: Literal["S", "B", "L", "XL"] | None = "B",
        patch: int = 2,
        depth: int | None = None,
        width: int | None = None,
        heads: int | None = None,
        norm: Norm | None = None,
        prediction: Prediction = "velocity",
        unused_channels: bool = False,
        shortcut: bool = True,
        timed: bool = True,
    ) -> None:
        depth, width = depth or SIZES[size or "B"][0], width or SIZES[size or "B"][1]
        if not (heads := heads or HEADS.get(width)):
            raise UsageError(f"A SiT of width {width} is no standard size, so SiT.heads must be given.")
        super().__init__(shape, classes, patch, width, heads, target_time, timed)
        self.prediction = prediction
        self.channels = shape[0]
        self.scalar = output == "scalar"
        norm = norm or ("rms" if self.scalar else "layer")
        self.x_embedder = nn.ModuleDict({"proj": nn.Conv2d(shape[0], width, patch, patch)})
        blocks = [Block(width, Attention(width, heads, None), _MLP(width), norm, False) for _ in range(depth)]
        blocks[-1].first_token_only = self.scalar and shortcut
        self.blocks = nn.ModuleList(blocks)
        self.final_layer: nn.Module
        if self.scalar:
            self.dis_embed = nn.Parameter(torch.empty(width))
            self.final_layer = nn.Sequential(make_norm(norm, width), nn.Linear(width, 1, bias=False))
        else:
            channels = 2 * shape[0] if unused_channels else shape[0]
            self.final_layer = FinalLayer(width, patch**2 * channels, norm, False)
        initialize_all(self)

    def stages(self) -> Sequence[Stage]:
        return [self._embed, *self.blocks, self._read]

    def _embed(self, x: Tensor, t: Tensor, condition: TensorDict, *target: Tensor) -> Carry:
        projection: Any = self.x_embedder["proj"]
        h = functional.linear(self.patchify(x), projection.weight.flatten(1), projection.bias)
        h = h + self.pos_embed
        if self.scalar:
            h = torch.cat([self.dis_embed.expand(len(h), 1, -1), h], dim=1)
        return h, self.conditioning(t, condition["label"], *target)

    def _read(self, h: Tensor, c: Tensor) -> Tensor:
        if self.scalar:
            return self.final_layer(h[:, 0])[:, 0]
        output = self.unpatchify(self.final_layer(h, c))
        return -output[:, : self.channels]  # SiT predicts the derivative by its own time, 1 − t


class _MLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, 4 * width)
        self.fc2 = nn.Linear(4 * width, width)

    def forward(self, h: Tensor) -> Tensor:
        return self.fc2(functional.gelu(self.fc1(h), approximate="tanh"))
