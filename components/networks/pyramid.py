"""A small multi-scale discriminator for samples of any shape, under any condition."""

import math
from itertools import pairwise

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.nn import functional

import cafm
from cafm.components.interpolants import Linear
from cafm.components.networks.layers import FOURIER_FEATURES, fourier_features, modulate
from cafm.core.contracts.flow import Interpolant
from cafm.core.generator import per_sample
from cafm.utils.errors import require
from cafm.utils.windows import MOST_ROTATED, geometry, principal_axes, windows

CONDITION_WIDTH = 64
SUMMARY_WIDTH = 256  # of the vector into which a caption or any other condition is folded
TOP_SIDE = 4  # the grid is halved until no side is longer
WIDEST = 256  # of the first level, unless `width` is set


@cafm.register("network")
class Pyramid(nn.Module):
    """A discriminator only, for vectors, signals, images and clips. It sums a verdict from every scale.

    It cuts the sample into overlapping windows, and merges neighbours until one vector of `hidden` features is left.

    width: of the first level; by default about the number of values in a window.
    whiten: whether it scales each principal component of a window by its spread at time t, as measured on the
        data. It then learns faint, fine detail as quickly as coarse structure.
    """

    any_size = True
    mean: Tensor
    axes: Tensor | None
    variances: Tensor

    def __init__(
        self,
        shape: tuple[int, ...],
        classes: int = 0,
        width: int | None = None,
        hidden: int = 128,
        whiten: bool = True,
    ) -> None:
        super().__init__()
        require(
            hidden > 0 and (width is None or width > 0),
            "Pyramid.width and Pyramid.hidden must be at least 1.",
        )
        values, grid = geometry(shape)
        widths = [width or min(max(values, 24 if grid else hidden), WIDEST)]
        self.merges: list[list[int]] = []  # for each level, how many neighbours it joins along each axis
        while max(grid, default=0) > TOP_SIDE:
            self.merges.append([2 if side > TOP_SIDE else 1 for side in grid])
            grid = tuple(math.ceil(side / n) for side, n in zip(grid, self.merges[-1], strict=True))
            widths.append(max(widths[0], min(2 * widths[-1], hidden)))
        self.top, self.whiten = grid, whiten
        self.path: Interpolant = Linear()
        self.sizes = [*(width for width in widths for _ in ("shift", "scale", "readout")), hidden]

        self.register_buffer("mean", torch.zeros(values))
        self.register_buffer("axes", torch.eye(values) if values <= MOST_ROTATED else None)
        self.register_buffer("variances", torch.ones(values))
        self.time = nn.Linear(FOURIER_FEATURES, CONDITION_WIDTH)
        self.label = nn.Embedding(classes + 1, CONDITION_WIDTH)
        self.summary = nn.Linear(SUMMARY_WIDTH, CONDITION_WIDTH, bias=False)
        self.modulation = nn.Linear(CONDITION_WIDTH, sum(self.sizes))
        # As matrix products, the convolutions are quicker to differentiate twice.
        joined = (
            nn.Linear(math.prod(merge) * below, above)
            for merge, (below, above) in zip(self.merges, pairwise(widths), strict=True)
        )
        self.levels = nn.ModuleList([nn.Linear(values, widths[0]), *joined])
        self.gather = nn.Linear(widths[-1] * math.prod(grid), hidden)
        self.mix = nn.Linear(hidden, hidden)
        self.verdict = nn.Linear(hidden, 1)
        for layer in (*self.levels, self.gather):
            nn.init.normal_(layer.weight, std=layer.in_features**-0.5)
        for parameter in (*self.modulation.parameters(), *self.verdict.parameters()):
            nn.init.zeros_(parameter)  # D starts flat, so that it has nothing to unlearn

    def use_path(self, interpolant: Interpolant) -> None:
        """Take the run's interpolant, for `whiten`."""
        self.path = interpolant

    def fit(self, x: Tensor) -> None:
        """Measure the windows of clean samples (N, ...), for `whiten`."""
        measured = principal_axes(windows(x).flatten(0, -2))
        for buffer, value in zip((self.mean, self.axes, self.variances), measured, strict=True):
            if buffer is not None and value is not None:
                buffer.copy_(value)

    def forward(self, x: Tensor, t: Tensor, condition: TensorDict) -> Tensor:
        *by_level, top_shift = self.modulation(self._embed(t, condition)).split(self.sizes, dim=1)
        h = self._whitened(windows(x), t) if self.whiten else windows(x)
        total = torch.zeros_like(t)
        for level, layer in enumerate(self.levels):
            shift, scale, readout = by_level[3 * level : 3 * level + 3]
            h = layer(_merged(h, self.merges[level - 1]) if level else h)
            positions = h.reshape(len(h), -1, h.shape[-1])
            positions = functional.silu(modulate(positions, shift[:, None], scale[:, None]))
            total = total + (positions.mean(1) * readout).sum(1)
            h = positions.view_as(h)
        whole = functional.silu(self.gather(self._on_top_grid(h).flatten(1)) + top_shift)
        return total + self.verdict(whole + functional.silu(self.mix(whole)))[:, 0]

    def _embed(self, t: Tensor, condition: TensorDict) -> Tensor:
        c, has_text = self.time(fourier_features(t)), "text" in condition.keys()  # noqa: SIM118
        for name, value in sorted(condition.items(), key=lambda item: item[0]):
            if name == "label":
                c = c + self.label(value)
            elif name == "text":
                c = c + self.summary(_folded((value * condition["mask"][..., None]).to(t.dtype).sum(1)))
            elif isinstance(value, Tensor) and not (name == "mask" and has_text):
                c = c + self.summary(_folded(value.to(t.dtype).reshape(len(t), -1)))
        return functional.silu(c)

    def _whitened(self, h: Tensor, t: Tensor) -> Tensor:
        """Give each principal component of x_t = α·x + σ·z the variance 1."""
        with torch.autocast(h.device.type, enabled=False):  # rounding would drown the faint components
            alpha, sigma, _, _ = self.path(per_sample(t, h))
            h = h - alpha * self.mean
            h = h if self.axes is None else h @ self.axes
            return h * (alpha.square() * self.variances + sigma.square()).rsqrt()

    def _on_top_grid(self, h: Tensor) -> Tensor:
        """Pool the last level of a sample of another size or aspect ratio to the usual grid."""
        if h.shape[1:-1] == self.top:
            return h
        pool = getattr(functional, f"adaptive_avg_pool{len(self.top)}d")
        return pool(h.movedim(-1, 1), self.top).movedim(1, -1)


def _merged(h: Tensor, counts: list[int]) -> Tensor:
    """Join the features of `counts` neighbours along each axis of h (B, *grid, width)."""
    sides, axes = h.shape[1:-1], len(counts)
    if any(missing := [-side % count for side, count in zip(sides, counts, strict=True)]):
        h = functional.pad(h, [0, 0, *(n for extra in reversed(missing) for n in (0, extra))])
    for axis in reversed(range(axes)):
        h = h.unflatten(axis + 1, (-1, counts[axis]))
    return h.permute(0, *range(1, 2 * axes, 2), *range(2, 2 * axes + 1, 2), -1).flatten(axes + 1)


def _folded(values: Tensor) -> Tensor:
    """Sum values (B, any width) into SUMMARY_WIDTH slots, with a root mean square of at most 1."""
    values = functional.pad(values, (0, -values.shape[1] % SUMMARY_WIDTH))
    slots = values.unflatten(1, (-1, SUMMARY_WIDTH)).sum(1)
    return slots * (slots.square().mean(1, keepdim=True) + 1).rsqrt()
