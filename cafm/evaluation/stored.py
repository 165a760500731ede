"""Samples on disk: folders of images, `.npz` files with images or statistics, and shards."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
import torch
from numpy.lib import format as npy
from torch import Tensor

from cafm.contracts.data import Source
from cafm.data import images
from cafm.data.locate import BUILT_IN, locate
from cafm.data.tars import SUFFIXES
from cafm.data.workers import default_workers
from cafm.errors import UsageError, require
from cafm.evaluation.samples import Part, Samples, Sourced
from cafm.pictures import is_image
from cafm.registry import make
from cafm.sampling.record import ARCHIVE, IMAGES, Record
from cafm.sampling.share import Share

STATISTICS = {
    "mu": "moments.mean",
    "sigma": "moments.covariance",
    "mu_s": "spatial_moments.mean",
    "sigma_s": "spatial_moments.covariance",
}


def open_samples(what: str | Source, size: int | None, channels: int | None, endless: int) -> Samples:
    """Image files and shards are cropped to `size` and converted to `channels`. Arrays stay as they are."""
    if not isinstance(what, str):
        return Sourced(what, endless)
    path = Path(what).expanduser()
    if what not in BUILT_IN:
        if path.suffix.lower() == ".npz":
            return Archive(path)
        if path.is_dir() and not any(child.name.lower().endswith(SUFFIXES) for child in path.iterdir()):
            record = Record.read(path)
            return _sampled(path, record, size, channels) if record else Folder(path, size, channels)
    if size and (manifest := locate(what).manifest):
        require(
            manifest.shape[-1] >= size,
            f"{what} holds samples of the shape {manifest.shape}, too small to score at {size} pixels.",
        )
    return Sourced(make("Shards", path=what, size=size, channels=channels), endless)


def _sampled(folder: Path, record: Record, size: int | None, channels: int | None) -> Samples:
    """What `cafm sample` wrote, with the protocol that it recorded."""
    require(record.format != "grid", f"{folder} holds only a grid. Sample with --format png or --format npz.")
    require(record.finished, f"{folder} is unfinished. Repeat its `cafm sample` command to finish it.")
    samples: Samples
    if record.format == "npz":
        samples = Archive(folder / ARCHIVE)
    else:
        samples = Folder(folder / IMAGES, size, channels)
        samples.labels = None if record.labels is None else torch.tensor(record.labels)
    require(
        samples.count == record.count, f"{folder} has {samples.count} samples in place of {record.count}."
    )
    samples.name, samples.protocol, samples.seed = str(folder), record.protocol, record.seed
    return samples


class Folder(Samples):
    """Every image below a folder. Where all lie in subfolders, these are the classes, in sorted order."""

    def __init__(self, folder: Path, size: int | None, channels: int | None) -> None:
        found = (path.relative_to(folder) for path in folder.glob("*/**/*"))
        names = sorted(
            filter(_is_image_file, [*found, *(Path(path.name) for path in folder.iterdir())]), key=str
        )
        require(names, f"{folder} holds no images, shards or model.")
        self.name, self.count, self.size = str(folder), len(names), size
        self.paths = [folder / name for name in names]
        self.labels: Tensor | None = None
        classes = {top: i for i, top in enumerate(sorted({name.parts[0] for name in names}))}
        if len(classes) > 1 and all(len(name.parts) > 1 for name in names):
            self.labels = torch.tensor([classes[name.parts[0]] for name in names])
        spread = [self._image(path) for path in self.paths[:: math.ceil(self.count / 64)]]
        grey = all(image.mode == "L" for image in spread)
        self.shape = (channels or (1 if grey else 3), spread[0].height, spread[0].width)

    def read(self, share: Share) -> Iterator[Part]:
        with ThreadPoolExecutor(default_workers()) as pool:  # Pillow releases the interpreter's lock
            for span in share.spans():
                rows = slice(span.start, span.stop) if span else slice(1)
                x = torch.from_numpy(np.stack(list(pool.map(self._pixels, self.paths[rows]))))
                yield Part(x.contiguous(), None if self.labels is None else self.labels[rows])

    def files(self) -> list[Path]:
        return self.paths

    def _pixels(self, path: Path) -> np.ndarray:
        pixels = images.to_array(self._image(path), self.shape[0])
        require(
            pixels.shape == self.shape,
            f"{path} differs in size from {self.paths[0]}. Crop all images to one size with --size N.",
        )
        return pixels

    def _image(self, path: Path) -> images.Image.Image:
        try:
            image = images.decode_image(path.read_bytes())
            return images.center_crop(image, self.size) if self.size else image
        except images.Unreadable as error:
            raise UsageError(f"{path} cannot be scored: {error}. Remove or replace it.") from error


def _is_image_file(name: Path) -> bool:
    hidden = any(part.startswith((".", "__MACOSX")) for part in name.parts)
    return name.suffix[1:].lower() in images.EXTENSIONS and not hidden


class Archive(Samples):
    """ADM's layout: samples in `arr_0`, images with channels last; labels in `arr_1`; `mu`, `sigma`, ...

    The samples are streamed, since 50,000 images take 10 GB. Without them, `count` is 0.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.name, self.count, self.shape = path, str(path), 0, ()
        self.labels: Tensor | None = None
        with self._errors(), zipfile.ZipFile(path), np.load(path, allow_pickle=False) as arrays:
            self.statistics = {
                STATISTICS[k]: torch.from_numpy(arrays[k].astype(np.float64))
                for k in STATISTICS
                if k in arrays
            }
            require(
                "arr_0" in arrays or "mu" in arrays,
                f"{path} has neither samples (arr_0) nor statistics (mu, sigma), but: {', '.join(arrays)}.",
            )
            if "arr_0" in arrays:
                self._describe()
            if "arr_1" in arrays and (labels := arrays["arr_1"]).shape == (self.count,):
                self.labels = torch.from_numpy(labels.astype(np.int64))
        for name in {name.partition(".")[0] for name in self.statistics}:
            mean, covariance = (self.statistics.get(f"{name}.{part}") for part in ("mean", "covariance"))
            require(
                mean is not None
                and covariance is not None
                and covariance.shape == (*mean.shape, *mean.shape)
                and mean.ndim == 1,
                f"{path} needs each mean (mu) as a vector, with a square covariance (sigma) of its size.",
            )

    def read(self, share: Share) -> Iterator[Part]:
        with self._errors(), self._opened() as (file, shape, dtype):
            start, each = file.tell(), math.prod(shape[1:]) * dtype.itemsize
            for span in share.spans():
                rows = span or range(1)
                file.seek(start + rows.start * each)
                array = np.frombuffer(file.read(len(rows) * each), dtype).reshape(len(rows), *shape[1:])
                x = torch.from_numpy(array.astype(np.uint8 if dtype == np.uint8 else np.float32))
                x = x.permute(0, 3, 1, 2) if self.channels_last else x.reshape(len(x), *self.shape)
                yield Part(
                    x.contiguous(), None if self.labels is None else self.labels[rows.start : rows.stop]
                )

    def files(self) -> list[Path]:
        return [self.path]

    def _describe(self) -> None:
        with self._opened() as (_, shape, dtype):
            require(
                len(shape) >= 2 and (dtype == np.uint8 or dtype.kind == "f"),
                f"arr_0 in {self.path} is {dtype} {shape}, not uint8 images (N, H, W, 3) or floats.",
            )
        self.count, self.shape = shape[0], shape[1:]
        self.channels_last = dtype == np.uint8 and len(shape) == 4 and is_image(shape[:0:-1])
        if self.channels_last:
            self.shape = (shape[3], *shape[1:3])
        elif dtype == np.uint8 and len(shape) == 3:
            self.shape = (1, *self.shape)

    @contextmanager
    def _opened(self) -> Iterator[tuple[IO[bytes], tuple[int, ...], np.dtype]]:
        with zipfile.ZipFile(self.path) as archive, archive.open("arr_0.npy") as file:
            header = (
                npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            )
            shape, fortran, dtype = header(file)
            require(
                not fortran, f"arr_0 in {self.path} is in Fortran order. Save np.ascontiguousarray of it."
            )
            yield file, shape, dtype

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, KeyError) as error:
            raise UsageError(
                f"{self.path} is cut, damaged or not an .npz file of numbers ({error})."
            ) from error
