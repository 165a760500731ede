"""Fetches many pieces of remote files at once. Pieces that lie close together share a request."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from cafm.data.storage.download import open_remote
from cafm.data.storage.filesystems import CONCURRENCY, call, exact_ranges, filesystem
from cafm.data.storage.retries import retrying
from cafm.utils.urls import is_url

MAX_GAP_BYTES = 64 << 10  # unwanted bytes that cost about as much as another request
MAX_REQUEST_BYTES = 4 << 20
GROUP_REQUESTS, GROUP_BYTES = 8 * CONCURRENCY, 32 << 20  # what is awaited together


class Piece(NamedTuple):
    """A range of bytes in a remote file."""

    address: str
    start: int
    end: int


@dataclass(slots=True)
class Request:
    """A range that is fetched, and the pieces in it."""

    address: str
    start: int
    end: int
    pieces: list[Piece]


def fetch_pieces(pieces: Sequence[Piece]) -> dict[Piece, bytes]:
    """Return the bytes of each piece. They are fewer than asked for if its file ends early."""
    places = {name: retrying(name, partial(filesystem, name)) for name in {piece.address for piece in pieces}}
    by_filesystem: dict[Any, list[Request]] = defaultdict(list)
    for request in merged(pieces):
        by_filesystem[places[request.address][0]].append(request)
    fetched = {}
    for fs, requests in by_filesystem.items():
        for group in _groups(requests):
            paths = [places[request.address][1] for request in group]
            for request, data in zip(group, _try_at_once(fs, paths, group), strict=True):
                if not isinstance(data, bytes) or len(data) != request.end - request.start:
                    # One at a time, with the pauses that a failing or busy server needs.
                    with open_remote(request.address, start=request.start) as file:
                        data = file.read(request.end - request.start)
                for piece in request.pieces:
                    fetched[piece] = data[piece.start - request.start : piece.end - request.start]
    return fetched


def merged(pieces: Sequence[Piece]) -> list[Request]:
    """Plan the requests that cover the pieces."""
    requests: list[Request] = []
    for piece in sorted(set(pieces)):
        last = requests[-1] if requests else None
        if (
            last
            and last.address == piece.address
            and piece.start - last.end <= MAX_GAP_BYTES
            and piece.end - last.start <= MAX_REQUEST_BYTES
        ):
            last.end = max(last.end, piece.end)
            last.pieces.append(piece)
        else:
            requests.append(Request(*piece, [piece]))
    return requests


def _groups(requests: Sequence[Request]) -> Iterator[list[Request]]:
    group, size = [], 0
    for request in requests:
        group.append(request)
        size += request.end - request.start
        if len(group) == GROUP_REQUESTS or size >= GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _try_at_once(fs: Any, paths: list[str], group: Sequence[Request]) -> Sequence[object]:
    """Send each request once. Return its bytes, or something else if it failed."""
    options = {"batch_size": CONCURRENCY} if fs.async_impl else exact_ranges(fs)
    if is_url(group[0].address):
        options |= {"raise_for_status": _require_partial, "headers": {"Accept-Encoding": "identity"}}
    starts, ends = [request.start for request in group], [request.end for request in group]
    with suppress(TimeoutError):
        return call(fs, "cat_ranges", paths, starts, ends, on_error="return", **options)
    return [None] * len(group)


async def _require_partial(response: Any) -> None:
    """Fail before the body is read, since fsspec would take a whole file for the range."""
    if response.status != 206:
        response.close()
        raise ConnectionError(f"status {response.status}")
