"""Fetches many pieces of remote files at once. Pieces that lie close together share a request."""

import asyncio
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from fsspec.asyn import get_loop, sync

from cafm.data.storage.download import open_remote
from cafm.data.storage.filesystems import CONCURRENCY, TIMEOUT_S, read_range
from cafm.data.storage.retries import retrying
from cafm.data.storage.routes import Route, Routes
from cafm.utils.urls import is_url

MAX_GAP_BYTES = 64 << 10  # unwanted bytes that cost about as much as another request
MAX_REQUEST_BYTES = 4 << 20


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

    def cut(self, data: bytes) -> dict[Piece, bytes]:
        """Take the pieces out of the response."""
        return {piece: data[piece.start - self.start : piece.end - self.start] for piece in self.pieces}


def fetch_pieces(pieces: Sequence[Piece], routes: Routes) -> dict[Piece, bytes]:
    """Return the bytes of each piece. They are fewer than asked for if its file ends early."""
    waiting: deque[Request] = deque()
    fetched: dict[Piece, bytes] = {}
    for request in merged(pieces):
        fs, path, *_ = routes.to(request.address)
        if fs.async_impl:
            waiting.append(request)
        else:  # such a client has one connection
            attempt = partial(read_range, fs, path, request.start, request.end)
            fetched |= request.cut(retrying(request.address, attempt))
    while waiting:
        places = {address: routes.to(address) for address in {request.address for request in waiting}}
        done, failed = sync(get_loop(), _until_failure, waiting, places)
        routes.report({piece.address for piece in done}, {request.address for request in failed})
        fetched |= done
        for request in failed:  # one at a time, with the pauses that a failing or busy server needs
            with open_remote(request.address, start=request.start) as file:
                fetched |= request.cut(file.read(request.end - request.start))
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


async def _until_failure(
    waiting: deque[Request], places: dict[str, Route]
) -> tuple[dict[Piece, bytes], list[Request]]:
    """Send the waiting requests, many at a time, until one fails. Return the pieces and the failed requests."""
    done: dict[Piece, bytes] = {}
    failed: list[Request] = []

    async def send() -> None:
        while waiting and not failed:
            request, data = waiting.popleft(), b""
            with suppress(Exception):  # the next try tells what kind of failure it is
                async with asyncio.timeout(TIMEOUT_S):
                    data = await _send(request, places[request.address])
            if len(data) == request.end - request.start:
                done.update(request.cut(data))
            else:
                failed.append(request)

    await asyncio.gather(*(send() for _ in range(min(CONCURRENCY, len(waiting)))))
    return done, failed


async def _send(request: Request, route: Route) -> bytes:
    options: dict[str, Any] = {}
    if is_url(route.path):
        options = {"raise_for_status": _require_partial, "headers": {"Accept-Encoding": "identity"}}
    return await route.fs._cat_file(route.path, start=request.start, end=request.end, **options)


async def _require_partial(response: Any) -> None:
    """Fail before the body is read, since fsspec would take a whole file for the range."""
    if response.status != 206:
        response.close()
        raise ConnectionError(f"status {response.status}")
