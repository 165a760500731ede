"""Copies a remote source of images, arrays or tables to the disk, where it is opened as a local one."""

import logging
import shutil
from pathlib import Path
from urllib.parse import unquote

from tqdm import tqdm

from cafm.data.locate import file_name, is_shard
from cafm.data.manifest import NAME
from cafm.data.packing.arrays import is_array_file, labels_name
from cafm.data.packing.folders import PICTURES
from cafm.data.records import TABLE_SUFFIXES
from cafm.data.storage.background import map_in_threads
from cafm.data.storage.download import copy_remote, status_of
from cafm.data.storage.filesystems import filesystem, on_hub, require_readable
from cafm.data.storage.listing import WILDCARD, entries_of, files_below, forget_listings
from cafm.data.storage.retries import NotServed, retrying
from cafm.utils.errors import UsageError, require
from cafm.utils.urls import is_remote, is_url, split_query

log = logging.getLogger(__name__)


def is_remote_file(source: str) -> bool:
    """Whether a source is the address of an array or a table."""
    name = file_name(source)
    return is_remote(source) and (is_array_file(Path(name)) or name.lower().endswith(TABLE_SUFFIXES))


def download_file(address: str, folder: Path) -> Path:
    """Copy an array or a table into `folder`, with the file of its labels if there is one beside it."""
    require_readable(address)
    forget_listings(address)
    (location, query), name = split_query(address), file_name(address)
    path = folder / (Path(unquote(name)).name if is_url(address) else name)
    _download(address, path)
    if is_array_file(path) and labels_name(name) != name:
        labels = location.removesuffix(name) + labels_name(name) + query
        try:
            status_of(labels)
        except NotServed as error:  # a signature may hold for one file only
            log.warning("No file of labels is used: %s", error.message)
        else:
            _download(labels, path.with_name(labels_name(path.name)))
    return path


def list_remote_folder(source: str) -> list[str]:
    """List the files of a store's folder that is no folder of shards. For any other source, return none."""
    name = file_name(source)
    is_pattern = "::" in source or "{" in source or WILDCARD.search(source)
    if not is_remote(source) or is_url(source) or is_pattern or is_shard(name) or name == NAME:
        return []
    require_readable(source)
    forget_listings(source)
    entries = entries_of(source.rstrip("/"))
    if any(map(is_shard, entries)) and (NAME in entries or not any(map(_is_picture, entries))):
        return []
    return files_below(source.rstrip("/"))


def download_folder(source: str, names: list[str], folder: Path) -> Path:
    """Copy the files `names` of a store's folder into `folder`."""
    source = source.rstrip("/")
    if not any(_is_picture(name) or is_array_file(Path(name)) for name in names):
        example = next((name.rpartition("/")[0] for name in names if is_shard(file_name(name))), None)
        advice = f" For its shards, name their own folder, as in {source}/{example}." if example else ""
        raise UsageError(f"{source} holds no images, arrays or Parquet files.{advice}")
    for name in names:
        outside = not {"", ".", ".."}.isdisjoint(name.replace("\\", "/").split("/"))
        require(not outside, f"{source}/{name} has a name that no local file can have. Rename it.")
    download = _download_from_hub if on_hub(source) else _download
    done = map_in_threads(lambda name: download(f"{source}/{name}", folder / name), names)
    list(tqdm(done, "downloading", len(names), unit=" files", delay=2, leave=False))
    return folder


def _is_picture(name: str) -> bool:
    return name.rpartition(".")[2].lower() in PICTURES


def _download(address: str, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        copy_remote(address, file)


def _download_from_hub(address: str, path: Path) -> None:
    """Fetch a file in one request. `_download` asks for its version, for which the Hub lists its whole folder."""

    def attempt() -> None:
        fs, remote = filesystem(address)
        with fs.open(remote, block_size=0) as source, path.open("wb") as file:
            shutil.copyfileobj(source, file)

    path.parent.mkdir(parents=True, exist_ok=True)
    retrying(address, attempt)
