"""Finds the Parquet files that a source names: one file, a pattern, or a data set's folder."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from cafm.data.locate import expand, file_name, is_shard
from cafm.data.packing.folders import PICTURES
from cafm.data.records import TABLES
from cafm.utils.errors import UsageError, abridged
from cafm.utils.urls import split_query

HUB_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\b")  # as in train-00003-of-00012.parquet
SPLIT = re.compile(r"(?<![a-z])(train|validation|valid|val|dev|test)(?![a-z])", re.IGNORECASE)
MAX_PICTURES = 100  # that a data set's folder may hold besides, such as its README's

log = logging.getLogger(__name__)


def is_parquet(name: str) -> bool:
    """Whether a file's name is that of a Parquet file, and not hidden."""
    return name.lower().endswith(".parquet") and not name.startswith((".", "_"))


def parquet_files(source: str) -> list[str]:
    """List the Parquet files of a name, a pattern or a local folder; none if the source is of another kind."""
    folder = os.path.expanduser(source)  # noqa: PTH111 (unlike Path's methods, these never raise)
    if os.path.isdir(folder):  # noqa: PTH112
        return parquet_below(folder, _walk(Path(folder)))
    if all(split_query(part.strip())[0].lower().endswith(".parquet") for part in source.split("::")):
        return list(dict.fromkeys(expand(source, is_parquet, "Parquet files")))
    return []


def parquet_below(folder: str, names: Iterable[str]) -> list[str]:
    """Choose the Parquet files among a folder's `names`, unless they only describe its shards or pictures."""
    found, pictures = [], 0
    for name in names:
        file = name.rpartition("/")[2]
        pictures += file.rpartition(".")[2].lower() in PICTURES
        if is_shard(file) or pictures > MAX_PICTURES:
            return []
        if is_parquet(file) and file.lower() not in TABLES and not re.search(r"(^|/)\.", name):
            found.append(name)
    if pictures and not any(HUB_NAME.match(file_name(name)) for name in found):
        return []
    folder = folder.rstrip("/")
    _require_one_split(folder, found)
    return [f"{folder}/{name}" for name in sorted(found)]


def _walk(folder: Path) -> Iterator[str]:
    """Yield the relative paths of a folder's files, as far as they are asked for. Hidden folders are left out."""
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        prefix = Path(parent).relative_to(folder)
        yield from ((prefix / name).as_posix() for name in files)


def _require_one_split(folder: str, names: Sequence[str]) -> None:
    """Refuse to mix splits or configurations, and warn of files that are missing by their numbers."""
    groups = defaultdict(list)
    for name in sorted(names):
        parent, slash, file = name.rpartition("/")
        hub, split = HUB_NAME.match(file), SPLIT.search(file)
        start = f"{hub[1]}-" if hub else file[: split.end()] if split else ""
        groups[f"{parent}{slash}{start}*.parquet"].append(hub)
    if len(groups) > 1:
        example = next((pattern for pattern in groups if "train" in pattern), next(iter(groups)))
        raise UsageError(
            f"{folder} holds several splits or parts: {abridged(groups)}. Name one, as in '{folder}/{example}'."
        )
    for pattern, found in groups.items():
        if found[0] and len(found) < int(found[0][2]):
            log.warning(
                "Only %d of the %d files of %s are in %s.", len(found), int(found[0][2]), pattern, folder
            )
