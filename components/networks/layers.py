"""Layers that the networks share. Attribute names are those of the public checkpoints."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

Norm = Literal["rms", "layer"]
FOURIER_FEATURES = 16


def make_norm(kind: Norm, width: int, weight: bool = False, eps: float = 1e-6) -> nn.Module:
    """Build an RMSNorm or a LayerNorm without a bias, with a learned scale if `weight` is set."""
    if kind == "rms":
        return RMSNorm(width, eps, elementwise_affine=weight)
    return nn.LayerNorm(width, eps, elementwise_affine=weight, bias=False)


class RMSNorm(nn.RMSNorm):
    """RMSNorm in at least float32, whatever the precision of the matrix products around it."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.to(torch.promote_types(x.dtype, torch.float32))).to(x.dtype)


def frequencies(count: int, like: Tensor) -> Tensor:
    """Return 10000^(−i/count) for i below `count`, with the type and the device of `like`."""
    return 10000 ** -(torch.arange(count, device=like.device, dtype=like.dtype) / count)


def fourier_features(t: Tensor) -> Tensor:
    """Return sines and cosines (B, FOURIER_FEATURES) of t (B,), at frequencies from 1 to 30."""
    angles = t[:, None] * torch.logspace(0, 1, FOURIER_FEATURES // 2, base=30, dtype=t.dtype, device=t.device)
    return torch.cat([angles.sin(), angles.cos()], dim=1)


def modulate(h: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """Return h · (1 + scale) + shift, as in adaptive layer norm."""
    return torch.addcmul(shift, h, 1 + scale)


def modulation(width: int, parts: int) -> nn.Sequential:
    """Build the layer that turns a conditioning vector into `parts` shifts, scales and gates."""
    return nn.Sequential(nn.SiLU(), nn.Linear(width, parts * width))


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    """Attend with query, key and value (B, tokens, heads, head size), and return (B, tokens, width)."""
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    return functional.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).flatten(2)


class TimeEmbedder(nn.Module):
    """Embeds times (B,) as (B, width), by an MLP on their sines and cosines."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(256, width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, time: Tensor) -> Tensor:
        angles = time[:, None] * frequencies(128, time)
        return self.mlp(torch.cat([angles.cos(), angles.sin()], dim=1))


class LabelEmbedder(nn.Module):
    """Embeds class numbers (B,) as (B, width). The last row stands for "no class"."""

    def __init__(self, classes: int, width: int) -> None:
        super().__init__()
        self.embedding_table = nn.Embedding(classes + 1, width)

    def forward(self, label: Tensor) -> Tensor:
        return self.embedding_table(label)


class Attention(nn.Module):
    """Multi-head self-attention, optionally with QK norm and a rotary embedding."""

    def __init__(self, width: int, heads: int, head_norm: Norm | None) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.q_norm = make_norm(head_norm, width // heads, weight=True) if head_norm else nn.Identity()
        self.k_norm = make_norm(head_norm, width // heads, weight=True) if head_norm else nn.Identity()
        self.proj = nn.Linear(width, width)

    def forward(self, h: Tensor, rotation: tuple[Tensor, ...], first_token_only: bool) -> Tensor:
        """Attend within h (B, tokens, W). With `first_token_only`, only the first token has a query."""
        if first_token_only and not isinstance(self.qkv, nn.Linear):  # its weight would leave out its adapter
            q, k, v = self.qkv(h).chunk(3, dim=-1)
            q = q[:, :1]
        elif first_token_only:
            sizes = [h.shape[-1], 2 * h.shape[-1]]
            weights, biases = self.qkv.weight.split(sizes), self.qkv.bias.split(sizes)
            q = functional.linear(h[:, :1], weights[0], biases[0])
            k, v = functional.linear(h, weights[1], biases[1]).chunk(2, dim=-1)
        else:
            q, k, v = self.qkv(h).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)) for part in (q, k, v))  # (B, tokens, heads, size)
        q, k = self.q_norm(q), self.k_norm(k)
        if rotation:
            q, k = _rotate(q, *rotation), _rotate(k, *rotation)
        return self.proj(attend(q, k, v))


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each adjacent pair of x (B, tokens, heads, size) by angles (tokens, 1, size / 2).

    The pairs' first members come out before their second ones. That is faster, and q·k does not notice.
    """
    cos, sin = cos[: x.shape[1], :, None], sin[: x.shape[1]]
    halves = x.unflatten(-1, (-1, 2)).mT.contiguous()
    rotated = torch.addcmul(halves * cos, halves.flip(-2), torch.stack([-sin, sin], dim=2))
    return rotated.flatten(-2).to(x.dtype)


class Block(nn.Module):
    """Attention and an MLP, each shifted, scaled and gated by the conditioning vector."""

    def __init__(self, width: int, attn: Attention, mlp: nn.Module, norm: Norm, norm_weight: bool) -> None:
        super().__init__()
        self.norm1 = make_norm(norm, width, norm_weight)
        self.attn = attn
        self.norm2 = make_norm(norm, width, norm_weight)
        self.mlp = mlp
        self.adaLN_modulation = modulation(width, 6)
        self.first_token_only = False  # all that a discriminator reads of its last block

    def forward(self, h: Tensor, c: Tensor, *rest: Tensor) -> Tensor:
        """Transform h (B, tokens, W) under c (B, W). `rest` may begin with a rotary embedding's cos and sin."""
        shift1, scale1, gate1, shift2, scale2, gate2 = self.adaLN_modulation(c)[:, None].chunk(6, dim=-1)
        attended = self.attn(modulate(self.norm1(h), shift1, scale1), rest[:2], self.first_token_only)
        h = torch.addcmul(h[:, :1] if self.first_token_only else h, gate1, attended)
        return torch.addcmul(h, gate2, self.mlp(modulate(self.norm2(h), shift2, scale2)))


class FinalLayer(nn.Module):
    """Maps tokens to output patches, after an adaptive norm."""

    def __init__(self, width: int, outputs: int, norm: Norm, norm_weight: bool) -> None:
        super().__init__()
        self.norm_final = make_norm(norm, width, norm_weight)
        self.adaLN_modulation = modulation(width, 2)
        self.linear = nn.Linear(width, outputs)

    def forward(self, h: Tensor, c: Tensor) -> Tensor:
        shift, scale = self.adaLN_modulation(c)[:, None].chunk(2, dim=-1)
        return self.linear(modulate(self.norm_final(h), shift, scale))
