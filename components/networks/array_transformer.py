"""A transformer for samples with any number of axes: signals, fields, clips and volumes."""

import math
from collections.abc import Sequence

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.nn import functional

import cafm
from cafm.components.networks.layers import (
    FOURIER_FEATURES,
    Attention,
    Block,
    FinalLayer,
    LabelEmbedder,
    Norm,
    fourier_features,
    make_norm,
)
from cafm.core.contracts.flow import Output, Prediction
from cafm.core.generator import FLOOR
from cafm.core.network import Carry, Stage, StagedNetwork
from cafm.utils.errors import require

MAX_TOKENS = 16  # by default, unless patches would then hold more values than a token has features


@cafm.register("network")
class ArrayTransformer(StagedNetwork):
    """A transformer on patches of samples (C, ...) with any number of further axes, and learned positions.

    patch: its length along every axis, or along each. By default the longest axes are cut until there are
        16 patches, or more if each would hold more than `width` values. Samples are padded to whole patches.
    """

    readout = ("final_layer.", "head.")
    label_table = "y_embedder.embedding_table.weight"
    floor = FLOOR

    def __init__(
        self,
        shape: tuple[int, ...],
        classes: int = 0,
        output: Output = "field",
        patch: int | Sequence[int] | None = None,
        depth: int = 3,
        width: int = 64,
        heads: int = 2,
        norm: Norm = "rms",
        prediction: Prediction = "data",
    ) -> None:
        super().__init__()
        require(
            min(depth, width, heads) > 0 and width % heads == 0,
            "ArrayTransformer needs a depth of at least 1, and a width that is a multiple of its heads.",
        )
        # A vector is one token, whose entries are its channels.
        self.shape, self.sides, self.prediction = tuple(shape), tuple(shape[1:]) or (1,), prediction
        patches = [patch] * len(self.sides) if isinstance(patch, int) else patch
        self.patches = tuple(patches or _default_patch(self.sides, width // shape[0]))
        require(
            len(self.patches) == len(self.sides) and min(self.patches) > 0,
            f"ArrayTransformer.patch needs one positive length, or one for each of the axes {self.sides}.",
        )
        self.grid = tuple(math.ceil(side / each) for side, each in zip(self.sides, self.patches, strict=True))
        values = shape[0] * math.prod(self.patches)
        self.x_embedder = nn.Linear(values, width)
        self.positions = nn.Parameter(_smooth_positions(self.grid, width))
        self.t_embedder = _mlp(FOURIER_FEATURES, width, width)
        self.y_embedder = LabelEmbedder(classes, width)
        self.blocks = nn.ModuleList(
            Block(width, Attention(width, heads, norm), _mlp(width, 3 * width, width), norm, False)
            for _ in range(depth)
        )
        self.final_layer = FinalLayer(width, values, norm, False) if output == "field" else None
        self.head = None if self.final_layer else nn.Sequential(make_norm(norm, width), nn.Linear(width, 1))

    def stages(self) -> Sequence[Stage]:
        return [self._embed, *self.blocks, self._read]

    def _embed(self, x: Tensor, t: Tensor, condition: TensorDict) -> Carry:
        c = self.t_embedder(fourier_features(t)) + self.y_embedder(condition["label"])
        return self.x_embedder(self._patchify(x)) + self.positions, c

    def _read(self, h: Tensor, c: Tensor) -> Tensor:
        if self.head:
            return self.head(h).mean((1, 2))
        assert self.final_layer
        return self._unpatchify(self.final_layer(h, c))

    def _patchify(self, x: Tensor) -> Tensor:
        """Cut (B, C, *sides) into (B, tokens, C · the values of a patch)."""
        x, axes = x.reshape(len(x), -1, *self.sides), len(self.sides)
        missing = [n * each - side for n, each, side in zip(self.grid, self.patches, self.sides, strict=True)]
        if any(missing):
            x = functional.pad(x, [end for count in reversed(missing) for end in (0, count)])
        x = x.reshape(len(x), -1, *(n for pair in zip(self.grid, self.patches, strict=True) for n in pair))
        x = x.permute(0, *range(2, 2 * axes + 2, 2), *range(1, 2 * axes + 2, 2))  # (B, *grid, C, *patch)
        return x.reshape(len(x), math.prod(self.grid), -1)

    def _unpatchify(self, tokens: Tensor) -> Tensor:
        """Undo `_patchify`."""
        x, axes = tokens.reshape(len(tokens), *self.grid, -1, *self.patches), len(self.sides)
        x = x.permute(0, axes + 1, *(n for axis in range(1, axes + 1) for n in (axis, axis + axes + 1)))
        x = x.reshape(len(x), -1, *(n * each for n, each in zip(self.grid, self.patches, strict=True)))
        return x[:, :, *(slice(side) for side in self.sides)].reshape(len(x), *self.shape)


def _default_patch(sides: Sequence[int], most_values: int) -> list[int]:
    """Double the patch along the axis with the most patches, while there are many and a token can hold it."""
    patch = [1] * len(sides)
    while True:
        grid = [math.ceil(side / each) for side, each in zip(sides, patch, strict=True)]
        if math.prod(grid) <= MAX_TOKENS or 2 * math.prod(patch) > most_values:
            return patch
        patch[max(range(len(grid)), key=lambda axis: (grid[axis], axis))] *= 2


def _smooth_positions(grid: Sequence[int], width: int) -> Tensor:
    """Return random waves over the grid, (tokens, width), so that neighbours start out alike."""
    places = torch.cartesian_prod(*(torch.arange(float(n)) for n in grid)).view(-1, len(grid))
    frequencies = torch.randn(len(grid), width) * max(grid) ** -torch.rand(width)
    return (places @ frequencies + 2 * math.pi * torch.rand(width)).cos()


def _mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.SiLU(), nn.Linear(hidden, outputs))
