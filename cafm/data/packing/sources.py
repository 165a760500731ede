"""Tells what kind of source a path is, and opens it."""

import logging
import os
from pathlib import Path

from cafm.data.locate import file_name, is_shard, require_present
from cafm.data.manifest import NAME, is_ours
from cafm.data.packing.arrays import arrays_in, is_array_file, labels_beside, open_array
from cafm.data.packing.csv_numbers import open_numbers
from cafm.data.packing.downloads import download_file, download_folder, is_remote_file, list_remote_folder
from cafm.data.packing.fields import FieldFinder
from cafm.data.packing.folders import PICTURES, ImageFolder
from cafm.data.packing.items import ItemSource
from cafm.data.packing.options import Options
from cafm.data.packing.parquet import open_parquet
from cafm.data.packing.parquet_files import parquet_below, parquet_files
from cafm.data.packing.shards import open_shards
from cafm.data.packing.tables import lists_files
from cafm.data.records import TABLE_SUFFIXES
from cafm.data.tars import SUFFIXES
from cafm.utils.errors import UsageError, require

NUMBER_TABLES = (".csv", ".tsv")

log = logging.getLogger(__name__)


def open_source(source: str, out: Path, scratch: Path, options: Options) -> ItemSource:
    """Open a folder of images, a table, an array, Parquet files or shards. `scratch` takes temporary copies."""
    require_present(source)
    finder = FieldFinder(options.fields, scratch)
    source, parquet = local_or_parquet(source, scratch)
    if parquet:
        require(
            not (options.table or options.labels or options.class_depth is not None),
            "--table, --labels and --class-depth do not apply to Parquet files. See --label-column.",
        )
        opened = open_parquet(parquet, scratch, options, finder)
    else:
        require(
            not (options.image_column or options.caption_column),
            "--image-column and --caption-column are for Parquet files.",
        )
        opened = _open(source, out, scratch, options, finder)
    table_options = (
        options.columns or options.header or options.decimal or (options.label_column and not parquet)
    )
    require(
        not table_options or (opened.arrays and opened.arrays.columns),
        "--columns, --label-column, --header and --decimal are for a CSV of numbers.",
    )
    opened.fields = finder.requests
    return opened


def is_number_table(source: str, options: Options) -> bool:
    """Whether a source is a CSV whose rows are the samples, and not one that lists files."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111
    if options.columns and is_remote_file(source):
        return file_name(source).lower().endswith(NUMBER_TABLES)
    if not (os.path.isfile(path) and path.suffix.lower() in NUMBER_TABLES):  # noqa: PTH113
        return False
    return bool(options.columns) or not (options.size or lists_files(path))


def local_or_parquet(source: str, scratch: Path) -> tuple[str, list[str]]:
    """Return the source and its Parquet files, if it has any. Other remote data but shards is downloaded."""
    if is_remote_file(source):
        return str(download_file(source, scratch / "source")), []
    if parquet := parquet_files(source):
        return source, parquet
    if not (names := list_remote_folder(source)):
        return source, []
    if parquet := parquet_below(source, names):
        return source, parquet
    return str(download_folder(source, names, scratch / "source")), []


def _open(source: str, out: Path, scratch: Path, options: Options, finder: FieldFinder) -> ItemSource:
    # Unlike Path's methods, these never raise for a URL or a long pattern.
    path = Path(os.path.expanduser(source))  # noqa: PTH111
    is_folder, is_file = os.path.isdir(path), os.path.isfile(path)  # noqa: PTH112, PTH113
    array = path if is_file and is_array_file(path) else None
    if is_folder and (array := arrays_in(path)):
        log.info("Reading %s.", array)
    if options.labels and not array:
        raise UsageError("--labels is for NumPy and IDX files. For a folder of images, use --table.")
    if is_number_table(source, options):
        require(not (options.table or finder.places), f"--table and NAME=PATH do not apply to {source}.")
        return open_numbers(path, scratch, options, finder)
    if is_file and path.suffix.lower() in TABLE_SUFFIXES:
        return ImageFolder(path.parent, out, options.class_depth or 0, finder, options.raw).collection(path)
    if is_folder and not array and not holds_shards(path):
        table = None if options.table == Path("none") else options.table
        folder = ImageFolder(path, out, options.class_depth, finder, options.raw)
        return folder.collection(table, find_tables=not options.table)
    require(
        array or not is_file or path.name == NAME or is_shard(path.name),
        f"{source} cannot be packed. Give a folder, a table ({', '.join(TABLE_SUFFIXES)}), "
        f"an .npy, .npz, IDX or Parquet file, or shards ({', '.join(SUFFIXES)}).",
    )
    if options.table or options.class_depth is not None:
        raise UsageError("--table and --class-depth are for folders of images.")
    if array:
        labels = options.labels or labels_beside(array)
        opened, read = open_array(array, labels, scratch, options, finder), [array, labels]
    else:
        opened = open_shards(source, scratch, options, finder)
        read = [file for file in path.iterdir() if is_shard(file.name)] if is_folder else []
    if is_folder and not _is_packed(path):
        used = {file.resolve() for file in [*read, out] if file}
        others = [file for file in path.iterdir() if file.resolve() not in used]
        opened.skipped += [f"{file.name}: it is not part of the data that was packed" for file in others]
    return opened


def holds_shards(folder: Path) -> bool:
    """Whether a folder is a pack, or holds shards but no images that may have come out of them."""
    if _is_packed(folder):
        return True
    visible = (path for path in folder.iterdir() if not path.name.startswith((".", "_")))
    if any(path.is_dir() or path.suffix[1:].lower() in PICTURES for path in visible):
        return False
    return any(is_shard(path.name) for path in folder.iterdir())


def _is_packed(folder: Path) -> bool:
    return (folder / NAME).is_file() and is_ours((folder / NAME).read_bytes())
