"""Fetches the samples of a reader's next steps from remote shards while it decodes the present ones."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from cafm.data import remote_index
from cafm.data.records import Record
from cafm.data.remote_index import Place, RemoteIndex, fetch, record_at, stored_bytes
from cafm.data.storage.background import in_background
from cafm.data.storage.routes import Routes

Choice = tuple[int, list[int]]  # a step's bucket, and the numbers of its samples


class Chunk(NamedTuple):
    """Several steps' choices, with the bytes of their samples."""

    choices: dict[int, Choice]
    fetched: dict[Place, list[bytes]]


class ReadAhead:
    """Serves the steps `first`, `first + stride`… in turn. Chunks start at one step, so the first comes soon."""

    def __init__(self, index: RemoteIndex, choose: Callable[[int], Choice], first: int, stride: int) -> None:
        self.index, self.choose, self.routes = index, choose, Routes()
        self.steps, self.limit = itertools.count(first, stride), 1
        self.chunk, self.coming = Chunk({}, {}), in_background(self._next_chunk)
        in_background(index.fill_cache)

    def take(self, step: int) -> Choice:
        """Return the choice for the next step, once its samples have arrived."""
        if step not in self.chunk.choices:
            self.chunk = self.coming.result()
            self.coming = in_background(self._next_chunk)
        return self.chunk.choices[step]

    def record(self, number: int) -> Record:
        """Return a sample of that step, or fetch any other."""
        return record_at(self.index.find(number), self.chunk.fetched)

    def _next_chunk(self) -> Chunk:
        choices: dict[int, Choice] = {}
        places: list[Place] = []
        size = 0
        while size < self.limit:
            step = next(self.steps)
            _, numbers = choices[step] = self.choose(step)
            places += (new := [self.index.find(number) for number in numbers])
            size += sum(map(stored_bytes, new))
        self.limit = min(2 * size, remote_index.CHUNK_BYTES)
        return Chunk(choices, fetch(places, self.routes))
