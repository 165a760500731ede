"""Z-Image (Tongyi, 2025), and the discriminator that the CAFM paper makes of it.

The layers are diffusers', under their own names. Its `forward` loops over samples in Python and offers no
stages, so the sequences are put together here, for whole batches.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.nn import functional

import cafm
from cafm.components.networks.layers import attend
from cafm.components.networks.pooling import AttentionPool
from cafm.core.contracts.flow import Output
from cafm.core.network import Carry, Stage, StagedNetwork, as_carry, initialize_all
from cafm.utils.errors import import_extra, require

CONFIG_NAMES = {  # ours, and diffusers'
    "width": "dim",
    "depth": "n_layers",
    "refiners": "n_refiner_layers",
    "heads": "n_heads",
    "text_width": "cap_feat_dim",
    "axes": "axes_dims",
    "positions": "axes_lens",
    "theta": "rope_theta",
    "time_scale": "t_scale",
    "epsilon": "norm_eps",
    "qk_norm": "qk_norm",
}


@cafm.register("network")
class ZImage(StagedNetwork):
    """A single-stream transformer on images of any size and a text conditioner. The defaults are the 6B model.

    refiners: the blocks that the image and the caption each pass alone.
    axes: how a head's size is split among the rotary axes: caption position, row and column.
    positions: the lengths of diffusers' rotary tables, which matter only in an export.
    padding: both sequences are filled to a multiple of this with learned tokens. diffusers needs 32.
    """

    readout = ("all_final_layer.",)
    any_size = True

    def __init__(
        self,
        shape: tuple[int, ...],
        output: Output = "field",
        width: int = 3840,
        depth: int = 30,
        refiners: int = 2,
        heads: int = 30,
        patch: int = 2,
        text_width: int = 2560,
        axes: Sequence[int] = (32, 48, 48),
        positions: Sequence[int] = (1536, 512, 512),
        theta: float = 256.0,
        time_scale: float = 1000.0,
        epsilon: float = 1e-5,
        qk_norm: bool = True,
        padding: int = 32,
    ) -> None:
        super().__init__()
        require(len(shape) == 3, f"ZImage needs images, but the samples have the shape {shape}.")
        require(
            min(width, depth, heads, patch, text_width, padding, refiners + 1) >= 1,
            "ZImage's sizes must be at least 1; only its refiners may be 0.",
        )
        require(
            len(axes) == len(positions) == 3 and heads * sum(axes) == width and not any(n % 2 for n in axes),
            f"ZImage.axes must be three even numbers whose sum is width / heads = {width / heads:g}.",
        )
        self.patch, self.padding, self.text_width = patch, padding, text_width
        self.axes, self.theta, self.time_scale = tuple(axes), theta, time_scale
        self.scalar = output == "scalar"
        self._grid(shape)
        given = locals()  # the constructor's arguments
        self.config = {theirs: given[ours] for ours, theirs in CONFIG_NAMES.items()}
        self.config |= {"in_channels": shape[0], "n_kv_heads": heads, "all_patch_size": [patch]}
        parts = import_extra("diffusers", "text").ZImageTransformer2DModel(**self.config)

        self.t_embedder, self.all_x_embedder = parts.t_embedder, parts.all_x_embedder
        self.cap_embedder = parts.cap_embedder
        self.x_pad_token, self.cap_pad_token = parts.x_pad_token, parts.cap_pad_token
        self.context_refiner = _adapted(parts.context_refiner, _caption_arguments)
        self.noise_refiner = _adapted(parts.noise_refiner, _image_arguments)
        self.layers = _adapted(parts.layers, _joint_arguments)
        if self.scalar:
            self.out = AttentionPool(width, heads)
        else:
            self.all_final_layer = parts.all_final_layer
        initialize_all(self)

    def stages(self) -> Sequence[Stage]:
        return [self._embed, *self.noise_refiner, self._join, *self.layers, self._read]

    def repeated(self) -> list[nn.Module]:
        return [*self.context_refiner, *super().repeated()]

    def forward(self, x: Tensor, t: Tensor, condition: TensorDict, *target: Tensor) -> Tensor:
        # The image's shape stays out of the carry, so that aspect ratios share their compiled blocks.
        output = super().forward(x, t, condition)
        if self.scalar:
            return output
        rows, columns = self._grid(x.shape)
        patches = output[:, : rows * columns].reshape(len(x), rows, columns, self.patch, self.patch, -1)
        return patches.permute(0, 5, 1, 3, 2, 4).reshape(x.shape)

    def refine(self, condition: TensorDict) -> TensorDict:
        require("text" in condition, "ZImage needs text. Set Data.conditioner = @Prompts or @Words.")
        text, mask = condition["text"].to(self.cap_pad_token.dtype), condition["mask"]
        require(
            text.shape[-1] == self.text_width,
            f"The conditioner gives {text.shape[-1]} features, but ZImage.text_width is {self.text_width}.",
        )
        extra = -mask.shape[1] % self.padding
        text, mask = functional.pad(text, (0, 0, 0, extra)), functional.pad(mask, (0, extra))
        h = torch.where(mask[..., None], self.cap_embedder(text), self.cap_pad_token)

        # Each caption attends to pad tokens up to its own next multiple, whatever the batch holds.
        lengths = mask.sum(1, keepdim=True)
        index = torch.arange(mask.shape[1], device=mask.device)
        attended = index < lengths + -lengths % self.padding
        rotation = self._rotation(functional.pad(index[None, :, None] + 1, (0, 2)))
        rotation = rotation.repeat(len(h), 1, 1, 1, 1)  # forward mode refuses an expanded tensor
        for block in self.context_refiner:
            (h,) = as_carry(block(h, rotation, attended))
        return TensorDict(caption=h, attended=attended, rotation=rotation, batch_size=[len(h)])

    def _embed(self, x: Tensor, t: Tensor, refined: TensorDict) -> Carry:
        rows, columns = self._grid(x.shape)
        patches = x.reshape(len(x), -1, rows, self.patch, columns, self.patch).permute(0, 2, 4, 3, 5, 1)
        h = self.all_x_embedder[f"{self.patch}-1"](patches.reshape(len(x), rows * columns, -1))
        extra = -h.shape[1] % self.padding
        h = torch.cat([h.to(x.dtype), self.x_pad_token.expand(len(x), extra, -1)], dim=1)

        index, attended = torch.arange(rows * columns, device=x.device), refined["attended"]
        positions = torch.broadcast_tensors(
            attended.sum(1, keepdim=True) + 1, index // columns, index % columns
        )
        rotation = self._rotation(functional.pad(torch.stack(positions, dim=-1), (0, 0, 0, extra)))
        c = self.t_embedder((1 - t) * self.time_scale).to(x.dtype)  # it was trained with time reversed
        return h, rotation, c, refined["caption"], attended, refined["rotation"]

    def _join(
        self,
        h: Tensor,
        rotation: Tensor,
        c: Tensor,
        caption: Tensor,
        attended: Tensor,
        caption_rotation: Tensor,
    ) -> Carry:
        mask = functional.pad(attended, (h.shape[1], 0), value=True)
        return torch.cat([h, caption], dim=1), torch.cat([rotation, caption_rotation], dim=1), c, mask

    def _read(
        self, h: Tensor, rotation: Tensor, c: Tensor, mask: Tensor, attended: Tensor, *rest: Tensor
    ) -> Tensor:
        image = h[:, : -attended.shape[1]]
        # Reversed time reverses both the velocity and the derivative along it.
        return -(self.out(image) if self.scalar else self.all_final_layer[f"{self.patch}-1"](image, c))

    def _grid(self, shape: Sequence[int]) -> tuple[int, int]:
        height, width = shape[-2:]
        require(
            height % self.patch == 0 and width % self.patch == 0,
            f"ZImage.patch = {self.patch} does not divide the samples' {height} × {width}.",
        )
        return height // self.patch, width // self.patch

    def _rotation(self, positions: Tensor) -> Tensor:
        """Turn positions (B, L, 3) into cosines and sines (B, L, 1, head size / 2, 2)."""
        exponents = (
            torch.arange(0, n, 2, dtype=torch.float64, device=positions.device) / n for n in self.axes
        )
        angles = torch.cat(
            [positions[..., i, None] * self.theta**-e for i, e in enumerate(exponents)], dim=-1
        )
        return torch.stack([angles.cos(), angles.sin()], dim=-1)[:, :, None].to(self.x_pad_token.dtype)

    def initialize(self, name: str, tensor: Tensor) -> None:
        if name.endswith("bias") or "adaLN_modulation" in name or name.startswith(self.readout):
            nn.init.zeros_(tensor)
        elif name.endswith(("pad_token", "out.emb")):
            nn.init.normal_(tensor, std=0.02)
        elif tensor.ndim == 1:
            nn.init.ones_(tensor)
        else:
            nn.init.kaiming_uniform_(tensor, a=math.sqrt(5))  # as nn.Linear does

    def example_condition(self, count: int) -> TensorDict:
        """Make captions of unequal lengths, for `cafm.check`."""
        mask = torch.arange(count) <= torch.arange(count)[:, None]
        return TensorDict(text=torch.randn(count, count, self.text_width), mask=mask, batch_size=[count])


def _adapted(blocks: nn.ModuleList, arguments: Any) -> nn.ModuleList:
    """Make diffusers' blocks take the carry. `arguments` is a hook that picks a block's inputs from it."""
    block: Any
    for block in blocks:
        block.layer_id = arguments.__name__  # unused by the block; equal blocks are traced once
        block.register_forward_pre_hook(arguments)
        block.attention.set_processor(_RealRotary())
    return blocks


def _caption_arguments(block: nn.Module, carry: Carry) -> tuple[Any, ...]:
    h, rotation, mask = carry
    return h, mask, rotation


def _image_arguments(block: nn.Module, carry: Carry) -> tuple[Any, ...]:
    h, rotation, c, *_ = carry
    return h, None, rotation, c


def _joint_arguments(block: nn.Module, carry: Carry) -> tuple[Any, ...]:
    h, rotation, c, mask, *_ = carry
    return h, mask, rotation, c


class _RealRotary:
    """An attention processor without the complex numbers of diffusers' own, which do not compile."""

    def __call__(
        self,
        attention: Any,
        h: Tensor,
        encoder_hidden_states: None,
        attention_mask: Tensor | None,
        freqs_cis: Tensor,
    ) -> Tensor:
        layers = attention.to_q, attention.to_k, attention.to_v
        query, key, value = (layer(h).unflatten(-1, (attention.heads, -1)) for layer in layers)
        if attention.norm_q is not None:
            query, key = attention.norm_q(query), attention.norm_k(key)
        query, key = (_rotate(x, freqs_cis).to(value.dtype) for x in (query, key))
        mask = None if attention_mask is None else attention_mask[:, None, None]
        return attention.to_out[0](attend(query, key, value, mask))


def _rotate(x: Tensor, rotation: Tensor) -> Tensor:
    (real, imaginary), (cos, sin) = x.unflatten(-1, (-1, 2)).unbind(-1), rotation.unbind(-1)
    return torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], dim=-1).flatten(-2)
