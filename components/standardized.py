"""The space of tables, signals, fields and clips: every channel with mean 0 and deviation 1."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

import cafm
from cafm.core.contracts.data import ArrayInfo
from cafm.utils.errors import abridged, require


@cafm.register("codec")
class Standardized:
    """Arrays as (x − mean) / std, with their channels first. Samples come back in the data's units and layout.

    A run chooses it for data that is no images, and fills in from the data, or from INIT, all that is None.
    A channel stays constant, or is rounded, only as long as the data agrees.

    mean, std: one number, or one for each channel. A channel whose std is 0 is constant.
    axis: the axis of a sample that holds its channels. With "none", it gets one of length 1.
    columns, label_column, label_place: a table's header, and the name and the place of its column of classes.
    whole: the places of the columns whose samples are rounded to whole numbers.
    class_counts: the table's rows in each class. Classes are drawn in these proportions.
    """

    inherited = ("mean", "std", "axis", "columns")  # what the weights know
    adjustable = ("label_column", "label_place", "whole", "class_counts")  # what only describes the data
    inferred = (*inherited, *adjustable)
    flip = False

    def __init__(
        self,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        axis: int | Literal["none"] | None = None,
        columns: Sequence[str] | None = None,
        label_column: str | None = None,
        label_place: int | None = None,
        whole: Sequence[int] | None = None,
        class_counts: Sequence[int] | None = None,
    ) -> None:
        require(all(map(math.isfinite, _listed(mean or 0))), "Standardized.mean must be finite.")
        require(all(0 <= x < math.inf for x in _listed(std or 0)), "Standardized.std cannot be negative.")
        self.mean, self.std, self.axis, self.columns = mean, std, axis, columns
        self.label_column, self.label_place, self.whole = label_column, label_place, whole
        self.class_counts = class_counts

    @property
    def arrays(self) -> ArrayInfo:
        """What the decoded samples are."""
        mean, std = _listed(self.mean or 0.0), _listed(1.0 if self.std is None else self.std)
        mean, std = (each * max(len(mean), len(std)) if len(each) == 1 else each for each in (mean, std))
        axis = None if self.axis == "none" else self.axis or 0
        columns, whole = tuple(self.columns or ()), tuple(self.whole or ())
        counts = tuple(self.class_counts or ())
        return ArrayInfo(mean, std, axis, columns, self.label_column, whole, self.label_place or 0, counts)

    def fit(self, data: ArrayInfo) -> None:
        """Take from the data whatever is not set. Refuse a table with other columns."""
        ours = tuple(self.columns or data.columns)
        require(
            not data.columns or ours == data.columns,
            f"The model has the columns {abridged(ours)}, but DATA has {abridged(data.columns)}. "
            "Pack the table with the model's, in its order, as --columns.",
        )
        if self.axis not in (None, "none" if data.axis is None else data.axis):
            require(
                self.mean is not None and self.std is not None,
                "To choose another axis of channels, pack the arrays with --channel-axis.",
            )
        found: dict[str, Any] = vars(data) | {"axis": "none" if data.axis is None else data.axis}
        for name in self.inferred:
            if getattr(self, name) is None:
                setattr(self, name, list(found[name]) if isinstance(found[name], tuple) else found[name])
        if data.columns:
            self.columns = list(data.columns)  # the weights may come from vectors without a header
            self.whole = [place for place in self.whole or () if place in data.whole]
        self._refit_constants(data)

    def _refit_constants(self, data: ArrayInfo) -> None:
        """Give constant channels the data's statistics. Weights have seen only zeros there, so any will suit them."""
        ours = self.arrays
        if 0 in ours.std and (ours.axis, len(ours.mean), len(ours.std)) == (data.axis, *[len(data.std)] * 2):
            chosen = [ours if std else data for std in ours.std]
            self.mean = [each.mean[channel] for channel, each in enumerate(chosen)]
            self.std = [each.std[channel] for channel, each in enumerate(chosen)]

    def shape(self, sample_shape: tuple[int, ...]) -> tuple[int, ...]:
        arrays, sides = self.arrays, list(sample_shape)
        require(
            arrays.axis in (None, *range(len(sides))), f"Samples of {sample_shape} have no axis {self.axis}."
        )
        channels = 1 if arrays.axis is None else sides.pop(arrays.axis)
        require(
            len(arrays.mean) == len(arrays.std) and len(arrays.mean) in (1, channels),
            f"Standardized has statistics of {max(len(arrays.mean), len(arrays.std))} channels, but samples of "
            f"shape {sample_shape} have {channels}. Use data like INIT's, or give one number for each channel.",
        )
        return channels, *sides

    def compress(self, x: Tensor) -> Tensor:
        return x

    def encode(self, compressed: Tensor) -> Tensor:
        axis = self.arrays.axis
        x = compressed[:, None] if axis is None else compressed.movedim(axis + 1, 1)
        mean, std = self._statistics(x)
        return ((x - mean) / std.where(std > 0, 1)).float().contiguous()

    def decode(self, x: Tensor) -> Tensor:
        (mean, std), arrays = self._statistics(x), self.arrays
        x = x * std + mean
        if whole := list(arrays.whole):
            x[:, whole] = x[:, whole].round() + 0  # adding 0 turns −0 into 0
        return x[:, 0] if arrays.axis is None else x.movedim(1, arrays.axis + 1).contiguous()

    def _statistics(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the deviation, shaped to broadcast over x (B, C, ...)."""
        arrays = self.arrays
        both = torch.tensor([arrays.mean, arrays.std], dtype=getattr(torch, arrays.dtype))
        mean, std = both.to(x.device, non_blocking=True).view(2, -1, *[1] * (x.ndim - 2))
        return mean, std


def _listed(values: float | Sequence[float]) -> tuple[float, ...]:
    return tuple(values) if isinstance(values, Sequence) else (values,)
