"""Samples and statistics in the `.npz` files of ADM's evaluation."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
import torch
from numpy.lib import format as npy

from cafm.evaluation.samples import SampleBatch, Samples
from cafm.parallel.share import Share
from cafm.utils.errors import UsageError, require
from cafm.utils.pictures import is_image

STATISTICS = {
    "mu": "moments.mean",
    "sigma": "moments.covariance",
    "mu_s": "spatial_moments.mean",
    "sigma_s": "spatial_moments.covariance",
}


class OtherLayout(UsageError):
    """An .npz file that is not laid out as ADM's, but that `cafm pack` may read."""


class NpzSamples(Samples):
    """ADM's layout: samples in `arr_0`, images with channels last; labels in `arr_1`; `mu`, `sigma`, ...

    The samples are streamed, since 50,000 images take 10 GB. Without them, `count` is 0. With `as_images`,
    floats (N, H, W) are taken for grey images too.
    """

    def __init__(self, path: Path, as_images: bool = False) -> None:
        self.path, self.name, self.count, self.shape = path, str(path), 0, ()
        self.files = [path]
        with self._errors(), zipfile.ZipFile(path), np.load(path, allow_pickle=False) as arrays:
            found = {name: arrays[key] for key, name in STATISTICS.items() if key in arrays}
            self.statistics = {name: torch.from_numpy(x.astype(np.float64)) for name, x in found.items()}
            if "arr_0" not in arrays and "mu" not in arrays:
                raise OtherLayout(f"{path} has neither samples (arr_0) nor statistics (mu, sigma).")
            if "arr_0" in arrays:
                self._read_shape(as_images)
            if "arr_1" in arrays and (labels := arrays["arr_1"]).shape == (self.count,):
                if labels.dtype.kind in "SU":
                    raise OtherLayout(f"The classes in {path} are names.")
                self.labels = torch.from_numpy(labels.astype(np.int64))
        shapes = {name: tuple(tensor.shape) for name, tensor in self.statistics.items()}
        for name in {name.partition(".")[0] for name in shapes}:
            mean = shapes.get(f"{name}.mean", ())
            require(
                len(mean) == 1 and shapes.get(f"{name}.covariance") == (*mean, *mean),
                f"{path} needs each mean (mu) as a vector, with a square covariance (sigma) of its size.",
            )

    def read(self, share: Share) -> Iterator[SampleBatch]:
        """Read the share's rows of `arr_0`, with images turned to channels first."""
        with self._errors(), self._opened() as (file, shape, dtype):
            start, each = file.tell(), math.prod(shape[1:]) * dtype.itemsize
            for span in share.spans():
                rows = span or range(1)
                file.seek(start + rows.start * each)
                array = np.frombuffer(file.read(len(rows) * each), dtype).reshape(len(rows), *shape[1:])
                x = torch.from_numpy(array.astype(np.uint8 if dtype == np.uint8 else np.float32))
                x = x.permute(0, 3, 1, 2) if self.channels_last else x.reshape(len(x), *self.shape)
                yield self._batch(x, rows)

    def _read_shape(self, as_images: bool) -> None:
        with self._opened() as (_, shape, dtype):
            if len(shape) < 2 or (dtype != np.uint8 and dtype.kind != "f"):
                raise (OtherLayout if dtype.kind in "biuf" else UsageError)(
                    f"arr_0 in {self.path} is {dtype} {shape}, not uint8 images (N, H, W, 3) or floats."
                )
        require(shape[0], f"{self.path} holds no samples.")
        self.count, self.shape = shape[0], shape[1:]
        self.channels_last = len(shape) == 4 and is_image(shape[:0:-1])
        if dtype != np.uint8 and (
            self.channels_last or is_image(self.shape) or (as_images and len(shape) == 3)
        ):
            raise OtherLayout(f"{self.path} holds images as floats.")
        if self.channels_last:
            self.shape = (shape[3], *shape[1:3])
        elif dtype == np.uint8 and len(shape) == 3:
            self.shape = (1, *self.shape)

    @contextmanager
    def _opened(self) -> Iterator[tuple[IO[bytes], tuple[int, ...], np.dtype]]:
        """The array of samples as a file at its first value, with its shape and type."""
        with zipfile.ZipFile(self.path) as archive, archive.open("arr_0.npy") as file:
            header = (
                npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            )
            shape, fortran, dtype = header(file)
            if fortran:
                raise OtherLayout(f"arr_0 in {self.path} is in Fortran order.")
            yield file, shape, dtype

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, KeyError) as error:
            raise UsageError(
                f"{self.path} is cut, damaged or not an .npz file of numbers ({error})."
            ) from error
