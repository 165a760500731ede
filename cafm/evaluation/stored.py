"""Samples on disk: folders of images, `.npz` files with images or statistics, and shards."""

import math
import os
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
import torch
from numpy.lib import format as npy

from cafm.core.contracts.data import Source
from cafm.core.registry import make
from cafm.data import images
from cafm.data.locate import BUILT_IN, locate, require_present
from cafm.data.packing import folders
from cafm.data.packing.arrays import arrays_in
from cafm.data.packing.classes import number_classes
from cafm.data.packing.sources import holds_shards
from cafm.data.workers import default_workers
from cafm.evaluation.samples import SampleBatch, Samples, ShardSource, SourceSamples, StreamedSamples
from cafm.evaluation.sampling.record import ARCHIVE, IMAGES, SamplingRecord
from cafm.evaluation.sampling.record import NAME as RECORD
from cafm.models import pipelines, torch_files
from cafm.models.files import MODEL_FILE, runs_in
from cafm.parallel.share import Share
from cafm.utils.errors import UsageError, require
from cafm.utils.pictures import is_image
from cafm.utils.urls import is_url, shown

SampleLocation = str | Path | Sequence[str] | Source

STATISTICS = {
    "mu": "moments.mean",
    "sigma": "moments.covariance",
    "mu_s": "spatial_moments.mean",
    "sigma_s": "spatial_moments.covariance",
}


def open_samples(what: SampleLocation, size: int | None, channels: int | None, endless: int) -> Samples:
    """Open stored samples, or a source. Of a source without epochs, `endless` samples are taken.

    Image files and shards without a manifest are cropped to `size` and converted to `channels`.
    Arrays never are.
    """
    if isinstance(what, Source):
        return _from_shards(what) if isinstance(what, ShardSource) else SourceSamples(what, endless)
    what = str(what) if isinstance(what, Path) else what
    require(
        isinstance(what, Sequence) and all(isinstance(part, str) for part in what),
        f"Stored samples are given by their path or as a source, not as a {type(what).__name__}. "
        "Save an array as arr_0 of an .npz file, with images as uint8. For a model, use `score`.",
    )
    if isinstance(what, str) and what in BUILT_IN:
        require(
            not SamplingRecord.read(Path(what)),
            f"{what} is also built-in data. Write ./{what} for the folder.",
        )
    elif isinstance(what, str) and is_url(what):
        require(not shown(what).lower().endswith(".npz"), f"Download {shown(what)}, and name the file.")
    elif isinstance(what, str):
        path = Path(what).expanduser()
        require(not _is_run(path), f"{path} is the folder of a run or a study, where samples are needed.")
        if path.suffix.lower() == ".npz":
            return NpzSamples(path)
        if os.path.isdir(path) and not holds_shards(path):  # noqa: PTH112 (a long pattern makes Path raise)
            record = SamplingRecord.read(path)
            return (
                _from_sampling_job(path, record, size, channels)
                if record
                else FolderSamples(path, size, channels)
            )
        require_present(what)
    location, shards = locate(what), partial(make, "Shards", path=what, channels=channels)
    if location.manifest:  # packed shards are never cropped; the scorer compares their size with the samples'
        return _from_shards(shards())
    if not location.remote:
        with suppress(UsageError):  # any other fault comes up again below
            return _from_shards(shards(size=size))
    return _from_shards(
        shards(size=size, classes=0)
    )  # the labels cannot be numbered, and few scores need them


def _from_shards(source: ShardSource) -> Samples:
    require(source.path is not None, "Set Evaluation.reference, or DATA, to the real samples.")
    location = locate(source.path)
    if location.seekable or str(source.path) in BUILT_IN:
        return SourceSamples(source, 0, [Path(shard.name) for shard in location.shards])
    return StreamedSamples(source)


def is_model(path: Path) -> bool:
    """Tell whether a path names weights, and not samples: a checkpoint, a pipeline, a run or a study."""
    is_checkpoint = path.suffix.lower() in torch_files.SUFFIXES
    return is_checkpoint or _is_run(path) or (path / pipelines.INDEX).is_file() or bool(runs_in(path))


def _is_run(path: Path) -> bool:
    """A run's folder holds previews, even before it has a model. They must never be taken for samples."""
    return any(os.path.exists(path / name) for name in (MODEL_FILE, "config.gin"))  # noqa: PTH110


def _from_sampling_job(
    folder: Path, record: SamplingRecord, size: int | None, channels: int | None
) -> Samples:
    """What `cafm sample` wrote, with the protocol that it recorded."""
    require(record.format != "grid", f"{folder} holds only a grid. Sample with --format png or --format npz.")
    require(record.finished, f"{folder} is unfinished. Repeat its `cafm sample` command to finish it.")
    samples: Samples
    if record.format == "npz":
        samples = NpzSamples(folder / ARCHIVE)
    else:
        samples = FolderSamples(folder / IMAGES, size, channels)
        samples.labels = None if record.labels is None else torch.tensor(record.labels)
    require(
        samples.count == record.count, f"{folder} has {samples.count} samples in place of {record.count}."
    )
    samples.name, samples.protocol, samples.seed = str(folder), record.protocol, record.seed
    samples.class_names = record.class_names
    return samples


def _require_no_model_output(root: Path, subfolders: set[str]) -> None:
    """Refuse a model's samples or previews below a folder of images, which would count as real ones."""
    places = {place for below in map(Path, subfolders) for place in (below, *below.parents)}
    for name in sorted(places - {Path()}):
        require(
            not (_is_run(root / name) or (root / name / RECORD).is_file()),
            f"{root} contains {name}, which holds a model's samples. Move that out, or name a subfolder.",
        )


class FolderSamples(Samples):
    """Every image below a folder, with its subfolders as classes."""

    def __init__(self, folder: Path, size: int | None, channels: int | None) -> None:
        try:
            listing = folders.ImageFolder(folder, Path(os.devnull), class_depth=None)
        except UsageError as error:
            raise UsageError(
                f"{folder} holds both training and held-out images. Name one of its parts."
            ) from error
        items = sorted(listing.collection(None).items, key=lambda item: item.name)
        require(
            items or not arrays_in(folder),
            f"{folder} holds IDX files. Make shards of them with: cafm pack {folder} OUT",
        )
        require(items, f"{folder} holds no images, shards or model.")
        _require_no_model_output(folder, {item.name.rpartition("/")[0] for item in items})
        self.name, self.count, self.size = str(folder), len(items), size
        self.files = [folder / item.name for item in items]
        if len(classes := [item.label for item in items if item.label is not None]) == len(items):
            self.class_names, numbers = number_classes(set(classes), None, numbered=False)
            self.labels = torch.tensor([numbers[name] for name in classes])
        spread = [self._image(path) for path in self.files[:: math.ceil(self.count / 64)]]
        grey = all(image.mode == "L" for image in spread)
        self.shape = (channels or (1 if grey else 3), spread[0].height, spread[0].width)

    def read(self, share: Share) -> Iterator[SampleBatch]:
        """Decode the share's image files."""
        with ThreadPoolExecutor(default_workers()) as pool:  # Pillow releases the interpreter's lock
            for span in share.spans():
                rows = span or range(1)
                pixels = list(pool.map(self._pixels, self.files[rows.start : rows.stop]))
                yield self._batch(torch.from_numpy(np.stack(pixels)), rows)

    def _pixels(self, path: Path) -> np.ndarray:
        pixels = images.to_array(self._image(path), self.shape[0])
        require(
            pixels.shape == self.shape,
            f"{path} differs in size from {self.files[0]}. Crop all images to one size with --size N.",
        )
        return pixels

    def _image(self, path: Path) -> images.Image.Image:
        try:
            image = images.decode_image(path.read_bytes())
            return images.center_crop(image, self.size) if self.size else image
        except images.Unreadable as error:
            raise UsageError(f"{path} cannot be scored: {error}. Remove or replace it.") from error


class NpzSamples(Samples):
    """ADM's layout: samples in `arr_0`, images with channels last; labels in `arr_1`; `mu`, `sigma`, ...

    The samples are streamed, since 50,000 images take 10 GB. Without them, `count` is 0.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.name, self.count, self.shape = path, str(path), 0, ()
        self.files = [path]
        with self._errors(), zipfile.ZipFile(path), np.load(path, allow_pickle=False) as arrays:
            found = {name: arrays[key] for key, name in STATISTICS.items() if key in arrays}
            self.statistics = {name: torch.from_numpy(x.astype(np.float64)) for name, x in found.items()}
            require(
                "arr_0" in arrays or "mu" in arrays,
                f"{path} has neither samples (arr_0) nor statistics (mu, sigma), but: {', '.join(arrays)}.",
            )
            if "arr_0" in arrays:
                self._read_shape()
            if "arr_1" in arrays and (labels := arrays["arr_1"]).shape == (self.count,):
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

    def _read_shape(self) -> None:
        with self._opened() as (_, shape, dtype):
            require(
                len(shape) >= 2 and (dtype == np.uint8 or dtype.kind == "f"),
                f"arr_0 in {self.path} is {dtype} {shape}, not uint8 images (N, H, W, 3) or floats.",
            )
        require(shape[0], f"{self.path} holds no samples.")
        self.count, self.shape = shape[0], shape[1:]
        self.channels_last = len(shape) == 4 and is_image(shape[:0:-1])
        require(
            dtype == np.uint8 or not (self.channels_last or is_image(self.shape)),
            f"{self.path} holds images as floats, whose range is unknown. "
            f"Save them as uint8, or make shards with: cafm pack {self.path} OUT",
        )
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
