"""An identity of a data set's content, which is the same wherever the shards lie."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from cafm.data.checksums import HEADER_BYTES, check_checksum, stated_checksum
from cafm.data.locate import Location, file_name, open_shard
from cafm.data.manifest import Shard
from cafm.data.remote import start_of
from cafm.utils.urls import is_url

PROBED_SHARDS = 16  # of remote shards, since each costs a request
PROBE_BYTES = 32 << 10


def content_digest(location: Location, identities: Sequence[object]) -> str:
    """From the identity of each shard, and from what the manifest adds to their meaning."""
    manifest = location.manifest
    meaning = [manifest.shape, manifest.class_names, manifest.buckets] if manifest else None
    return hashlib.sha256(json.dumps([meaning, list(identities)]).encode()).hexdigest()


def stream_identities(shards: Sequence[Shard]) -> list[object]:
    """What can be known of each shard without reading it through. Any that is opened must fit its manifest."""
    last = len(shards) - 1
    probed = {last * n // (PROBED_SHARDS - 1) for n in range(PROBED_SHARDS)}
    return [
        _probe(shard)
        if number in probed or not is_url(shard.name)
        else shard.checksum or [file_name(shard.name), shard.count, shard.bytes]
        for number, shard in enumerate(shards)
    ]


def _probe(shard: Shard) -> object:
    if shard.checksum:
        with open_shard(shard) as file:
            check_checksum(shard, stated_checksum(file.read(HEADER_BYTES)))
        return shard.checksum
    if is_url(shard.name):
        data, size = start_of(shard.name, PROBE_BYTES)
    else:
        size = Path(shard.name).stat().st_size
        with Path(shard.name).open("rb") as file:
            data = file.read(PROBE_BYTES)
            file.seek(max(0, size - PROBE_BYTES))  # a compressed file ends with a checksum of its content
            data += file.read()
    return [size, hashlib.sha256(data).hexdigest()]
