"""Images in NumPy files and in MNIST's IDX files."""

import gzip
import logging
import re
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from cafm.data import images
from cafm.data.images import Unreadable
from cafm.data.packing.items import Collection, Item, spool
from cafm.errors import UsageError, require

IMAGE_KEYS = ("images", "x", "imgs", "data", "x_train", "train_images", "arr_0")
LABEL_KEYS = ("labels", "y", "targets", "target", "label", "y_train", "train_labels", "arr_1")
IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}

log = logging.getLogger(__name__)


def is_array_file(path: Path) -> bool:
    return bool(re.search(r"(\.np[yz]|idx\d?([-.]ubyte)?(\.gz)?)$", path.name.lower()))


def arrays_in(folder: Path) -> Path | None:
    """The training images in a folder such as MNIST's download."""
    return next(iter(sorted(filter(is_array_file, folder.glob("*train-images*")))), None)


def array_collection(path: Path, labels_path: Path | None, scratch: Path) -> Collection:
    x = _open(path, IMAGE_KEYS, scratch / "images")
    if x is None:
        raise UsageError(f"{path} has no array named {', '.join(IMAGE_KEYS)}.")
    labels = _labels(path, labels_path, scratch)
    require(x.ndim > 1 and x.size and x.dtype.kind in "buif", f"{path} holds no images: {x.dtype} {x.shape}.")
    require(
        labels is None or len(labels) == len(x),
        f"{path} has {len(x)} images, but there are {0 if labels is None else len(labels)} labels.",
    )
    if not x.flags.c_contiguous:
        np.save(scratch / "rows.npy", np.ascontiguousarray(x))
        x = np.load(scratch / "rows.npy", mmap_mode="r")
    if x.ndim == 2 and x.dtype.kind == "f":
        decode, shape = _Row(x.shape[1:], x.dtype.str, None), x.shape[1:]
    else:
        require(
            images.is_picture(blank := np.zeros(x.shape[1:], np.uint8)),
            f"{path} has the shape {x.shape}. Images need (N, H, W), (N, H, W, C) or (N, C, H, W).",
        )
        picture = images.from_array(blank)
        decode = _Row(x.shape[1:], x.dtype.str, _value_range(x, path))
        shape = (len(picture.getbands()), picture.height, picture.width)
    return Collection(_items(x, labels, path.stat().st_mtime_ns), decode, shape)


@dataclass(frozen=True)
class _Row:
    shape: tuple[int, ...]
    dtype: str
    black_and_white: tuple[float, float] | None  # None for vectors, which keep their values

    def __call__(self, data: bytes) -> Image.Image | np.ndarray:
        x = np.frombuffer(data, self.dtype).reshape(self.shape)
        if not np.isfinite(x).all():
            raise Unreadable("it holds values that are not finite")
        if self.black_and_white is None:
            return x.astype(np.float32)
        black, white = self.black_and_white
        return images.from_array(np.rint((x.astype(float) - black) * 255 / (white - black)).astype(np.uint8))


def _items(x: np.memmap, labels: np.ndarray | None, stamp: int) -> Iterator[Item]:
    size = x[0].nbytes
    for row in range(len(x)):
        label = None if labels is None else str(labels[row])
        yield Item(f"row {row}", str(x.filename), x.offset + row * size, size, label, None, stamp)


def _value_range(x: np.ndarray, path: Path) -> tuple[float, float]:
    if x.dtype == np.uint8:
        return 0, 255
    low, high = np.fmin.reduce(x, axis=None), np.fmax.reduce(x, axis=None)
    ranges = {"f": [(0, 1), (-1, 1), (0, 255)], "b": [(0, 1)]}.get(x.dtype.kind, [(0, 255), (0, 65535)])
    for black, white in ranges:
        if black <= low and high <= white:
            log.info("The values run from %g to %g, so %g is black and %g is white.", low, high, black, white)
            return black, white
    raise UsageError(f"The values in {path} run from {low:g} to {high:g}. Convert them to uint8.")


def _labels(path: Path, given: Path | None, scratch: Path) -> np.ndarray | None:
    """From the given file, the same .npz, or a file named alike with "labels" for "images"."""
    sibling = path.with_name(path.name.replace("images", "labels").replace("idx3", "idx1"))
    file = given or (sibling if sibling != path and sibling.is_file() else None)
    if file is None and path.suffix.lower() != ".npz":
        return None
    labels = _open(file or path, (*LABEL_KEYS, "arr_0") if file else LABEL_KEYS, scratch / "labels")
    if labels is None:
        require(file is None, f"{file} has no array named {', '.join(LABEL_KEYS)}.")
        return None
    if labels.ndim == 2 and labels.shape[1] > 1 and (np.count_nonzero(labels, axis=1) == 1).all():
        return labels.argmax(1)
    require(
        labels.ndim and labels.size == len(labels),
        f"The labels in {file or path} have the shape {labels.shape}. Give one label for each image.",
    )
    return labels.reshape(-1).astype(str) if labels.dtype.kind == "S" else labels.reshape(-1)


def _open(path: Path, keys: tuple[str, ...], copy: Path) -> np.memmap | None:
    """The file's array, mapped from disk; from an .npz, the first of `keys` that it has."""
    suffix = path.suffix.lower()
    try:
        if suffix == ".npz":
            with zipfile.ZipFile(path) as archive:
                members = {name.removesuffix(".npy").lower(): name for name in archive.namelist()}
                found = [members[key] for key in keys if key in members]
                return np.lib.format.open_memmap(spool(archive.open(found[0]), copy), "r") if found else None
        if suffix == ".gz":
            with gzip.open(path) as file:
                return _open_idx(spool(file, copy))  # type: ignore[arg-type]
        return np.lib.format.open_memmap(path, "r") if suffix == ".npy" else _open_idx(path)
    except (ValueError, EOFError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error) as error:
        raise UsageError(f"{path} is cut, damaged or not a plain array: {error}") from error


def _open_idx(path: Path) -> np.memmap:
    """Two zero bytes, the type, the number of axes, each axis as a big-endian int32, then the values."""
    with path.open("rb") as file:
        magic = file.read(4)
        if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in IDX_TYPES:
            raise ValueError("it has no IDX header")
        shape = np.frombuffer(file.read(4 * magic[3]), ">u4").tolist()
    return np.memmap(path, IDX_TYPES[magic[2]], "r", 4 + 4 * magic[3], tuple(shape))
