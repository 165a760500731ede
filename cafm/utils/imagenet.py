"""ImageNet's classes: the WordNet ids by which models know them, and their English names.

The names are WordNet 3.0's (© 2006 Princeton University), for the classes of ILSVRC 2012.
"""

from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path

from cafm.utils.errors import require, suggest

ASSETS = Path(__file__).parents[1] / "assets"


@cache
def imagenet_synsets() -> list[str]:
    """Return the WordNet ids of ILSVRC 2012's classes, sorted, which is how public checkpoints number them."""
    return (ASSETS / "imagenet_synsets.txt").read_text().split()


def number_of(name: str, class_names: Sequence[str]) -> int | None:
    """Find the class with this English name. Return None if the classes are not ImageNet's."""
    if not (known := _numbers_by_name(tuple(class_names))):
        return None
    numbers = known.get(name.lower().replace("_", " "), [])
    require(numbers, f"ImageNet has no class named {name!r}.{suggest(name, known)}")
    require(len(numbers) == 1, f"Several classes are named {name!r}. Give a number: one of {numbers}.")
    return numbers[0]


@lru_cache(4)
def _numbers_by_name(class_names: tuple[str, ...]) -> dict[str, list[int]]:
    """Map English names to class numbers. A class's first name wins over the synonyms of other classes."""
    lines = (ASSETS / "imagenet_names.txt").read_text("utf-8").lower().splitlines()
    names = dict(zip(imagenet_synsets(), lines, strict=True))
    first: dict[str, list[int]] = {}
    synonyms: dict[str, list[int]] = {}
    for number, synset in enumerate(class_names):
        for place, name in enumerate(names[synset].split(", ") if synset in names else ()):
            (synonyms if place else first).setdefault(name, []).append(number)
    return synonyms | first
