"""Cuts signals, images and clips into small windows, and whitens them."""

import math

import torch
from torch import Tensor
from torch.nn import functional

SIDE, STRIDE = 4, 2
MOST_AXES = 3  # further axes count as channels
MOST_ROTATED = 1024  # larger windows are only scaled, since their covariance would be costly and unreliable
MOST_ROWS = 1 << 20  # of more windows, a sample is measured, which bounds the memory
LEAST_VARIANCE = 1e-4  # as a share of the mean variance


def geometry(shape: tuple[int, ...]) -> tuple[int, tuple[int, ...]]:
    """Return the number of values in a window of such a sample, and the sides of the grid of windows."""
    sides = shape[1:][-MOST_AXES:]
    channels = math.prod(shape) // math.prod(sides)
    return channels * SIDE ** len(sides), tuple(math.ceil(side / STRIDE) for side in sides)


def windows(x: Tensor) -> Tensor:
    """Cut x (B, C, *sides) into overlapping windows (B, *grid, values). A vector is one window."""
    if x.ndim == 2:
        return x
    x = x.flatten(1, max(1, x.ndim - 1 - MOST_AXES))
    axes = range(2, x.ndim)
    x = functional.pad(x, [n for axis in reversed(axes) for n in (1, 1 + x.shape[axis] % 2)], "replicate")
    for axis in axes:
        x = x.unfold(axis, SIDE, STRIDE)
    return x.movedim(1, len(axes) + 1).flatten(len(axes) + 1)


def principal_axes(rows: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
    """Return the mean of rows (N, values), their principal axes as columns, and the variance along each.

    The axes are None, which stands for the values themselves, if there are more than MOST_ROTATED.
    """
    stride = math.ceil(len(rows) / MOST_ROWS) | 1  # an odd one reaches every column of a grid
    rows = rows[::stride].double()
    if rows.shape[1] > MOST_ROTATED:
        variances, axes = rows.var(0, correction=0), None
    else:
        variances, axes = torch.linalg.eigh(torch.atleast_2d(rows.T.cov(correction=0)))
        axes = (axes * axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()).float()  # a definite sign
    least = LEAST_VARIANCE * float(variances.mean()) or 1.0
    return rows.mean(0).float(), axes, variances.clamp(min=least).float()
