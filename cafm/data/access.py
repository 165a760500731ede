"""Decides whether shards are read through their index, or streamed."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from statistics import fmean

from cafm.data.digest import probed_shards
from cafm.data.index import is_large
from cafm.data.locate import Location
from cafm.data.manifest import Shard
from cafm.data.storage.background import map_in_threads
from cafm.data.storage.download import status_of
from cafm.data.storage.filesystems import on_hub
from cafm.data.storage.retries import NotServed
from cafm.data.stored_index import address_of_index
from cafm.utils.errors import require
from cafm.utils.urls import is_remote

SCAN_BYTES = 32 << 30  # the most that a run downloads, unasked, to build an index

log = logging.getLogger(__name__)


def use_index(location: Location, name: str, stream: bool | None, buckets: bool) -> bool:
    """Follow `Shards.stream`. If it is None, index what can be indexed, unless that is costly and not needed."""
    if stream:
        return False
    remote = [shard for shard in location.shards if is_remote(shard.name)]
    probed = [] if location.compressed else probed_shards(remote)
    statuses = list(map_in_threads(lambda shard: status_of(shard.name, shard.bytes), probed))
    if location.compressed or not all(status.ranges for status in statuses):
        cause = "is compressed" if location.compressed else "lies on a server without byte ranges"
        require(stream is None, f"{name} {cause}, so it can only be streamed. Leave Shards.stream unset.")
        return False
    if not remote or buckets or stream is False:
        return True
    if cause := _why_costly(remote, round(fmean(status.size or 0 for status in statuses) * len(remote))):
        log.info("Streaming %s, because %s. Shards.stream=False reads it by index all the same.", name, cause)
    return not cause


def _why_costly(shards: Sequence[Shard], size: int) -> str:
    if is_large([size]) and any(on_hub(shard.name) for shard in shards):
        return "the Hub limits the number of requests"
    if size > SCAN_BYTES and not _has_stored_index(shards):
        return f"indexing would first download about {size / 1e9:,.0f} GB"
    return ""


def _has_stored_index(shards: Sequence[Shard]) -> bool:
    with suppress(NotServed):
        packed = all(shard.checksum for shard in shards)
        return packed and all(status_of(address).size for address in set(map(address_of_index, shards)))
    return False
