"""The cheapest way to a remote file's ranges.

S3's client spends several times as much CPU time on a request as a plain HTTP one. It therefore only signs a URL for
each file, which stays in memory. Where such URLs are not served, as in buckets whose requester pays, it does all.
"""

import time
from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

from cafm.data.storage.filesystems import filesystem
from cafm.data.storage.retries import retrying

LIFETIME_S = 900  # of a route; its signature holds twice as long


class Route(NamedTuple):
    """A file system, and a file's path in it."""

    fs: Any
    path: str
    signed: bool
    made: float


class Routes:
    """The routes of one reader, which must stay in its process."""

    def __init__(self) -> None:
        self.known: dict[str, Route] = {}
        self.signing, self.signed_served = True, False

    def to(self, address: str) -> Route:
        """Return the route to a file."""
        route = self.known.get(address)
        if not route or time.monotonic() - route.made > LIFETIME_S or (route.signed and not self.signing):
            route = self.known[address] = retrying(address, partial(self._find, address))
        return route

    def report(self, served: Collection[str], failed: Collection[str]) -> None:
        """Take note of how requests for these files went."""
        self.signed_served = self.signed_served or any(self.known[address].signed for address in served)
        for address in failed:
            if self.known.pop(address).signed:  # its credentials may have expired
                self.signing = self.signed_served

    def _find(self, address: str) -> Route:
        fs, path = filesystem(address)
        signed = self.signing and address.lower().startswith(("s3://", "s3a://"))
        if signed:
            fs, path = filesystem(fs.sign(path, 2 * LIFETIME_S))
        return Route(fs, path, signed, time.monotonic())
