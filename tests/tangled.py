"""Plain modules whose `forward` does all that makes wrapping their blocks hard."""

from torch import nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.qkv, self.time = (
            nn.LayerNorm(width),
            nn.Linear(width, 3 * width),
            nn.Linear(width, width),
        )
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.gain = 0.5

    def forward(self, h, c, *, extra=None, scale=1.0):
        q, k, v = self.qkv(self.norm(h) + self.time(c)[:, None])[:, None].chunk(3, dim=-1)
        h = h + scale * functional.scaled_dot_product_attention(q, k, v)[:, 0]
        h = h + self.mlp(h if extra is None else h + extra["skip"][0])
        return h, None, {"mean": h.mean(1), "same": c}


class Unlisted(nn.Module):
    def __init__(self, shape, classes=0, output="field", depth=2, width=8):
        super().__init__()
        self.scalar = output == "scalar"
        self.embed, self.time = nn.Linear(shape[0], width), nn.Linear(1, width)
        self.label, self.caption = nn.Embedding(classes + 1, width), Block(width)
        self.down = nn.ModuleList(Block(width) for _ in range(depth))
        self.up = nn.ModuleList([Block(width)] * 2)  # one block, used twice
        self.head = nn.Linear(width, 1 if self.scalar else shape[0])

    def forward(self, x, t, condition):
        label = self.label(condition["label"])
        c = self.time(t[:, None]).sin() + self.caption(label[:, None], label)[2]["mean"]  # needs no x or t
        h, skips = self.embed(x.flatten(2).mT), []
        for block in self.down:
            assert isinstance(block, Block)
            h, _, rest = block(h, c=c, scale=block.gain)
            skips.append(h)
            c = rest["same"]
        for block in self.up:
            h = h + block(h, c, extra={"skip": [skips.pop().tanh()]})[0]
        out = self.head(h * (1 + c[:, None]))
        return out.mean((1, 2)) if self.scalar else out.mT.reshape(x.shape)


class Tangled(Unlisted):
    def repeated(self):
        return [self.caption, *self.down, *self.up]
