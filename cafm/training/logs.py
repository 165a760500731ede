"""What a run reports while it trains: `metrics.jsonl`, TensorBoard and the progress bar."""

import json
import math
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image
from torch.utils.tensorboard import SummaryWriter

from cafm.training.folder import METRICS_FILE
from cafm.training.meter import LogRow
from cafm.training.progress_bar import ProgressBar
from cafm.utils.files import write_text


class Logs:
    """Writes a run's logs from `step` on. Whatever an earlier attempt logged after that step is removed."""

    def __init__(self, folder: Path, step: int, steps: int, batch: int) -> None:
        path = folder / METRICS_FILE
        kept = [row for row in read_metrics(path) if step and row["step"] <= step]
        write_metrics(path, kept)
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


def write_metrics(path: Path, rows: list[LogRow]) -> None:
    """Replace a `metrics.jsonl`."""
    write_text(path, "".join(json.dumps(row) + "\n" for row in rows))


def read_metrics(path: Path) -> list[dict[str, float]]:
    """Read the rows of a `metrics.jsonl`, without any line that a crash has cut short or damaged."""
    rows = []
    for line in path.read_bytes().split(b"\n")[:-1] if path.exists() else []:
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            row = json.loads(line)
            if isinstance(row["step"], int) and all(isinstance(v, int | float | None) for v in row.values()):
                rows.append(row)
    return rows
