"""Giving each label its class number."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from cafm.data.samples import class_number
from cafm.data.text import plain_text
from cafm.utils.errors import UsageError, abridged, require, suggest
from cafm.utils.files import read_text
from cafm.utils.imagenet import imagenet_synsets

MISSING = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null", "-", "?"})
HEADINGS = frozenset({"name", "names", "class", "classes", "class_name", "label", "labels", "category"})
FRACTION = re.compile(r"-?\d*[.,]\d+(e[+-]?\d+)?")
MAX_FRACTIONS = 20  # that may be the names of classes, such as grades or doses

log = logging.getLogger(__name__)


def number_classes(
    labels: Collection[str], choice: str | None, numbered: bool, known: Sequence[str] = ()
) -> tuple[list[str], dict[str, int]]:
    """Return the class names, and each label's number.

    `choice` is the value of --classes. With `numbered`, a label such as "7" means the class of that number,
    and `known` are the source's own names for those numbers.
    """
    if choice == "none" or not labels:
        return [], {}
    clean = {label: _clean(label, numbered) for label in labels}
    numbers = {label: number for label in labels if (number := class_number(clean[label])) is not None}
    all_numbers = len(numbers) == len(labels)
    if numbered and choice is None and len(labels) / 2 < len(numbers) < len(labels):
        raise UsageError(
            f"The label {min(clean.keys() - numbers.keys())!r} is no class number, unlike most others. "
            "Correct it, or take all labels as names with --classes sorted."
        )
    named = set(clean.values())
    if numbered and choice is None and not all_numbers:
        _require_distinct(named)
        _require_no_measurements(named)
    listed = _read_names(Path(choice), named) if choice not in (None, "sorted") else list(known)
    # Numbers keep their values, unless the user's file lists them as the names of classes.
    listed_as_names = not known and named <= set(listed)
    if all_numbers and choice != "sorted" and (numbered or listed) and not listed_as_names:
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
    if repeated := sorted(name for name, count in Counter(names).items() if count > 1 and name in named):
        raise UsageError(f"{choice} lists the class {repeated[0]} more than once. Remove all but one.")
    return names, {label: places[name] for label, name in clean.items()}


def _clean(label: str, numbered: bool = False) -> str:
    """Normalize a label. A folder's name need not be valid text, and a spreadsheet may write 7 as 7.0."""
    name = plain_text(label.encode(errors="backslashreplace").decode())
    return re.sub(r"^([0-9]+)\.0+$", r"\1", name) if numbered else name


def _require_distinct(names: Collection[str]) -> None:
    """Refuse typed labels that would each become a class although they probably mean none, or the same."""
    remedy = "Correct the labels, or take them as they are with --classes sorted."
    spellings: dict[str, str] = {}
    for name in sorted(names):
        plain = " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".")
        require(plain not in MISSING, f"The label {name!r} seems to stand for a missing one. {remedy}")
        first = spellings.setdefault(plain, name)
        require(first == name, f"The labels {first!r} and {name!r} seem to be one class. {remedy}")


def _require_no_measurements(names: Collection[str]) -> None:
    """Refuse the targets of a regression, each of which would become a class."""
    fractions = sorted(filter(FRACTION.fullmatch, names))
    if len(fractions) > max(MAX_FRACTIONS, len(names) / 2):
        raise UsageError(
            f"The labels look like measurements, not classes: {abridged(fractions, 3)}. Leave them out with "
            "--classes none, pass them on with --fields, or take each for a class with --classes sorted."
        )


def _read_names(path: Path, labels: Collection[str]) -> list[str]:
    """Read one class name a line. Lines may start with their numbers, as in "0 cat"."""
    require(path.is_file(), f"--classes takes sorted, none or a file with one name a line, not {path}.")
    names = [name for line in read_text(path).splitlines() if (name := _clean(line))]
    require(names, f"{path} is empty. It needs one class name a line.")
    if names[0] in labels:
        return names
    require(
        not re.match(r"[\[{]|```", names[0]), f"{path} starts with {names[0][:20]}. It needs one name a line."
    )
    require(names[0].casefold() not in HEADINGS, f"{path} starts with the heading {names[0]!r}. Remove it.")
    numbered = [found for name in names if (found := re.fullmatch(r"([0-9]+)[\s,;:.]+(\D.*)", name))]
    if len(numbered) < len(names) or not set(names).isdisjoint(labels):
        return names
    require(
        [int(found[1]) for found in numbered] == list(range(len(names))),
        f"The lines of {path} are numbered, but not as 0, 1, 2… Give one name a line, for class 0 first.",
    )
    return [found[2].strip() for found in numbered]
