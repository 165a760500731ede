"""Averages the numbers of training steps."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from cafm.parallel.world import World

LogRow = dict[str, float]


class Meter:
    """Averages numbers over steps and ranks. Only reading them waits for the device."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.values: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, player: str, records: Iterable[Mapping[str, Tensor]]) -> None:
        """Record the numbers of one step."""
        for record in records:
            for name, value in record.items():
                self.values[f"{player}/{name}"].append(value)

    def means(self) -> LogRow:
        """Return the mean of each name's finite values since the last `flush`, or NaN if it had none."""
        totals = []
        for values in self.values.values():
            stacked = torch.stack(values).double()
            finite = stacked.isfinite()
            totals.append(torch.stack([stacked.where(finite, 0).sum(), finite.sum()]))
        sums, counts = self.world.sum(torch.stack(totals).cpu()).T
        return dict(zip(self.values, (sums / counts).tolist(), strict=True))

    def flush(self) -> LogRow:
        """Return the means and the largest gradient norms, and begin anew."""
        row = self.means()
        for name in [name for name in row if name.endswith("/gradient_norm")]:  # a mean would hide its spikes
            row[name.replace("/", "/largest_")] = float(torch.stack(self.values[name]).max())
        self.values.clear()
        return row
