"""Groups a tar's files into samples, by WebDataset's convention: their names agree up to the first dot."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, groupby, pairwise
from typing import NamedTuple

from cafm.data.images import EXTENSIONS
from cafm.data.tars import Member
from cafm.utils.errors import UsageError

PAYLOADS = EXTENSIONS | {"npy"}  # the fields that hold a sample's image or array
# The field that each extension fills.
FIELDS = {name: name for name in (*PAYLOADS, "cls", "txt", "json", "features")}
FIELDS |= {"text": "txt", "caption": "txt"}
ANNOTATIONS = frozenset(FIELDS.values()) - PAYLOADS
DOCUMENTS = frozenset({"readme", "license", "licence", "manifest", "metadata", "info", "stats", "classes"})
TABLE_STEMS, TABLE_SUFFIXES = ("metadata", "captions", "labels"), (".csv", ".tsv", ".jsonl", ".ndjson")
TABLES = frozenset(stem + suffix for stem in TABLE_STEMS for suffix in (*TABLE_SUFFIXES, ".parquet"))
# After a slash: a hidden file, macOS's folder of attributes, or WebDataset's `__name__` for metadata.
HIDDEN = re.compile(r"/(?:\.(?!\.?/)|__MACOSX/|__[^/.]*__[./])")


class Schema(NamedTuple):
    """Which of a sample's files fill which fields. It depends only on the suffixes of their names."""

    fields: dict[str, int]  # the position of each field's file; a further member's field is like "mask.png"
    payloads: frozenset[str]
    has_plain_payload: bool  # one like `a.png`, and not only ones like `a.depth.png`
    conflict: str | None  # a field that several files would fill

    def is_separate_from(self, other: "Schema") -> bool:
        """Whether two runs of files with one key are whole samples, as in joined tars, and not parts of one."""
        if not (self.payloads and other.payloads) or self.has_plain_payload != other.has_plain_payload:
            return False
        same_annotations = self.fields.keys() & ANNOTATIONS == other.fields.keys() & ANNOTATIONS
        return same_annotations or not self.payloads.isdisjoint(other.payloads)


@dataclass(slots=True)
class Record:
    """One undecoded sample."""

    shard: str
    key: str
    files: dict[str, Member]  # by field, in stored order
    schema: Schema

    @classmethod
    def of(cls, files: Sequence[Member], key: str, shard: str) -> "Record":
        """Make a sample of the usable files that have this key."""
        schema = _schema(*[file.name[len(key) + 1 :] for file in files])
        if schema.conflict:
            raise UsageError(
                f"{shard} has several .{schema.conflict} files for the sample {key}, because a sample's name "
                "ends at its first dot. Unpack the shard and run `cafm pack` on the folder."
            )
        return cls(shard, key, {field: files[place] for field, place in schema.fields.items()}, schema)

    @property
    def name(self) -> str:
        """The sample as messages call it."""
        return f"{self.key} in {self.shard}"

    def further(self, member: str) -> Member | None:
        """Find the file whose name ends in `member`, with or without its extension, as "mask" finds a.mask.png."""
        ending = f"{self.key}.{member}".lower()
        files = (
            file for file in self.files.values() if file.extension in PAYLOADS or file.extension == "json"
        )
        return next((f for f in files if f.name.lower() in (ending, f"{ending}.{f.extension}")), None)

    @property
    def size(self) -> int:
        """The number of bytes that it spans in its tar."""
        files = list(self.files.values())
        return files[-1].end - files[0].start


class Scattered(UsageError):
    """A sample's files do not follow each other, so the tar cannot be read in one pass."""


def usable(files: Iterable[Member], shard: str) -> Iterator[Member]:
    """Yield the files that can be part of a sample. Captions or labels that only a table gives are refused."""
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
    """Whether a file has a known extension and is not hidden."""
    return file.extension in FIELDS and not HIDDEN.search("/" + file.name)


def key_of(file: Member) -> str:
    """Return a usable file's name up to the first dot after the last slash."""
    return file.name[: file.name.index(".", file.name.rfind("/") + 1)]


def adjacent_records(files: Iterable[Member], shard: str) -> Iterator[Record]:
    """Yield the samples in one pass. Raise `Scattered` on meeting a file that belongs to an earlier one."""
    seen: dict[str, Schema] = {}
    for key, run in groupby(files, key_of):
        record = Record.of(list(run), key, shard)
        if key in seen and not record.schema.is_separate_from(seen[key]):
            raise Scattered(
                f"The files of the sample {key} do not follow each other in {shard}, so it cannot be streamed. "
                "Run `cafm pack` on it, or read it as an uncompressed local tar."
            )
        seen[key] = record.schema
        if record.schema.payloads or not _is_document(key):
            yield record


def gathered_records(files: Iterable[Member], shard: str) -> Iterator[Record]:
    """Yield the samples wherever their files lie, by the first use of each key. All files stay in memory."""
    runs: dict[str, list[list[Member]]] = defaultdict(list)
    for key, run in groupby(files, key_of):
        runs[key].append(list(run))
    for key, parts in runs.items():
        records = [Record.of(part, key, shard) for part in parts]
        if _is_document(key) and not any(record.schema.payloads for record in records):
            continue
        if all(first.schema.is_separate_from(second.schema) for first, second in pairwise(records)):
            yield from records
        else:
            yield Record.of(list(chain(*parts)), key, shard)


@lru_cache(256)  # most shards repeat a few lists of suffixes, so this is seldom computed
def _schema(*suffixes: str) -> Schema:
    """Assign files to fields. One like `a.depth.png` or `a.alt.txt` fills a usual field only if no plain one does."""
    plain = {FIELDS[suffix.lower()] for suffix in suffixes if "." not in suffix}
    has_plain_payload = not PAYLOADS.isdisjoint(plain)
    fields: dict[str, int] = {}
    conflict = None
    for place, suffix in enumerate(suffixes):
        field = FIELDS[suffix.rpartition(".")[2].lower()]
        if "." in suffix and (has_plain_payload if field in PAYLOADS else field in plain or field in fields):
            if field in PAYLOADS or field == "json":
                fields.setdefault(suffix.lower(), place)
            continue
        if fields.setdefault(field, place) != place:
            conflict = conflict or field
    return Schema(fields, PAYLOADS.intersection(fields), has_plain_payload, conflict)


def _is_document(key: str) -> bool:
    return key.rpartition("/")[2].lower() in DOCUMENTS
