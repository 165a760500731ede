"""JiT (Li and He, 2025), and the discriminator that the CAFM paper makes of it."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.nn import functional

import cafm
from cafm.components.networks.layers import Attention, Block, FinalLayer, Norm, frequencies, make_norm
from cafm.components.networks.transformer import Transformer
from cafm.core.contracts.flow import Output, Prediction
from cafm.core.network import Carry, Stage, initialize_all
from cafm.utils.errors import UsageError, require

SIZES = {"B": (12, 768, 128), "L": (24, 1024, 128), "H": (32, 1280, 256)}  # depth, width, bottleneck
HEADS = {768: 12, 1024: 16, 1280: 16}  # by width
CONTEXT_START = {12: 4, 24: 8, 32: 10}  # by depth


@cafm.register("network")
class JiT(Transformer):
    """A transformer on large patches of pixels. `depth`, `width` and `bottleneck` replace those of `size`.

    `context_tokens` class tokens join the sequence before block `context_start`. `shortcut` lets a
    discriminator's last block skip unread tokens.
    """

    set_by_size = ("depth", "width", "heads", "bottleneck", "context_start")

    def __init__(
        self,
        shape: tuple[int, ...],
        classes: int = 0,
        output: Output = "field",
        target_time: bool = False,
        size: Literal["B", "L", "H"] | None = "B",
        patch: int = 16,
        depth: int | None = None,
        width: int | None = None,
        heads: int | None = None,
        bottleneck: int | None = None,
        context_tokens: int = 32,
        context_start: int | None = None,
        norm: Norm = "rms",
        prediction: Prediction = "data",
        shortcut: bool = True,
    ) -> None:
        preset = SIZES[size or "B"]
        depth, width, bottleneck = depth or preset[0], width or preset[1], bottleneck or preset[2]
        if not (heads := heads or HEADS.get(width)):
            raise UsageError(f"A JiT of width {width} is no standard size, so JiT.heads must be given.")
        context_start = CONTEXT_START.get(depth) if context_start is None else context_start
        if context_start is None:
            raise UsageError(
                f"A JiT of depth {depth} is no standard size, so JiT.context_start must be given: "
                "the first block, counted from 0, that sees the class tokens."
            )
        super().__init__(shape, classes, patch, width, heads, target_time)
        require(0 <= context_start < depth, f"JiT.context_start must be below the depth, {depth}.")
        require(context_tokens > 0, "JiT.context_tokens must be at least 1.")
        require(width // heads % 4 == 0, "JiT's rotary embedding needs width / heads to be a multiple of 4.")
        self.prediction = prediction
        self.head_size = width // heads
        self.context_start = context_start
        self.scalar = output == "scalar"
        narrow = nn.Conv2d(shape[0], bottleneck, patch, patch, bias=False)
        self.x_embedder = nn.ModuleDict({"proj1": narrow, "proj2": nn.Conv2d(bottleneck, width, 1)})
        self.in_context_posemb = nn.Parameter(torch.empty(1, context_tokens, width))
        blocks = [
            Block(width, Attention(width, heads, norm), _SwiGLU(width), norm, True) for _ in range(depth)
        ]
        blocks[-1].first_token_only = self.scalar and shortcut
        self.blocks = nn.ModuleList(blocks)
        if self.scalar:
            last_norm = make_norm(norm, width, eps=torch.finfo(torch.float32).eps)
            self.proj_out = nn.Sequential(last_norm, nn.Linear(width, 1))
        else:
            self.final_layer = FinalLayer(width, patch**2 * shape[0], norm, True)
        initialize_all(self)

    def stages(self) -> Sequence[Stage]:
        blocks, start = list(self.blocks), self.context_start
        return [self._embed, *blocks[:start], self._add_context, *blocks[start:], self._read]

    def _embed(self, x: Tensor, t: Tensor, condition: TensorDict, *target: Tensor) -> Carry:
        h = self.patchify(x)
        layer: Any
        for layer in self.x_embedder.values():
            h = functional.linear(h, layer.weight.flatten(1), layer.bias)
        angles = torch.cat(self.position_angles(frequencies(self.head_size // 4, t)), dim=1)[:, None]
        label = condition["label"]
        return h + self.pos_embed, self.conditioning(t, label, *target), angles.cos(), angles.sin(), label

    def _add_context(self, h: Tensor, c: Tensor, cos: Tensor, sin: Tensor, label: Tensor) -> Carry:
        context = self.y_embedder(label)[:, None] + self.in_context_posemb
        in_front = (0, 0, 0, 0, context.shape[1], 0)  # class tokens are not rotated
        cos, sin = functional.pad(cos, in_front, value=1), functional.pad(sin, in_front)
        return torch.cat([context, h], dim=1), c, cos, sin

    def _read(self, h: Tensor, c: Tensor, *rest: Tensor) -> Tensor:
        if self.scalar:
            return self.proj_out(h[:, 0])[:, 0]
        return self.unpatchify(self.final_layer(h[:, self.in_context_posemb.shape[1] :], c))


class _SwiGLU(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = 8 * width // 3
        self.w12 = nn.Linear(width, 2 * hidden)
        self.w3 = nn.Linear(hidden, width)

    def forward(self, h: Tensor) -> Tensor:
        gate, value = self.w12(h).chunk(2, dim=-1)
        return self.w3(functional.silu(gate) * value)
