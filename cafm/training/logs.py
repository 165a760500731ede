"""What a run reports while it trains: `metrics.jsonl`, TensorBoard and the progress bar."""

import json
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from cafm.parallel.world import World
from cafm.training.folder import METRICS_FILE
from cafm.training.progress_bar import ProgressBar
from cafm.utils.files import write_text

LogRow = dict[str, float]


class Meter:
    """Averages numbers over steps and ranks. Only `flush` waits for the device."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.values: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, player: str, records: Iterable[Mapping[str, Tensor]]) -> None:
        """Record the numbers of one step."""
        for record in records:
            for name, value in record.items():
                self.values[f"{player}/{name}"].append(value)

    def flush(self) -> LogRow:
        """Return the mean of each name's finite values since the last call, or NaN if it had none."""
        totals = []
        for values in self.values.values():
            stacked = torch.stack(values).double()
            finite = stacked.isfinite()
            totals.append(torch.stack([stacked.where(finite, 0).sum(), finite.sum()]))
        sums, counts = self.world.sum(torch.stack(totals).cpu()).T
        row = dict(zip(self.values, (sums / counts).tolist(), strict=True))
        for name in [name for name in row if name.endswith("/gradient_norm")]:  # a mean would hide its spikes
            row[name.replace("/", "/largest_")] = float(torch.stack(self.values[name]).max())
        self.values.clear()
        return row


class Logs:
    """Writes a run's logs from `step` on. Whatever an earlier attempt logged after that step is removed."""

    def __init__(self, folder: Path, step: int, steps: int, batch: int) -> None:
        path = folder / METRICS_FILE
        kept = [row for row in read_metrics(path) if step and row["step"] <= step]
        write_text(path, "".join(json.dumps(row) + "\n" for row in kept))
        self.file = path.open("a", encoding="utf-8")
        self.board = SummaryWriter(str(folder), purge_step=step + 1 if step else 0)
        self.batch, self.step, self.clock = batch, step, time.perf_counter()
        self.bar = ProgressBar(folder.name, step, steps, batch)

    def advance(self) -> None:
        """Count one step in the progress bar."""
        self.bar.advance()

    def write(self, step: int, row: LogRow) -> None:
        """Log a row of numbers, with the speed since the last row."""
        now = time.perf_counter()
        if step > self.step:
            row = {**row, "images_per_second": (step - self.step) * self.batch / (now - self.clock)}
        self.step, self.clock = step, now
        finite = {name: value if math.isfinite(value) else None for name, value in row.items()}
        print(json.dumps({"step": step, **finite}), file=self.file, flush=True)
        for name, value in finite.items():
            if value is not None:
                self.board.add_scalar(name, value, step)
        self.bar.show_losses(row)

    def picture(self, step: int, picture: Image.Image) -> None:
        """Show a preview in TensorBoard."""
        self.board.add_image("samples", np.asarray(picture.convert("RGB")), step, dataformats="HWC")

    def flush(self) -> None:
        """Write out TensorBoard's buffer. Call it before a checkpoint, so that a resumed run's logs have no gap."""
        self.board.flush()

    def close(self) -> None:
        """Close the files and the progress bar."""
        self.bar.close()
        self.board.close()
        self.file.close()


class NoLogs(Logs):
    """Logs nothing, for every rank but the first."""

    def __init__(self) -> None:
        pass

    def _ignore(self, *arguments: object) -> None:
        pass

    advance = write = picture = flush = close = _ignore  # type: ignore[assignment]


def read_metrics(path: Path) -> list[dict[str, float]]:
    """Read the rows of a `metrics.jsonl`, without any line that a crash has cut short or damaged."""
    rows = []
    for line in path.read_bytes().split(b"\n")[:-1] if path.exists() else []:
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            row = json.loads(line)
            if isinstance(row["step"], int) and all(isinstance(v, int | float | None) for v in row.values()):
                rows.append(row)
    return rows
