"""Identifies a data set by its content, wherever the shards lie."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from cafm.data.checksums import read_checksum
from cafm.data.locate import Location, file_name, open_shard
from cafm.data.manifest import Shard
from cafm.data.storage.background import map_in_threads
from cafm.data.storage.download import open_remote
from cafm.utils.files import json_digest
from cafm.utils.urls import is_remote

PROBED_SHARDS = 16  # of remote shards, since each costs a request
PROBE_BYTES = 32 << 10


def content_digest(location: Location, identities: Sequence[object]) -> str:
    """Combine the identities of the shards with what the manifest says about their samples."""
    manifest = location.manifest
    meaning = [manifest.shape, manifest.class_names, manifest.buckets] if manifest else None
    return json_digest([meaning, identities])


def probed_shards(shards: Sequence[Shard]) -> list[Shard]:
    """Choose the evenly spread remote shards that are looked at before a run starts."""
    numbers = sorted({(len(shards) - 1) * n // (PROBED_SHARDS - 1) for n in range(PROBED_SHARDS)})
    return [shards[number] for number in numbers if shards and is_remote(shards[number].name)]


def stream_identities(shards: Sequence[Shard]) -> list[object]:
    """Identify each shard without reading it through. Any that is opened must fit its manifest."""
    probed = [*probed_shards(shards), *(shard for shard in shards if not is_remote(shard.name))]
    found = dict(zip(probed, map_in_threads(_probe, probed), strict=True))
    return [
        found.get(shard) or shard.checksum or [file_name(shard.name), shard.count, shard.bytes]
        for shard in shards
    ]


def _probe(shard: Shard) -> object:
    if shard.checksum:
        with open_shard(shard) as file:
            shard.check_checksum(read_checksum(file))
        return shard.checksum
    if is_remote(shard.name):
        with open_remote(shard.name) as download:
            data, size = download.read(PROBE_BYTES), download.raw.size
    else:
        size = Path(shard.name).stat().st_size
        with Path(shard.name).open("rb") as file:
            data = file.read(PROBE_BYTES)
            file.seek(max(0, size - PROBE_BYTES))  # a compressed file ends with a checksum of its content
            data += file.read()
    return [size, hashlib.sha256(data).hexdigest()]
