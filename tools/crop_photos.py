"""Cuts the colour photographs that come with scikit-image into a small data set: python tools/crop_photos.py OUT

Writes OUT/train.npz and OUT/test.npz for `cafm pack`. A crop's class is its photograph. Both splits are random crops
of the same photographs, so they overlap in content.
"""

import sys
from importlib.resources import files
from pathlib import Path

import numpy as np
from PIL import Image

PHOTOS = ["astronaut.png", "chelsea.png", "coffee.png", "ihc.png", "motorcycle_left.png", "rocket.jpg"]
SIZE = 16
SIDES = (48, 160)  # of a crop, before it is scaled down to SIZE
COUNTS = {"train": 30_000, "test": 1_000}


def crop(photo: Image.Image, random: np.random.Generator) -> np.ndarray:
    """Cut a random square out of the photograph, and scale it down."""
    side = int(random.integers(*SIDES))
    left, top = (int(random.integers(length - side)) for length in photo.size)
    return np.asarray(
        photo.resize((SIZE, SIZE), Image.Resampling.LANCZOS, (left, top, left + side, top + side))
    )


def main(out: Path) -> None:
    """Write both splits."""
    photos = [Image.open(str(files("skimage") / "data" / name)).convert("RGB") for name in PHOTOS]
    out.mkdir(parents=True, exist_ok=True)
    for seed, (split, count) in enumerate(COUNTS.items()):
        random, labels = np.random.default_rng(seed), np.arange(count) % len(photos)
        images = np.stack([crop(photos[label], random) for label in labels])
        np.savez(out / f"{split}.npz", images=images, labels=labels)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
