"""Samples on disk: shards, folders of images, the results of `cafm sample`, and all else that can be packed."""

import math
import os
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from cafm.core.contracts.data import ArrayInfo, ShardSource, Source
from cafm.core.registry import make
from cafm.data import images
from cafm.data.locate import BUILT_IN, is_shard, locate, require_present
from cafm.data.manifest import NAME, Manifest, is_ours
from cafm.data.packing import folders
from cafm.data.packing.arrays import arrays_in, is_array_file
from cafm.data.packing.classes import number_classes
from cafm.data.packing.items import Item
from cafm.data.packing.measure import scaling_of_files
from cafm.data.packing.options import Options
from cafm.data.packing.parquet_columns import AmbiguousLabels
from cafm.data.packing.parquet_files import parquet_files
from cafm.data.packing.sources import holds_shards, is_number_table, local_or_parquet
from cafm.data.ranges import FULL
from cafm.data.workers import default_workers
from cafm.evaluation.archives import NpzSamples, OtherLayout
from cafm.evaluation.cache import digest
from cafm.evaluation.items import ItemSamples, reading_options
from cafm.evaluation.samples import RemoteSamples, SampleBatch, Samples, SourceSamples, StreamedSamples
from cafm.evaluation.sampling.record import ARCHIVE, IMAGES, TABLE, SamplingRecord
from cafm.evaluation.sampling.record import NAME as RECORD
from cafm.models import pipelines, torch_files
from cafm.models.files import MODEL_FILE, runs_in
from cafm.parallel.share import Share
from cafm.utils.errors import UsageError, abridged, require
from cafm.utils.urls import is_remote, shown

SampleLocation = str | Path | Sequence[str] | Source


def open_samples(
    what: SampleLocation,
    size: int | None,
    channels: int | None,
    endless: int,
    arrays: ArrayInfo | None = None,
) -> Samples:
    """Open stored samples, or a source. Of a source without epochs, `endless` samples are taken.

    Image files and shards without a manifest are cropped to `size` and converted to `channels`. Arrays are
    never cropped. With `arrays`, the samples are no images, and a table must have those columns.
    """
    samples = _open(what, size, channels, endless, arrays)
    if arrays and samples.count:
        require(samples.dtype != torch.uint8, f"{samples.name} holds images. Pack its arrays with --raw.")
        theirs = samples.arrays.columns if samples.arrays else ()
        require(
            not (theirs and arrays.columns) or theirs == arrays.columns,
            f"{samples.name} has the columns {abridged(theirs)}, not {abridged(arrays.columns)}.",
        )
        samples.arrays = samples.arrays or arrays
    return samples


def stated_arrays(what: SampleLocation | None) -> ArrayInfo | None:
    """Return what packed shards, or a folder of drawn samples, say about samples that are no images."""
    if isinstance(what, Source):
        return what.info.arrays
    if isinstance(what, str) and is_remote(what):
        with suppress(UsageError):  # it is no folder of shards, or opening it will say what is wrong
            return found.arrays if (found := locate(what).manifest) else None
    if not isinstance(what, str | Path) or not os.path.isdir(folder := Path(what).expanduser()):  # noqa: PTH112
        return None
    if (record := SamplingRecord.read(folder)) and record.arrays is not None:
        return ArrayInfo(columns=tuple(record.arrays), label_column=record.label_column)
    file = folder / NAME
    manifest = (
        Manifest.parse(file.read_bytes(), str(file))
        if file.is_file() and is_ours(file.read_bytes())
        else None
    )
    return manifest.arrays if manifest else None


def _open(
    what: SampleLocation, size: int | None, channels: int | None, endless: int, arrays: ArrayInfo | None
) -> Samples:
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
    elif isinstance(what, str) and is_remote(what):
        scratch = TemporaryDirectory(prefix="cafm-")
        copy, parquet = local_or_parquet(what, Path(scratch.name))
        if copy != what:
            samples = _open(copy, size, channels, endless, arrays)
            samples.name = shown(what)
            weakref.finalize(samples, scratch.cleanup)
            return samples
        scratch.cleanup()
        if parquet:
            return _from_parquet(what, size, channels)
    elif isinstance(what, str):
        path = Path(what).expanduser()
        require(not _is_run(path), f"{path} is the folder of a run or a study, where samples are needed.")
        is_folder, is_file = os.path.isdir(path), os.path.isfile(path)  # noqa: PTH112, PTH113 (long patterns)
        if parquet_files(what):
            return _from_parquet(what, size, channels)
        if is_folder and not holds_shards(path):
            if record := SamplingRecord.read(path):
                return _from_sampling_job(path, record, size, channels)
            if not (arrays or arrays_in(path)):
                return FolderSamples(path, size, channels)
            return ItemSamples(what, replace(reading_options(what, arrays), channels=channels))
        if path.suffix.lower() == ".npz" or (is_file and not is_shard(path.name) and path.name != NAME):
            return _from_file(path, size, channels, arrays)
        require_present(what)
    location, shards = locate(what), partial(make, "Shards", path=what, channels=channels)
    if location.manifest:  # packed shards are never cropped; the scorer compares their size with the samples'
        require(
            not (channels and location.manifest.arrays),
            f"{shown(str(what))} holds arrays, but images are scored against images, also for a model of latents.",
        )
        return _from_shards(shards())
    if arrays:
        return ItemSamples(what if isinstance(what, str) else "::".join(what), Options(raw=True))
    with suppress(UsageError):  # any other fault comes up again below
        return _from_shards(shards(size=size))
    return _from_shards(shards(size=size, classes=0))  # the labels cannot be numbered; few scores need them


def _from_parquet(source: str, size: int | None, channels: int | None) -> Samples:
    options = Options(size=size, channels=channels, caption_column="none")
    try:
        return ItemSamples(source, options)
    except AmbiguousLabels:  # few scores need classes
        return ItemSamples(source, replace(options, label_column="none"))


def _from_file(path: Path, size: int | None, channels: int | None, arrays: ArrayInfo | None) -> Samples:
    """Open an .npz file in ADM's layout, or else any file that `cafm pack` reads."""
    if path.suffix.lower() == ".npz":
        with suppress(OtherLayout):
            samples = NpzSamples(path, as_images=bool(channels))
            if not (arrays and samples.count):
                return samples
    options = replace(reading_options(str(path), arrays), channels=channels)
    if not (is_array_file(path) or is_number_table(str(path), options)):
        options = replace(options, size=size)
    return ItemSamples(str(path), options)


def _from_shards(source: ShardSource) -> Samples:
    require(source.path is not None, "Set Evaluation.reference, or DATA, to the real samples.")
    if not source.is_indexed():
        return StreamedSamples(source)
    location = locate(source.path)
    if location.remote:
        return RemoteSamples(source)
    return SourceSamples(source, 0, [Path(shard.name) for shard in location.shards])


def is_model(path: Path) -> bool:
    """Tell whether a path names weights, and not samples: a checkpoint, a pipeline, a run or a study."""
    is_checkpoint = path.suffix.lower() in torch_files.SUFFIXES
    return is_checkpoint or _is_run(path) or bool(runs_in(path)) or pipelines.is_pipeline(path)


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
    if record.format == "csv":
        options = Options(columns=record.arrays, label_column="none", header="yes", decimal="point")
        samples = ItemSamples(str(folder / TABLE), options)
        samples.labels = None if record.labels is None else torch.tensor(record.labels)
    elif record.arrays is not None:
        samples = ItemSamples(str(folder / ARCHIVE), Options(raw=True))
    elif record.format == "npz":
        samples = NpzSamples(folder / ARCHIVE)
    else:
        samples = FolderSamples(folder / IMAGES, size, channels, drawn=True)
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
    """Every image below a folder, with its subfolders as classes, or else with those that a table gives to all.

    Black and white are found as `cafm pack` finds them, unless the images were `drawn` by a model.
    """

    def __init__(self, folder: Path, size: int | None, channels: int | None, drawn: bool = False) -> None:
        try:
            listing = folders.ImageFolder(folder, Path(os.devnull), class_depth=None)
        except UsageError as error:
            raise UsageError(
                f"{folder} holds both training and held-out images. Name one of its parts."
            ) from error
        items = sorted(listing.collection(None).items, key=lambda item: item.name)
        require(items, f"{folder} holds no images, shards or model. For .npy files, add --raw.")
        _require_no_model_output(folder, {item.name.rpartition("/")[0] for item in items})
        self.name, self.count, self.size = str(folder), len(items), size
        self.files = [folder / item.name for item in items]
        self.scaling = images.FULL_SCALE if drawn else scaling_of_files(items, images.decode_image, None, 1)
        if not self._label(items, numbered=False) and not drawn:
            with suppress(UsageError):  # few scores need classes
                tabled = listing.collection(None, find_tables=True)
                by_file = {item.file: item for item in tabled.items}
                self._label([by_file.get(item.file, item) for item in items], tabled.numbered)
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

    def digest(self) -> str:
        """Compute a digest of the files, and of any range that changes their values."""
        ranges = {kind: bounds for kind, bounds in self.scaling.ranges.items() if bounds != FULL[kind]}
        return digest(super().digest(), sorted(ranges.items())) if ranges else super().digest()

    def _label(self, items: Sequence[Item], numbered: bool) -> bool:
        """Take the items' classes if all have one, and tell whether they do."""
        if len(classes := [item.label for item in items if item.label is not None]) == len(items):
            self.class_names, numbers = number_classes(set(classes), None, numbered)
            self.labels = torch.tensor([numbers[name] for name in classes])
        return self.labels is not None

    def _pixels(self, path: Path) -> np.ndarray:
        pixels = images.to_array(self._image(path), self.shape[0])
        require(
            pixels.shape == self.shape,
            f"{path} differs in size from {self.files[0]}. Crop all images to one size with --size N.",
        )
        return pixels

    def _image(self, path: Path) -> images.Image.Image:
        try:
            image = images.decode_image(path.read_bytes(), self.scaling)
            return images.center_crop(image, self.size) if self.size else image
        except images.Unreadable as error:
            raise UsageError(f"{path} cannot be scored: {error}. Remove or replace it.") from error
