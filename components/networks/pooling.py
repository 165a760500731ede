"""The head that turns a generator's blocks into a discriminator."""

import torch
from torch import Tensor, nn

from cafm.components.networks.layers import RMSNorm, attend


class AttentionPool(nn.Module):
    """One learned query reads the image's tokens (Appendix B). The names are those of the authors' code."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.width, self.heads = width, heads
        self.emb = nn.Parameter(torch.empty(width))
        self.norm = RMSNorm(width, 1e-5, elementwise_affine=False)
        self.attn = nn.ModuleDict({f"proj_{name}": nn.Linear(width, width, bias=False) for name in "qkvo"})
        self.attn.update({f"{name}_norm": RMSNorm(width // heads, 1e-5) for name in "qk"})
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, width))
        self.proj = nn.Linear(width, 1)

    def forward(self, tokens: Tensor) -> Tensor:
        layers, seed, tokens = self.attn, self.emb.expand(len(tokens), 1, -1), self.norm(tokens)
        query, key, value = (
            layers[f"proj_{name}"](x).unflatten(-1, (self.heads, -1))
            for name, x in zip("qkv", (self.norm(seed), tokens, tokens), strict=True)
        )
        h = seed + layers["proj_o"](attend(layers["q_norm"](query), layers["k_norm"](key), value))
        h = h + self.mlp(self.norm(h))
        return self.proj(self.norm(h))[:, 0, 0]
