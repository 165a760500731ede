"""Where a sampling job keeps its samples. Files appear whole or not at all, so they are its only state."""

import os
import zipfile
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from numpy.lib import format as npy
from PIL import Image
from torch import Tensor

from cafm.data.workers import default_workers
from cafm.files import replacing
from cafm.pictures import picture
from cafm.sampling.record import ARCHIVE, GRID, IMAGES, Record


class Store(ABC):
    result: Path

    def __init__(self, folder: Path, record: Record) -> None:
        self.folder, self.record = folder, record

    @abstractmethod
    def missing(self) -> list[int]: ...

    @abstractmethod
    def add(self, indices: Sequence[int], samples: Tensor) -> None: ...

    @abstractmethod
    def read(self, indices: Sequence[int]) -> Tensor: ...

    @abstractmethod
    def finish(self) -> None:
        """Called once all samples are there."""

    @abstractmethod
    def complete(self) -> bool: ...


class ImageStore(Store):
    """`images/000000.png` and so on: one flat folder, which is what other FID tools read."""

    def __init__(self, folder: Path, record: Record) -> None:
        super().__init__(folder, record)
        self.result = folder / IMAGES

    def missing(self) -> list[int]:
        present = {path.name for path in self.result.glob("*.png")}
        return [i for i in range(self.record.count) if self._name(i) not in present]

    def add(self, indices: Sequence[int], samples: Tensor) -> None:
        threads = max(default_workers(), 4)  # much of the time is waiting for the disk
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(self._write, indices, samples))

    def read(self, indices: Sequence[int]) -> Tensor:
        pixels = np.stack(
            [np.atleast_3d(np.asarray(Image.open(self.result / self._name(i)))) for i in indices]
        )
        return torch.from_numpy(pixels).permute(0, 3, 1, 2)

    def finish(self) -> None:
        """Remove what a kill left half written, which other tools would take for samples."""
        for path in self.result.glob(".*.partial.*"):
            path.unlink()

    def complete(self) -> bool:
        return not self.missing()

    def _write(self, index: int, sample: Tensor) -> None:
        with replacing(self.result / self._name(index)) as partial:
            picture(sample).save(partial)

    def _name(self, index: int) -> str:
        return f"{index:0{max(6, len(str(self.record.count - 1)))}}.png"


class ArchiveStore(Store):
    """Runs of samples in `parts/START-STOP.npy`, which are streamed into ADM's `.npz` at the end."""

    PARTS = "parts"

    def __init__(self, folder: Path, record: Record) -> None:
        super().__init__(folder, record)
        self.result = folder / (GRID if record.format == "grid" else ARCHIVE)

    def missing(self) -> list[int]:
        return sorted(set(range(self.record.count)).difference(*self._runs()))

    def add(self, indices: Sequence[int], samples: Tensor) -> None:
        # Within a run of consecutive indices, index − row is constant.
        for _, group in groupby(range(len(indices)), lambda row: indices[row] - row):
            rows = list(group)
            with replacing(self._path(range(indices[rows[0]], indices[rows[-1]] + 1))) as partial:
                np.save(partial, samples[rows].contiguous().numpy())

    def read(self, indices: Sequence[int]) -> Tensor:
        return torch.from_numpy(np.stack(list(map(self._reader(), indices))))

    def finish(self) -> None:
        if self.record.format == "grid":
            return
        order, labels, read = np.arange(self.record.count), self.record.labels, self._reader()
        if labels and labels == sorted(labels) and labels[0] != labels[-1]:
            # ADM's Inception Score splits the samples as they come, and would be far too low on sorted ones.
            np.random.RandomState(0).shuffle(order)
        small_arrays = {"index": order, **({"arr_1": np.array(labels)[order]} if labels else {})}
        first = _as_stored(read(0))
        header = {"descr": first.dtype.str, "fortran_order": False, "shape": (len(order), *first.shape)}
        with replacing(self.result) as partial, zipfile.ZipFile(partial, "w") as archive:
            with archive.open("arr_0.npy", "w", force_zip64=True) as file:
                npy.write_array_header_1_0(file, header)
                for index in order.tolist():
                    file.write(_as_stored(read(index)).tobytes())
            for name, values in small_arrays.items():
                with archive.open(f"{name}.npy", "w") as file:
                    npy.write_array(file, values)

    def complete(self) -> bool:
        return self.result.is_file()

    def _runs(self) -> list[range]:
        ends = (path.stem.split("-") for path in (self.folder / self.PARTS).glob("[0-9]*-[0-9]*.npy"))
        return sorted((range(int(start), int(stop)) for start, stop in ends), key=lambda run: run.start)

    def _path(self, run: range) -> Path:
        return self.folder / self.PARTS / f"{run.start}-{run.stop}.npy"

    def _reader(self) -> Callable[[int], np.ndarray]:
        """Reads one sample without loading, or mapping, the rest of its part."""
        runs = self._runs()
        starts = [run.start for run in runs]
        like = np.load(self._path(runs[0]), mmap_mode="r")[0]

        def read(index: int) -> np.ndarray:
            run = runs[bisect_right(starts, index) - 1]
            with self._path(run).open("rb", buffering=0) as file:
                file.seek((index - run.stop) * like.nbytes, os.SEEK_END)
                return np.frombuffer(file.read(like.nbytes), like.dtype).reshape(like.shape)

        return read


def _as_stored(sample: np.ndarray) -> np.ndarray:
    return sample.transpose(1, 2, 0) if sample.dtype == np.uint8 else sample
