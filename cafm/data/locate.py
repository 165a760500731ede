"""Finds the shards that DATA names: built-in data, a folder, a file, a glob, a brace pattern or addresses."""

import glob
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice, pairwise
from pathlib import Path
from typing import IO
from urllib.parse import unquote

from braceexpand import braceexpand

from cafm.data.manifest import NAME, UNFINISHED, Manifest, Shard
from cafm.data.storage.cache import RemoteShard, ShardCache
from cafm.data.storage.download import open_remote
from cafm.data.storage.filesystems import require_readable, require_safe_protocol
from cafm.data.storage.listing import WILDCARD, entries_of, forget_listings, matching
from cafm.data.storage.retries import NotServed
from cafm.data.tars import SUFFIXES, decompressor
from cafm.utils.errors import UsageError, require, suggest
from cafm.utils.urls import is_remote, is_url, shown, split_query

BUILT_IN = {name: Path(__file__).parents[1] / "assets" / name for name in ("digits", "digits-test")}
MAX_SHARDS = 1_000_000
MAX_MANIFEST_BYTES = 128 << 20


@dataclass(frozen=True)
class Location:
    """The shards of a data set."""

    shards: list[Shard]
    manifest: Manifest | None  # describes the samples; the shards may be only some of those that it lists

    @property
    def remote(self) -> bool:
        """Whether any shard is on a server."""
        return any(is_remote(shard.name) for shard in self.shards)

    @property
    def compressed(self) -> bool:
        """Whether any shard is compressed, so that its samples cannot be read by their offsets."""
        return any(decompressor(file_name(shard.name)) for shard in self.shards)

    @property
    def seekable(self) -> bool:
        """Whether all shards are local and uncompressed."""
        return not self.remote and not self.compressed


def locate(data: str | Sequence[str]) -> Location:
    """Find the shards that `data` names, and what the manifests beside them say. `::` joins several parts."""
    read_folder = cache(_read_folder)
    shards: list[Shard] = []
    manifests: dict[str, Manifest | None] = {}  # by folder, and None for each shard that no manifest lists
    for name in expand(data, is_shard):
        folder, only_file = _split(name)
        _, query = split_query(name)  # a signature, which the manifest and shards need too
        manifest, entries = read_folder(folder, query)
        for file in [only_file] if only_file else entries or _shards_in(folder):
            path = name if only_file else f"{folder}/{file}{query}"
            shards.append(_checked(replace(entries.get(file, Shard(file)), name=path)))
            manifests |= {folder: manifest} if file in entries else {path: None}
    require(shards, "DATA names no shards.")
    (first, manifest), *others = manifests.items()
    for other, its in others:
        require(
            (manifest and manifest.sample_format) == (its and its.sample_format),
            f"{shown(first)} and {shown(other)} differ in size, columns, channels, classes or codec, "
            "or only one has a manifest. Pack them together.",
        )
    if manifest and others:
        manifest = manifest.joined([its for _, its in others if its])
    return Location(list(dict.fromkeys(shards)), manifest)


def expand(data: str | Sequence[str], wanted: Callable[[str], bool], kind: str = "shards") -> list[str]:
    """List the files and folders that `data` names. Wildcards match packed folders, and files that are `wanted`."""
    parts = data.split("::") if isinstance(data, str) else data
    for part, following in pairwise(parts):
        if is_remote(following) and not _exists(part):  # fsspec's chains, as in simplecache::s3://…
            require_safe_protocol(part)
    return [
        match for part in parts for name in _names(part.strip()) for match in _matches(name, wanted, kind)
    ]


@contextmanager
def open_shard(shard: Shard, cache: ShardCache | None = None) -> Iterator[IO[bytes]]:
    """Open a shard as a plain tar, wherever it lies and however it is compressed."""
    decompress = decompressor(file_name(shard.name)) or nullcontext
    with _open_stored(shard, cache) as stored, decompress(stored) as file:
        yield file


@contextmanager
def _open_stored(shard: Shard, cache: ShardCache | None) -> Iterator[IO[bytes]]:
    if not is_remote(shard.name):
        with Path(shard.name).open("rb") as file:
            yield file
    elif cache and (copy := cache.fetch(remote := RemoteShard.of(shard))):
        with copy:
            try:
                yield copy
            except UsageError:
                cache.discard(remote)  # the fault may lie in the copy alone
                raise
    else:
        with open_remote(shard.name, shard.bytes) as download:
            yield download


def file_name(name: str) -> str:
    """Return the last part of a path or URL."""
    return Path(split_query(name)[0]).name


def require_present(data: str) -> None:
    """Refuse a plain path that does not exist. Patterns and URLs are left to `locate`."""
    present = data in BUILT_IN or re.search(r"[*?[{:]", data) or _exists(data)
    require(present, f"{shown(data)} does not exist.{suggest(data, BUILT_IN)}")


def is_shard(name: str) -> bool:
    """Whether a file's name is that of a shard, and not hidden."""
    return name.lower().endswith(SUFFIXES) and not name.startswith(".")


def _names(part: str) -> list[str]:
    """Expand the braces in one part of DATA."""
    require(part, "DATA is empty. Set it to a folder of shards, which `cafm pack` makes.")
    if part in BUILT_IN:
        require(
            not Path(part, NAME).exists(),
            f"{part} names both built-in data and a folder here. Write ./{part} for the folder.",
        )
        return [str(BUILT_IN[part])]
    part = unquote(part.removeprefix("file://")) if part.startswith("file://") else part
    if is_remote(part):
        require_readable(part)
    elif _exists(part):
        return [part]
    elif part.startswith("pipe:"):
        require_safe_protocol("pipe")
    try:
        names = list(islice(braceexpand(part, escape=False), MAX_SHARDS + 1))
    except ValueError:
        raise UsageError(f"The braces in {shown(part)} do not pair up.") from None
    require(len(names) <= MAX_SHARDS, f"{shown(part)} names more than the limit of {MAX_SHARDS:,} shards.")
    if is_remote(part):
        forget_listings(names[0])
    return names


def _exists(name: str) -> bool:
    try:
        return Path(name).expanduser().exists()
    except (OSError, RuntimeError):  # a long pattern is no valid name
        return False


def _matches(pattern: str, wanted: Callable[[str], bool], kind: str) -> list[str]:
    if is_remote(pattern):
        if is_url(pattern) or not WILDCARD.search(pattern):
            return [pattern]
        matches = [name for name in matching(pattern) if wanted(file_name(name))]
        matches = matches or matching(f"{pattern.rstrip('/')}/{NAME}")
    elif _exists(pattern):
        return [str(Path(pattern).expanduser())]
    else:
        found = map(Path, sorted(glob.glob(str(Path(pattern).expanduser()), recursive=True)))  # noqa: PTH207
        matches = [str(path) for path in found if wanted(path.name) or (path / NAME).is_file()]
    require(matches, f"There are no {kind} at {shown(pattern)}.{suggest(pattern, BUILT_IN)}")
    return matches


def _split(name: str) -> tuple[str, str]:
    """Return the folder and the shard's file name, which is "" if the whole folder is meant."""
    plain = shown(name)
    size = "" if plain.lower().endswith((".csv", ".tsv", ".npy", ".npz")) else " --size N"
    no_shard = f"{plain} is no shard ({', '.join(SUFFIXES)}). Make shards with: cafm pack {plain} OUT{size}"
    if is_remote(name):
        address, _ = split_query(name)
        folder, _, file = address.rpartition("/")
        require(not file.lower().endswith((".parquet", ".npy", ".npz", ".csv")), no_shard)
        # A server may give a shard any name, but a store's folders can be told from its files.
        is_file = "." in file and file != NAME if is_url(name) else is_shard(file)
        whole = folder.endswith("/") or not is_file
        return (address.removesuffix(NAME).rstrip("/"), "") if whole else (folder, file)
    path = Path(name)
    if path.is_dir():
        return name, ""
    require(path.name == NAME or path.name.lower().endswith(SUFFIXES), no_shard)
    return str(path.parent), "" if path.name == NAME else path.name


def _read_folder(folder: str, query: str) -> tuple[Manifest | None, dict[str, Shard]]:
    """Return a folder's manifest, and the shards that it lists by their names."""
    manifest = _manifest_in(folder, query)
    return manifest, {shard.name: shard for shard in manifest.shards} if manifest else {}


def _manifest_in(folder: str, query: str) -> Manifest | None:
    name = f"{folder}/{NAME}"
    if is_remote(folder):
        try:
            with open_remote(name + query, pauses=(0, 0.5, 2)) as file:  # a wrong address should fail soon
                return Manifest.parse(file.read(MAX_MANIFEST_BYTES), name)
        except NotServed:
            return None
    if Path(name).is_file():
        return Manifest.parse(Path(name).read_bytes(), name)
    require(not Path(name).is_symlink(), f"{name} is a link to a file that is missing. Copy the data again.")
    _require_finished(folder, not Path(folder, UNFINISHED).exists())
    return None


def _require_finished(folder: str, finished: bool) -> None:
    require(finished, f"{folder} is only partly packed. Repeat the `cafm pack` command to finish it.")


def _shards_in(folder: str) -> list[str]:
    require(
        not is_url(folder),
        f"{folder}/{NAME} is missing or forbidden. Name the shards, as in …/{{000..127}}.tar.",
    )
    if is_remote(folder):
        files = entries_of(folder)
        _require_finished(folder, f"{UNFINISHED}/" not in files)
        if NAME in files:  # either another tool's, or one that must not be passed over because it is denied
            with open_remote(f"{folder}/{NAME}") as manifest:
                manifest.read(1)
    else:
        files = sorted(path.name for path in Path(folder).iterdir())
    names = [name for name in files if is_shard(name)]
    require(names, f"{folder} holds no shards. Make them with: cafm pack {folder} OUT --size N")
    return names


def _checked(shard: Shard) -> Shard:
    if not is_remote(shard.name):
        require(
            Path(shard.name).is_file(),
            f"The shard {shard.name} is missing. Copy it again, or remove the folder and pack anew.",
        )
        size = Path(shard.name).stat().st_size
        require(
            shard.bytes in (None, size),
            f"The shard {shard.name} has {size} bytes, but its manifest says {shard.bytes}: "
            "it is cut or was replaced. Copy it again, or remove the folder and pack anew.",
        )
    return shard
