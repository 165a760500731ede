"""Giving each label its class number."""

import logging
import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path

from cafm.data.samples import class_number
from cafm.errors import UsageError, require, suggest
from cafm.files import read_text
from cafm.imagenet import imagenet_synsets

log = logging.getLogger(__name__)


def number_classes(
    labels: Collection[str], choice: str | None, numbered: bool, known: Sequence[str] = ()
) -> tuple[list[str], dict[str, int]]:
    """The class names, and each label's number.

    `choice` is the value of --classes. With `numbered`, a label such as "7" means the class of that number,
    and `known` are the source's own names for those numbers.
    """
    if choice == "none" or not labels:
        return [], {}
    clean = {label: _clean(label) for label in labels}
    numbers = {label: number for label in labels if (number := class_number(clean[label])) is not None}
    all_numbers = len(numbers) == len(labels)
    if numbered and choice is None and len(labels) / 2 < len(numbers) < len(labels):
        raise UsageError(
            f"The label {min(clean.keys() - numbers.keys())!r} is no class number, unlike most others. "
            "Correct it, or take all labels as names with --classes sorted."
        )
    listed = _read_names(Path(choice)) if choice not in (None, "sorted") else list(known)
    named = set(clean.values())
    if all_numbers and choice != "sorted" and (numbered or listed) and (known or not named <= set(listed)):
        count = max(numbers.values()) + 1
        require(len(listed) >= count or not listed, f"{choice} names fewer than the {count} classes.")
        return listed or [str(number) for number in range(count)], numbers
    if listed and choice != "sorted":
        names = listed
    elif choice is None and named <= set(imagenet_synsets()):
        log.info("These are ImageNet's classes, so they get the numbers that public checkpoints expect.")
        names = imagenet_synsets()
    else:
        names = sorted(named, key=(lambda name: (class_number(name), name)) if all_numbers else None)
    places = {name: number for number, name in enumerate(names)}
    if unlisted := sorted(named - places.keys()):
        raise UsageError(f"{choice} does not list the class {unlisted[0]}.{suggest(unlisted[0], names)}")
    return names, {label: places[name] for label, name in clean.items()}


def _clean(label: str) -> str:
    """macOS writes accents as separate characters, and a folder's name need not be valid text."""
    return unicodedata.normalize("NFC", label.encode(errors="backslashreplace").decode())


def _read_names(path: Path) -> list[str]:
    require(path.is_file(), f"--classes takes sorted, none or a file with one name a line, not {path}.")
    return [_clean(line.strip()) for line in read_text(path).splitlines() if line.strip()]
