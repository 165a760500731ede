"""Samples made of a tar's files, by WebDataset's convention: names that agree up to their first dot."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby, pairwise
from typing import NamedTuple

from cafm.data.images import EXTENSIONS
from cafm.data.tars import Member
from cafm.utils.errors import UsageError

PAYLOADS = EXTENSIONS | {"npy"}
# The field that each extension fills.
FIELDS = {name: name for name in (*PAYLOADS, "cls", "txt", "json", "features")}
FIELDS |= {"text": "txt", "caption": "txt"}
DOCUMENTS = frozenset({"readme", "license", "licence", "manifest", "metadata", "info", "stats", "classes"})
TABLE_STEMS, TABLE_SUFFIXES = ("metadata", "captions", "labels"), (".csv", ".tsv", ".jsonl", ".ndjson")
TABLES = frozenset(stem + suffix for stem in TABLE_STEMS for suffix in (*TABLE_SUFFIXES, ".parquet"))
# Hidden files, macOS's folder of attributes, and WebDataset's `__name__` for metadata.
LITTER = re.compile(r"(?:^|/)(?:\.(?!\.?/)|__MACOSX/|__[^/.]*__[./])")


@dataclass(slots=True)
class Record:
    """One undecoded sample."""

    shard: str
    key: str
    members: dict[str, bytes]  # by field
    files: dict[str, Member]  # where each field came from

    @classmethod
    def of(cls, files: Sequence[Member], shard: str) -> "Record":
        """Files such as `a.depth.png` or `a.alt.txt` count only where the sample has no plain one."""
        key = key_of(files[0])
        chosen: dict[str, Member] = {}
        extras = []
        for file in files:
            if (field := FIELDS.get(file.name[len(key) + 1 :].lower())) is None:
                extras.append(file)
            elif chosen.setdefault(field, file) is not file:
                raise _ambiguous(shard, key, field)
        has_payload = not extras or not PAYLOADS.isdisjoint(chosen)
        for file in extras:
            field = FIELDS[file.extension]
            if field not in PAYLOADS:
                chosen.setdefault(field, file)
            elif not has_payload and chosen.setdefault(field, file) is not file:
                raise _ambiguous(shard, key, field)
        return cls(shard, key, {field: file.data for field, file in chosen.items()}, chosen)

    @property
    def name(self) -> str:
        return f"{self.key} in {self.shard}"

    @property
    def size(self) -> int:
        """The bytes that it spans in its tar."""
        files = self.files.values()
        return max(file.end for file in files) - min(file.start for file in files)


class Scattered(UsageError):
    """A sample's files do not follow each other, so the tar cannot be read in one pass."""


def usable(files: Iterable[Member], shard: str) -> Iterator[Member]:
    """The files that can be part of a sample. Captions or labels that only a table gives are refused."""
    table, annotated = None, False
    for file in files:
        if is_usable(file):
            annotated = annotated or (file.extension not in PAYLOADS and not _is_document(key_of(file)))
            yield file
        elif file.name.rpartition("/")[2].lower() in TABLES:
            table = file.name
    if table and not annotated:
        raise UsageError(
            f"{shard} keeps its captions or labels in {table}, not beside each image. "
            "Unpack it and run `cafm pack` on the folder."
        )


def is_usable(file: Member) -> bool:
    return "." in file.name and file.extension in FIELDS and not LITTER.search(file.name)


def key_of(file: Member) -> str:
    return file.name[: file.name.index(".", file.name.rfind("/") + 1)]


def adjacent_records(files: Iterable[Member], shard: str) -> Iterator[Record]:
    """The samples in one pass. Raises `Scattered` on meeting a file that belongs to an earlier one."""
    seen: dict[str, _Form] = {}
    for key, run in groupby(files, key_of):
        record = Record.of(list(run), shard)
        form = _form_of(record)
        if key in seen and not form.is_apart_from(seen[key]):
            raise Scattered(
                f"The files of the sample {key} do not follow each other in {shard}, so it cannot be streamed. "
                "Run `cafm pack` on it, or read it as an uncompressed local tar."
            )
        seen[key] = form
        if form.payloads or not _is_document(key):
            yield record


def gathered_records(files: Iterable[Member], shard: str) -> Iterator[Record]:
    """The samples in the order of their first files, wherever the others lie. It holds all files in memory."""
    runs: dict[str, list[list[Member]]] = defaultdict(list)
    for key, run in groupby(files, key_of):
        runs[key].append(list(run))
    for key, parts in runs.items():
        records = [Record.of(part, shard) for part in parts]
        forms = [_form_of(record) for record in records]
        if len(forms) > 1 and all(first.is_apart_from(second) for first, second in pairwise(forms)):
            yield from records
        elif any(form.payloads for form in forms) or not _is_document(key):
            yield Record.of([file for part in parts for file in part], shard)


class _Form(NamedTuple):
    """What a run of files with one key holds."""

    payloads: frozenset[str]
    notes: frozenset[str]
    plain: bool  # whether it has an image like `a.png`, and not only ones like `a.depth.png`

    def is_apart_from(self, other: "_Form") -> bool:
        """Whether both are whole samples, as in tars that were joined, and not two parts of one."""
        if not (self.payloads and other.payloads) or self.plain != other.plain:
            return False
        return bool(self.payloads & other.payloads) or self.notes == other.notes


def _form_of(record: Record) -> _Form:
    return _form(tuple(file.name[len(record.key) + 1 :] for file in record.files.values()))


@lru_cache(256)  # so that a million samples share a few objects
def _form(endings: tuple[str, ...]) -> _Form:
    fields = frozenset(FIELDS[ending.rpartition(".")[2].lower()] for ending in endings)
    return _Form(fields & PAYLOADS, fields - PAYLOADS, any(ending.lower() in PAYLOADS for ending in endings))


def _is_document(key: str) -> bool:
    return key.rpartition("/")[2].lower() in DOCUMENTS


def _ambiguous(shard: str, key: str, field: str) -> UsageError:
    return UsageError(
        f"{shard} has several .{field} files for the sample {key}, because a sample's name "
        "ends at its first dot. Unpack the shard and run `cafm pack` on the folder."
    )
