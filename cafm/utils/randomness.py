"""Random streams derived from a seed and a position, so that no generator state is ever saved."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def derive_seed(*position: int | str) -> int:
    """Derive a 63-bit seed from every part of `position`, for example (seed, "step", 17)."""
    digest = hashlib.blake2b("/".join(map(str, position)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def reseed(device: torch.device, *position: int | str) -> None:
    """Seed torch's default generators, which components and dropout layers draw from."""
    seed = derive_seed(*position)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


@contextmanager
def seeded(device: torch.device, *position: int | str) -> Iterator[None]:
    """Reseed for one block, and then restore the caller's random state."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        reseed(device, *position)
        yield
