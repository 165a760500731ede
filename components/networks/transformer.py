"""What SiT and JiT have in common: patches, positions, conditioning and fresh weights."""

import math

import torch
from torch import Tensor, nn

from cafm.components.networks.layers import LabelEmbedder, TimeEmbedder, frequencies
from cafm.core.generator import FLOOR
from cafm.core.network import StagedNetwork
from cafm.utils.errors import require


class Transformer(StagedNetwork):
    """The base of SiT and JiT. A subclass adds the patch embedding, the blocks and the output layer."""

    readout = ("final_layer.",)
    label_table = "y_embedder.embedding_table.weight"
    floor = FLOOR
    target_tensors = ("span_embedder.",)
    incidental = ("shortcut",)
    pos_embed: Tensor

    def __init__(
        self,
        shape: tuple[int, ...],
        classes: int,
        patch: int,
        width: int,
        heads: int,
        target_time: bool,
        timed: bool = True,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        require(len(shape) == 3, f"{name} needs images, but the samples have the shape {shape}. Use @MLP.")
        require(
            patch > 0 and shape[1] % patch == 0 and shape[2] % patch == 0,
            f"{name}.patch = {patch} does not divide the samples' {shape[1]} × {shape[2]}. Set one that does.",
        )
        require(
            heads > 0 and width > 0 and width % heads == 0 and width % 4 == 0,
            f"{name}.width = {width} must be a multiple of 4 and of {name}.heads = {heads}.",
        )
        self.patch = patch
        self.grid = (shape[1] // patch, shape[2] // patch)
        self.timed = timed
        self.t_embedder = TimeEmbedder(width) if timed else None
        self.y_embedder = LabelEmbedder(classes, width)
        self.span_embedder = TimeEmbedder(width) if timed and target_time else None
        self.register_buffer("pos_embed", torch.empty(1, math.prod(self.grid), width))

    def conditioning(self, t: Tensor, label: Tensor, *target: Tensor) -> Tensor:
        """Return the vector (B, width) that modulates the blocks, from the time, the class and any target time."""
        if self.t_embedder is None:
            return self.y_embedder(label)
        c = self.t_embedder(1 - t) + self.y_embedder(label)  # both were trained with time reversed
        return c + self.span_embedder(t - target[0]) if self.span_embedder else c

    def patchify(self, x: Tensor) -> Tensor:
        """Cut (B, C, H, W) into patches (B, tokens, C · patch²), ordered like a convolution's weights."""
        rows, columns = self.grid
        x = x.reshape(len(x), -1, rows, self.patch, columns, self.patch)
        return x.permute(0, 2, 4, 1, 3, 5).reshape(len(x), rows * columns, -1)

    def unpatchify(self, tokens: Tensor) -> Tensor:
        """Join output patches (B, tokens, patch² · C) into (B, C, H, W)."""
        rows, columns = self.grid
        x = tokens.reshape(len(tokens), rows, columns, self.patch, self.patch, -1)
        return x.permute(0, 5, 1, 3, 2, 4).reshape(len(x), -1, rows * self.patch, columns * self.patch)

    def position_angles(self, omega: Tensor) -> tuple[Tensor, Tensor]:
        """Multiply each token's row and its column by the frequencies `omega`. Each result is (tokens, len(omega))."""
        index = torch.arange(math.prod(self.grid), device=omega.device)[:, None]
        return index // self.grid[1] * omega, index % self.grid[1] * omega

    def initialize(self, name: str, tensor: Tensor) -> None:
        if name == "pos_embed":
            row, column = self.position_angles(frequencies(tensor.shape[-1] // 4, tensor.double()))
            tensor.copy_(torch.cat([column.sin(), column.cos(), row.sin(), row.cos()], dim=1))
        elif name.startswith(_DISCRIMINATOR_HEADS):  # as nn.Linear does, which the authors rely on
            bound = self.pos_embed.shape[-1] ** -0.5
            nn.init.uniform_(tensor, -bound, bound)
        elif name.endswith("bias") or any(part in name for part in _STARTS_AT_ZERO):
            nn.init.zeros_(tensor)
        elif "norm" in name:
            nn.init.ones_(tensor)
        elif name.startswith(_STARTS_SMALL):
            nn.init.normal_(tensor, std=0.02)
        else:
            nn.init.xavier_uniform_(tensor.view(len(tensor), -1))


_DISCRIMINATOR_HEADS = ("final_layer.1.", "proj_out.1.")
_STARTS_AT_ZERO = ("adaLN_modulation", "final_layer.linear", "span_embedder.mlp.2")
_STARTS_SMALL = ("t_embedder", "y_embedder", "span_embedder", "dis_embed", "in_context_posemb")
