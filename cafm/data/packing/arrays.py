"""Images and other arrays in NumPy files and in MNIST's IDX files."""

import gzip
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from cafm.core.contracts.data import ArrayInfo
from cafm.data import images
from cafm.data.fields import Request
from cafm.data.packing.fields import FieldFinder
from cafm.data.packing.items import Item, ItemSource, spool
from cafm.data.packing.measure import AS_RAW, scaling_of_array
from cafm.data.packing.options import Options
from cafm.data.ranges import Scaling, quantize
from cafm.utils.errors import UsageError, require

IMAGE_KEYS = ("images", "x", "imgs", "data", "x_train", "train_images", "arr_0")
LABEL_KEYS = ("labels", "y", "targets", "target", "label", "y_train", "train_labels", "arr_1")
IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
SMALLEST_SIDE = 8  # of an oblong image; a narrower array is more likely a signal with several channels


def is_array_file(path: Path) -> bool:
    """Whether the name is that of a NumPy or IDX file."""
    return bool(re.search(r"(\.np[yz]|idx\d?([-.]ubyte)?(\.gz)?)$", path.name.lower()))


def arrays_in(folder: Path) -> Path | None:
    """Find the training images in a folder such as MNIST's download."""
    return min(filter(is_array_file, folder.glob("*train-images*")), default=None)


def labels_name(name: str) -> str:
    """Return the name that the labels of this file would have, with "labels" for "images"."""
    return name.replace("images", "labels").replace("idx3", "idx1")


def labels_beside(path: Path) -> Path | None:
    """Find the file of labels that is named alike."""
    sibling = path.with_name(labels_name(path.name))
    return sibling if sibling != path and sibling.is_file() else None


def open_array(
    path: Path, labels_path: Path | None, scratch: Path, options: Options, finder: FieldFinder
) -> ItemSource:
    """Open a file of images, vectors or raw arrays, with one item for each row."""
    x = _open(path, IMAGE_KEYS, scratch / "images")
    if x is None:
        raise UsageError(f"{path} has no array named {', '.join(IMAGE_KEYS)}.")
    labels = _labels(path, labels_path, scratch)
    require(
        x.ndim > (0 if options.raw else 1) and x.size and x.dtype.kind in "buif",
        f"{path} holds no {'samples' if options.raw else 'images'}: {x.dtype} {x.shape}.",
    )
    if labels is not None and len(labels) != len(x):
        raise UsageError(f"{path} has {len(x)} samples, but there are {len(labels)} labels.")
    further = [_field(path, request, finder, scratch, len(x)) for request in finder.requests]
    if not x.flags.c_contiguous:
        np.save(scratch / "rows.npy", np.ascontiguousarray(x))
        x = np.load(scratch / "rows.npy", mmap_mode="r")
    if raw := options.raw or (x.ndim == 2 and x.dtype.kind == "f"):
        shape, scaling = x.shape[1:] or (1,), Scaling()
    else:
        shape = _image_shape(x, path, as_images=bool(options.size or options.range))
        scaling = scaling_of_array(x, str(path), options.range)
        _require_alpha(x, path, scaling)
    return ItemSource(
        _items(x, labels, path.stat().st_mtime_ns, further, finder),
        partial(_decode_raw if raw else _decode_image, x.shape[1:] or (1,), x.dtype),
        shape,
        scaling=scaling,
        skipped=_other_arrays(path, labels_path is None, [request.member for request in finder.requests]),
        arrays=ArrayInfo() if raw else None,
    )


def _decode_raw(shape: tuple[int, ...], dtype: np.dtype, data: bytes, scaling: Scaling) -> np.ndarray:
    return np.frombuffer(data, dtype).reshape(shape)


def _decode_image(shape: tuple[int, ...], dtype: np.dtype, data: bytes, scaling: Scaling) -> Image.Image:
    return images.from_array(scaling.apply(np.frombuffer(data, dtype).reshape(shape)))


def _field(path: Path, request: Request, finder: FieldFinder, scratch: Path, count: int) -> np.ndarray:
    """Open the array with a row of this field for each sample: in a file of its own, or in the same .npz."""
    file, name = finder.places.get(request.name, path), request.member
    require(
        is_array_file(file) and (file != path or path.suffix.lower() == ".npz"),
        f"Give the field {name} as an array of an .npz file, or as --fields {name}=FILE.npy.",
    )
    keys = (name.lower(),) if file == path else (name.lower(), "arr_0")
    if (values := _open(file, keys, scratch / f"field-{request.name}")) is None:
        raise UsageError(f"{file} has no array named {name}.")
    require(
        values.shape[:1] == (count,),
        f"{path} has {count} samples, but the field {name} has the shape {values.shape}.",
    )
    return values


def _image_shape(x: np.ndarray, path: Path, as_images: bool) -> tuple[int, ...]:
    """Return (channels, height, width). Refuse what may be signals, unless the options say `as_images`."""
    require(
        images.is_picture(blank := np.zeros(x.shape[1:], np.uint8)),
        f"{path} has the shape {x.shape}. Images need (N, H, W), (N, H, W, C) or (N, C, H, W), with 1 or 3 "
        f"channels. {AS_RAW}",
    )
    picture = images.from_array(blank)
    oblong = picture.height != picture.width and (x.ndim == 3 or min(picture.size) < SMALLEST_SIDE)
    require(
        as_images or not oblong or x.dtype in (np.uint8, np.bool_),
        f"{path} has the shape {x.shape}, so it may hold signals, which would be rounded to 8 bits. "
        f"If they are images, give --range BLACK WHITE. {AS_RAW}",
    )
    return len(picture.getbands()), picture.height, picture.width


def _require_alpha(x: np.ndarray, path: Path, scaling: Scaling) -> None:
    """Refuse a fourth channel unless it looks like transparency: mostly fully clear or fully opaque."""
    if x.shape[3:] == (4,) and x.shape[1] not in (1, 3):
        fourth = quantize(np.nan_to_num(_some_rows(x)[..., 3]), scaling.range_of(x))
        require(
            np.isin(fourth, (0, 255)).mean() >= 0.5 and fourth.any(),
            f"The fourth channel of {path} does not look like transparency, and would be lost. "
            f"For images, save the first three, x[..., :3]. {AS_RAW}",
        )


def _some_rows(x: np.ndarray) -> np.ndarray:
    return x[:: max(1, len(x) // 100)]


def _other_arrays(path: Path, own_labels: bool, fields: Sequence[str]) -> list[str]:
    """List the arrays of an .npz file that are not its samples, its labels or the `fields`."""
    if path.suffix.lower() != ".npz":
        return []
    with zipfile.ZipFile(path) as archive:
        used = [_member(archive, IMAGE_KEYS), _member(archive, LABEL_KEYS) if own_labels else None]
        used += [_member(archive, (name.lower(),)) for name in fields]
        others = [name for name in archive.namelist() if name not in used]
    return [f"{path.name}: {name}: only the array {used[0]} and its labels are packed" for name in others]


def _member(archive: zipfile.ZipFile, keys: tuple[str, ...]) -> str | None:
    """Find the first of `keys` that the archive has."""
    members = {name.removesuffix(".npy").lower(): name for name in archive.namelist()}
    return next((members[key] for key in keys if key in members), None)


def _items(
    x: np.memmap, labels: np.ndarray | None, stamp: int, further: Sequence[np.ndarray], finder: FieldFinder
) -> Iterator[Item]:
    size, file = x[0].nbytes, str(x.filename)
    for row in range(len(x)):
        label = None if labels is None else str(labels[row])
        parts = [finder.inline(np.asarray(values[row])) for values in further]
        yield Item(f"row {row}", file, x.offset + row * size, size, label, None, stamp, fields=parts)


def _labels(path: Path, file: Path | None, scratch: Path) -> np.ndarray | None:
    """Read the labels from the given file, or else from the same .npz."""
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
    flat = labels.reshape(-1)
    return np.char.decode(flat, "utf-8", "backslashreplace") if flat.dtype.kind == "S" else flat


def _open(path: Path, keys: tuple[str, ...], copy: Path) -> np.memmap | None:
    """Map a file's array from disk. Of an .npz, take the first of `keys` that it has."""
    suffix = path.suffix.lower()
    try:
        if suffix == ".npz":
            with zipfile.ZipFile(path) as archive:
                found = _member(archive, keys)
                return np.lib.format.open_memmap(spool(archive.open(found), copy), "r") if found else None
        if suffix == ".gz":
            with gzip.open(path) as file:
                return _open_idx(spool(file, copy))  # type: ignore[arg-type]
        return np.lib.format.open_memmap(path, "r") if suffix == ".npy" else _open_idx(path)
    except (ValueError, EOFError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error) as error:
        raise UsageError(f"{path} is cut, damaged or not a plain array: {error}") from error


def _open_idx(path: Path) -> np.memmap:
    """Map an IDX file: two zero bytes, the type, the number of axes, each as a big-endian int32, the values."""
    with path.open("rb") as file:
        magic = file.read(4)
        if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in IDX_TYPES:
            raise ValueError("it has no IDX header")
        shape = np.frombuffer(file.read(4 * magic[3]), ">u4").tolist()
    return np.memmap(path, IDX_TYPES[magic[2]], "r", 4 + 4 * magic[3], tuple(shape))
