"""A convolutional discriminator for small images."""

import math

from tensordict import TensorDict
from torch import Tensor, nn
from torch.nn import functional

import cafm
from cafm.components.networks.layers import FOURIER_FEATURES, fourier_features, modulate
from cafm.utils.errors import require

CONDITION_WIDTH = 64


@cafm.register("network")
class ConvNet(nn.Module):
    """A discriminator only: two convolutions of stride 2, then `hidden` features of the whole image."""

    def __init__(self, shape: tuple[int, ...], classes: int = 0, width: int = 32, hidden: int = 128) -> None:
        super().__init__()
        require(len(shape) == 3, f"ConvNet needs images, but the samples have the shape {shape}. Use @MLP.")
        require(width > 0 and hidden > 0, "ConvNet.width and ConvNet.hidden must be at least 1.")
        self.padding = (1, 1 + -shape[2] % 4, 1, 1 + -shape[1] % 4)
        positions = math.ceil(shape[1] / 4) * math.ceil(shape[2] / 4)
        self.sizes = [width, width, 2 * width, 2 * width, hidden]
        self.time = nn.Linear(FOURIER_FEATURES, CONDITION_WIDTH)
        self.label = nn.Embedding(classes + 1, CONDITION_WIDTH)
        self.modulation = nn.Linear(CONDITION_WIDTH, sum(self.sizes))
        # As matrix products, the convolutions are quicker to differentiate twice.
        self.fine = nn.Linear(shape[0] * 4 * 4, width)
        self.coarse = nn.Linear(2 * 2 * width, 2 * width)
        self.gather = nn.Linear(2 * width * positions, hidden)
        self.mix = nn.Linear(hidden, hidden)
        self.read_whole = nn.Linear(hidden, 1)
        self.read_places = nn.Linear(2 * width, 1, bias=False)

    def forward(self, x: Tensor, t: Tensor, condition: TensorDict) -> Tensor:
        c = functional.silu(self.time(fourier_features(t)) + self.label(condition["label"]))
        shift1, scale1, shift2, scale2, shift3 = self.modulation(c)[:, None].split(self.sizes, dim=-1)
        h = functional.silu(modulate(self.fine(self._windows(x)), shift1, scale1))
        h = h.view(len(x), -1, self.coarse.in_features)  # each square of 2 × 2 windows becomes one position
        h = functional.silu(modulate(self.coarse(h), shift2, scale2))
        whole = functional.silu(self.gather(h.flatten(1)) + shift3[:, 0])
        whole = whole + functional.silu(self.mix(whole))
        return (self.read_whole(whole) + self.read_places(h.mean(1)))[:, 0]

    def _windows(self, x: Tensor) -> Tensor:
        """Cut x into 4 × 4 windows at stride 2: (B, windows, C · 16), with each square of 2 × 2 in a row."""
        windows = functional.pad(x, self.padding).unfold(2, 4, 2).unfold(3, 4, 2)
        squares = windows.unflatten(3, (-1, 2)).unflatten(2, (-1, 2))  # (B, C, rows, 2, columns, 2, 4, 4)
        return squares.permute(0, 2, 4, 3, 5, 1, 6, 7).reshape(len(x), -1, self.fine.in_features)
