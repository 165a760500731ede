"""Decides which values of an image or array are black and white, and converts them to 8 bits."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from cafm.utils.errors import Unreadable

Range = tuple[float, float]  # black and white

BYTES, INTEGERS, FLOATS = "8-bit", "integer", "float"  # the kinds of values; each has one range in a data set
FULL: dict[str, Range] = {BYTES: (0, 255), INTEGERS: (0, 65535), FLOATS: (0, 1)}
FLOAT_RANGES: list[Range] = [(0, 1), (-1, 1), (0, 255)]
INTEGER_RANGES: list[Range] = [(0, 2**bits - 1) for bits in (10, 12, 14, 16)]
# As shares of a range. Any value may exceed it by ROUNDING. Bicubic and Lanczos resizing overshoot at edges,
# so single floats may exceed it by OVERSHOOT, if the mean over all values stays within ROUNDING.
ROUNDING, OVERSHOOT = 0.01, 0.25
FEW_LEVELS = 64  # whole numbers that stay below this count levels, as the 0 to 16 of scikit-learn's digits


def kind_of(values: np.ndarray) -> str:
    """Classify values as `BYTES`, wider `INTEGERS` or `FLOATS`."""
    if values.dtype == np.uint8:
        return BYTES
    return FLOATS if values.dtype.kind == "f" else INTEGERS


def quantize(values: np.ndarray, black_and_white: Range) -> np.ndarray:
    """Map the range from black to white onto uint8, and clip what lies beyond."""
    black, white = black_and_white
    return np.rint((values.astype(float) - black) * 255 / (white - black)).clip(0, 255).astype(np.uint8)


@dataclass
class ValueStats:
    """A summary of a data set's finite values, from which their range is inferred. Summaries can be added."""

    low: float = np.inf
    high: float = -np.inf
    whole: bool = True  # whether all are whole numbers
    count: int = 0
    excess: Counter[Range] = field(default_factory=Counter)  # the summed distance of values from each range

    @classmethod
    def of(cls, values: np.ndarray) -> "ValueStats":
        """Summarize one array."""
        if values.dtype.kind != "f":
            return cls(float(values.min()), float(values.max()), True, values.size)
        values = values[np.isfinite(values)].astype(float)
        if not values.size:
            return cls()
        excess = Counter({bounds: np.abs(values - values.clip(*bounds)).sum() for bounds in FLOAT_RANGES})
        whole = bool((values == np.rint(values)).all())
        return cls(float(values.min()), float(values.max()), whole, values.size, excess)

    def __add__(self, other: "ValueStats") -> "ValueStats":
        low, high = min(self.low, other.low), max(self.high, other.high)
        whole = self.whole and other.whole
        return ValueStats(low, high, whole, self.count + other.count, self.excess + other.excess)

    def range(self, kind: str) -> Range | None:
        """Find the narrowest usual range that holds the values, or None if they leave it in doubt."""
        if kind == BYTES:
            return (0, 1) if self.high == 1 else FULL[BYTES]
        if self.whole and self.low >= 0 and self.high < FEW_LEVELS:
            return 0, max(self.high, 1)
        found = next(filter(self._fits, FLOAT_RANGES + INTEGER_RANGES), None)
        return found if found and self._fills(found) else None

    @property
    def why_unclear(self) -> str:
        """The rest of a message that starts with "the values", for when `range` finds none."""
        return f"run from {self.low:g} to {self.high:g}, which does not tell what is black and what is white"

    def _fits(self, bounds: Range) -> bool:
        black, white = bounds
        beyond = max(black - self.low, self.high - white) / (white - black)
        if self.whole or bounds not in FLOAT_RANGES:
            return beyond <= ROUNDING
        return beyond <= OVERSHOOT and self.excess[bounds] <= ROUNDING * (white - black) * self.count

    def _fills(self, bounds: Range) -> bool:
        """Whether the values use enough of a range. Otherwise they would give black or grey pictures."""
        black, white = bounds
        return self.low <= black / 4 if black < 0 else self.high >= white / 8


@dataclass(frozen=True)
class Scaling:
    """The range of each kind of values. Unless they are `certain`, an image may turn out not to fit them."""

    ranges: Mapping[str, Range] = field(default_factory=dict)  # the others span their FULL range
    certain: bool = False
    unclear: Mapping[str, ValueStats] = field(default_factory=dict)  # the kinds whose range could not be told

    def range_of(self, values: np.ndarray) -> Range:
        """Return the black and the white of these values."""
        kind = kind_of(values)
        return self.ranges.get(kind, FULL[kind])

    def apply(self, values: np.ndarray) -> np.ndarray:
        """Convert values to uint8. Raise `Unreadable` if that would not give the picture that they mean."""
        if not np.isfinite(values).all():
            raise Unreadable("it holds values that are not finite")
        kind, bounds = kind_of(values), self.range_of(values)
        if kind != BYTES and not self.certain:
            self._check_fit(kind, float(values.min()), float(values.max()), *bounds)
        return values if kind == BYTES and bounds == FULL[BYTES] else quantize(values, bounds)

    def _check_fit(self, kind: str, low: float, high: float, black: float, white: float) -> None:
        slack = (white - black) * (OVERSHOOT if kind == FLOATS else ROUNDING)
        remedy = "State the range with `cafm pack --range BLACK WHITE`"
        if kind in self.unclear:
            raise Unreadable(f"the values of all {kind} images {self.unclear[kind].why_unclear}. {remedy}")
        if low < black - slack or high > white + slack:
            raise Unreadable(
                f"its values run from {low:g} to {high:g}, beyond {black:g} to {white:g}. {remedy}"
            )
        # A file this dark must have far fewer bits than the others. With nearly as many, it may just be dark.
        darkest = 4095 if white == 65535 else 1 + OVERSHOOT
        if white >= 255 and 0 < high <= darkest:
            raise Unreadable(f"it would be black: its values reach {high:g} of {white:g}. {remedy}")
