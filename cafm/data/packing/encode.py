"""The part of packing that runs networks: latents of the images, and features of the captions."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch

from cafm.core.contracts.data import Codec
from cafm.data.npy import array_bytes, read_array
from cafm.data.packing.convert import Converted
from cafm.data.packing.items import Item
from cafm.data.samples import features_bytes
from cafm.data.text import plain_text
from cafm.data.workers import CHUNK


def encode(samples: Iterator[Converted], codec: Codec | None, conditioner: Any) -> Iterator[Converted]:
    """Replace pixels by latents if there is a codec, and add captions' features if there is a conditioner."""
    device = torch.device("cuda" if (codec or conditioner) and torch.cuda.is_available() else "cpu")
    while batch := list(islice(samples, CHUNK if device.type == "cuda" else 4)):
        if conditioner:
            captions = [caption_bytes(sample.item).decode() for sample in batch]  # as a reader will see them
            for sample, tokens in zip(batch, conditioner.encode(captions, device), strict=True):
                sample.members["features"] = features_bytes(tokens)
        if codec:
            _compress([sample.members for sample in batch if not sample.item.problem], codec, device)
        yield from batch


def caption_bytes(item: Item) -> bytes:
    """Return an item's caption as the shards store it."""
    return plain_text(item.text or "").encode(errors="replace")


def _compress(batch: list[dict[str, bytes]], codec: Codec, device: torch.device) -> None:
    by_bucket = defaultdict(list)
    for members in batch:
        by_bucket[members.get("json")].append(members)  # the JSON holds the bucket's height and width
    for group in by_bucket.values():
        pixels = torch.from_numpy(np.stack([read_array(members["npy"]) for members in group]))
        for members, latent in zip(group, codec.compress(pixels.to(device)).cpu().numpy(), strict=True):
            members["npy"] = array_bytes(latent)
