"""Where a sampling job keeps its samples. Files appear whole or not at all, so they are its only state."""

import io
import os
import re
import zipfile
import zlib
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from numpy.lib import format as npy
from PIL import Image
from torch import Tensor

from cafm.data.workers import default_workers
from cafm.evaluation.sampling.record import ARCHIVE, GRID, IMAGES, SamplingRecord
from cafm.utils.errors import require
from cafm.utils.files import flush_to_disk, move_over, replacing, scratch_folder
from cafm.utils.pictures import picture


class Store(ABC):
    """Keeps a job's samples in its folder. `result` is the file or folder that the user gets."""

    result: Path

    def __init__(self, folder: Path, record: SamplingRecord) -> None:
        self.folder, self.record = folder, record

    @abstractmethod
    def missing(self) -> list[int]:
        """List the indices of the samples that are not stored yet."""

    @abstractmethod
    def add(self, indices: Sequence[int], samples: Tensor) -> None:
        """Store the samples with these indices. Several ranks may do so at once."""

    @abstractmethod
    def read(self, indices: Sequence[int]) -> Tensor:
        """Read stored samples back, before `clean_up`."""

    @abstractmethod
    def discard_damaged(self) -> None:
        """Remove stored samples that are no longer whole, so that they are drawn again."""

    def finish(self) -> None:  # noqa: B027
        """Assemble the result, once all samples are stored."""

    def clean_up(self) -> None:  # noqa: B027
        """Remove intermediate files, once the job is recorded as finished."""

    def complete(self) -> bool:
        """Tell whether the result of a finished job is still there."""
        return not self.missing()


class ImageStore(Store):
    """`images/000000.png` and so on: one flat folder, which is what other FID tools read."""

    def __init__(self, folder: Path, record: SamplingRecord) -> None:
        super().__init__(folder, record)
        self.result = folder / IMAGES

    def missing(self) -> list[int]:
        """List the indices that have no file."""
        present = {path.name for path in self.result.glob("*.png")}
        return [i for i in range(self.record.count) if self._name(i) not in present]

    def add(self, indices: Sequence[int], samples: Tensor) -> None:
        """Write a PNG file for each sample."""
        threads = max(default_workers(), 4)  # much of the time is waiting for the disk
        names = [self._name(index) for index in indices]
        # One scratch folder serves the batch: one for each image would double the time on disk.
        with scratch_folder(self.result / names[0]) as scratch, ThreadPoolExecutor(threads) as pool:
            list(pool.map(self._write, (scratch / name for name in names), samples))

    def read(self, indices: Sequence[int]) -> Tensor:
        """Decode the samples' files."""
        pixels = [np.atleast_3d(np.asarray(Image.open(self.result / self._name(i)))) for i in indices]
        return torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2)

    def discard_damaged(self) -> None:
        """Delete the files that fail their checksums."""
        for path in (self.result / self._name(i) for i in range(self.record.count)):
            if path.is_file() and not _is_whole_image(path):
                path.unlink()

    def _write(self, partial: Path, sample: Tensor) -> None:
        picture(sample).save(partial)
        flush_to_disk(partial)
        move_over(partial, self.result / partial.name)

    def _name(self, index: int) -> str:
        return f"{index:0{max(6, len(str(self.record.count - 1)))}}.png"


class ArchiveStore(Store):
    """Runs of samples in `parts/START-STOP-CRC.npy`, which are streamed into ADM's `.npz` at the end."""

    PARTS = "parts"
    PART = re.compile(r"(\d+)-(\d+)(?:-([0-9a-f]{8}))?\.npy")  # version 1 had no checksum

    def __init__(self, folder: Path, record: SamplingRecord) -> None:
        super().__init__(folder, record)
        self.result = folder / (GRID if record.format == "grid" else ARCHIVE)

    def missing(self) -> list[int]:
        """List the indices that no part holds."""
        return sorted(set(range(self.record.count)).difference(*self._parts()))

    def add(self, indices: Sequence[int], samples: Tensor) -> None:
        """Write a part for each run of consecutive indices."""
        # Within a run of consecutive indices, index − row is constant.
        for _, group in groupby(range(len(indices)), lambda row: indices[row] - row):
            rows = list(group)
            np.save(content := io.BytesIO(), samples[rows].contiguous().numpy())
            name = f"{indices[rows[0]]}-{indices[rows[-1]] + 1}-{zlib.crc32(content.getbuffer()):08x}.npy"
            with replacing(self.folder / self.PARTS / name) as partial:
                partial.write_bytes(content.getbuffer())

    def read(self, indices: Sequence[int]) -> Tensor:
        """Read samples from the parts."""
        return torch.from_numpy(np.stack(list(map(self._reader(), indices))))

    def finish(self) -> None:
        """Stream the parts into the archive. A job that wants only the grid has none."""
        if self.record.format == "grid":
            return
        order, labels, read = np.arange(self.record.count), self.record.labels, self._reader()
        if labels and labels == sorted(labels) and labels[0] != labels[-1]:
            # ADM's Inception Score splits the samples as they come, and would be far too low on sorted ones.
            np.random.RandomState(0).shuffle(order)
        small_arrays = {"index": order, **({"arr_1": np.array(labels)[order]} if labels else {})}
        first = _channels_last(read(0))
        header = {"descr": first.dtype.str, "fortran_order": False, "shape": (len(order), *first.shape)}
        with replacing(self.result) as partial, zipfile.ZipFile(partial, "w") as archive:
            with archive.open("arr_0.npy", "w", force_zip64=True) as file:
                npy.write_array_header_1_0(file, header)
                for index in order.tolist():
                    file.write(_channels_last(read(index)).tobytes())
            for name, values in small_arrays.items():
                with archive.open(f"{name}.npy", "w") as file:
                    npy.write_array(file, values)

    def discard_damaged(self) -> None:
        """Delete damaged parts. A damaged result is an error, since it may be the user's file."""
        for run, path in self._parts().items():
            if not _is_whole_part(path, len(run)):
                path.unlink()
        if self.result.is_file() and not self._parts():
            require(
                self._is_whole_result(),
                f"{self.result} is damaged, or is not from this job. Delete it to draw its samples again.",
            )

    def clean_up(self) -> None:
        """Delete the parts."""
        for path in self._parts().values():
            path.unlink()
        with suppress(OSError):  # it stays if it holds anything else
            (self.folder / self.PARTS).rmdir()

    def complete(self) -> bool:
        """Tell whether the result exists."""
        return self.result.is_file()

    def _is_whole_result(self) -> bool:
        return (_is_whole_image if self.record.format == "grid" else zipfile.is_zipfile)(self.result)

    def _parts(self) -> dict[range, Path]:
        """Each part's indices and its file, in order."""
        parts = []
        for path in (self.folder / self.PARTS).glob("*.npy"):
            if match := self.PART.fullmatch(path.name):
                parts.append((range(int(match[1]), int(match[2])), path))
        return dict(sorted(parts, key=lambda part: part[0].start))

    def _reader(self) -> Callable[[int], np.ndarray]:
        """A function that reads one sample without loading, or mapping, the rest of its part."""
        paths = self._parts()
        runs, starts = list(paths), [run.start for run in paths]
        like = np.load(paths[runs[0]], mmap_mode="r")[0]

        def read(index: int) -> np.ndarray:
            run = runs[bisect_right(starts, index) - 1]
            with paths[run].open("rb", buffering=0) as file:
                file.seek((index - run.stop) * like.nbytes, os.SEEK_END)
                return np.frombuffer(file.read(like.nbytes), like.dtype).reshape(like.shape)

        return read


def _is_whole_image(path: Path) -> bool:
    """Verify a PNG file by its own checksums."""
    content = io.BytesIO(path.read_bytes())
    try:
        Image.open(content).verify()
    except (OSError, SyntaxError, ValueError, IndexError):
        return False
    except Image.DecompressionBombError:  # a grid of large samples
        return True
    return True


def _is_whole_part(path: Path, count: int) -> bool:
    """Verify a part by the checksum in its name. An old one must have its length, and no zeroed sample."""
    content, checksum = path.read_bytes(), path.stem.split("-")[2:]
    if checksum:
        return checksum == [f"{zlib.crc32(content):08x}"]
    try:
        samples = np.load(io.BytesIO(content))
    except (ValueError, EOFError):
        return False
    return len(samples) == count and bool(samples.reshape(count, -1).any(1).all())


def _channels_last(sample: np.ndarray) -> np.ndarray:
    return sample.transpose(1, 2, 0) if sample.dtype == np.uint8 else sample
