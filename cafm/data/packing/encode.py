"""The part of packing that runs networks: latents of the images, and features of the captions."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch

from cafm.core.contracts.data import Codec
from cafm.data.images import Unreadable
from cafm.data.packing.convert import CHUNK, Converted, Packed
from cafm.data.packing.items import Item
from cafm.data.samples import features_bytes
from cafm.data.text import plain_text


def encoded(
    results: Iterator[tuple[Item, Converted]], codec: Codec | None, conditioner: Any
) -> Iterator[tuple[Item, Converted, bytes | None]]:
    """Each result, compressed if there is a codec, with its caption's features if there is a conditioner."""
    device = torch.device("cuda" if (codec or conditioner) and torch.cuda.is_available() else "cpu")
    while batch := list(islice(results, CHUNK if device.type == "cuda" else 4)):
        items, converted = [item for item, _ in batch], [x for _, x in batch]
        features: list[bytes | None] = [None] * len(batch)
        if conditioner:
            captions = [caption_bytes(item).decode() for item in items]  # as a reader will see them
            features = [features_bytes(tokens) for tokens in conditioner.encode(captions, device)]
        yield from zip(
            items, _compressed(converted, codec, device) if codec else converted, features, strict=True
        )


def caption_bytes(item: Item) -> bytes:
    return plain_text(item.text or "").encode(errors="replace")


def _compressed(batch: list[Converted], codec: Codec, device: torch.device) -> list[Converted]:
    by_size: dict[Any, dict[int, Packed]] = defaultdict(dict)
    for place, x in enumerate(batch):
        if not isinstance(x, Unreadable):
            by_size[x.size][place] = x
    batch = list(batch)
    for alike in by_size.values():
        latents = codec.compress(torch.from_numpy(np.stack([x.payload for x in alike.values()])).to(device))
        for (place, x), latent in zip(alike.items(), latents.cpu().numpy(), strict=True):
            batch[place] = x._replace(payload=latent)
    return batch
