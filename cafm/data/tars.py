"""Samples in a tar file, by WebDataset's convention.

The headers are parsed here because `tarfile`, and so webdataset's own reader, takes a file that is cut or
damaged between two members for a complete one. It is also several times slower.
"""

import bz2
import gzip
import lzma
import tarfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Any

from webdataset.tariterators import base_plus_ext

from cafm.data.images import EXTENSIONS
from cafm.errors import UsageError

BLOCK = 512
END = bytes(2 * BLOCK)
MAX_MEMBER_BYTES = 1 << 30
PAYLOADS = EXTENSIONS | {"npy"}
NOTES = frozenset({"cls", "txt", "json", "features"})
DOCUMENTS = frozenset({"readme", "license", "licence", "manifest", "metadata", "info", "stats", "classes"})
DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".tar.gz": gzip.open,
    ".tgz": gzip.open,
    ".tar.xz": lzma.open,
    ".tar.bz2": bz2.open,
}
SUFFIXES = (".tar", *DECOMPRESSORS)


@dataclass(slots=True)
class Record:
    """One undecoded sample: its members by lower-case extension, and the bytes that they span."""

    shard: str
    key: str
    members: dict[str, bytes]
    start: int = 0
    end: int = 0

    @property
    def name(self) -> str:
        return f"{self.key} in {self.shard}"


def decompressor(name: str) -> Callable[..., Any] | None:
    return next((open_ for suffix, open_ in DECOMPRESSORS.items() if name.lower().endswith(suffix)), None)


def read_records(file: IO[bytes], shard: str, skip_payloads: bool = False) -> Iterator[Record]:
    """Every sample up to the tar's closing block. Skipped payloads, which need seeking, come out empty."""
    record = None
    extras: list[tuple[str, bytes]] = []
    try:
        for name, data, start, end in _members(file, skip_payloads):
            key, field = base_plus_ext(name)
            extension = name.rpartition(".")[2].lower()
            if key is None or not (extension in PAYLOADS or extension in NOTES) or _is_litter(name):
                continue
            if extension in ("txt", "json") and key.rpartition("/")[2].lower() in DOCUMENTS:
                continue
            if record is None or key != record.key:
                if record:
                    yield _completed(record, extras)
                record, extras = Record(shard, key, {}, start), []
            if "." in field:
                extras.append((extension, data))
            elif extension in record.members:
                raise _ambiguous(record, extension)
            else:
                record.members[extension] = data
            record.end = end
    except (EOFError, ValueError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
        raise UsageError(f"The shard {shard} is cut or damaged ({error}). Copy or pack it again.") from error
    if record:
        yield _completed(record, extras)


def _completed(record: Record, extras: list[tuple[str, bytes]]) -> Record:
    """Members such as `a.depth.png` or `a.alt.txt` count only where the sample has no plain one."""
    has_payload = not extras or not PAYLOADS.isdisjoint(record.members)
    for extension, data in extras:
        if extension in PAYLOADS and not has_payload and extension in record.members:
            raise _ambiguous(record, extension)
        if extension in NOTES or not has_payload:
            record.members.setdefault(extension, data)
    return record


def _ambiguous(record: Record, extension: str) -> UsageError:
    return UsageError(
        f"{record.shard} has several .{extension} files for the sample {record.key}, because a sample's name "
        "ends at its first dot. Unpack the shard and run `cafm pack` on the folder."
    )


def write_record(file: IO[bytes], key: str, members: Mapping[str, bytes]) -> None:
    """Append a sample, without dates or owners, so that equal data gives equal files. Finish with `END`."""
    for extension, data in members.items():
        header = tarfile.TarInfo(f"{key}.{extension}")
        header.size = len(data)
        file.writelines([header.tobuf(tarfile.USTAR_FORMAT), data, bytes(-len(data) % BLOCK)])


def _is_litter(name: str) -> bool:
    return any(part.startswith((".", "__")) and part not in (".", "..") for part in name.split("/"))


def _members(file: IO[bytes], skip_payloads: bool) -> Iterator[tuple[str, bytes, int, int]]:
    """Each regular file's name, content, and the offsets of its first header and of its padded end."""
    start = end = 0
    long_name = None
    while (header := _read(file, BLOCK)) != END[:BLOCK]:
        name, size, kind = _parse_header(header, end)
        name = long_name or name
        padded = size + -size % BLOCK
        end += BLOCK + padded
        if skip_payloads and kind == b"0" and name.rpartition(".")[2].lower() not in ("cls", "json"):
            file.seek(padded, 1)
            data = b""
        else:
            data = _read(file, size)
            _read(file, padded - size)
        if kind == b"L":  # GNU's and POSIX's ways to name the next member
            long_name = data.rstrip(b"\0").decode(errors="replace")
        elif kind == b"x":
            long_name = data.partition(b" path=")[2].partition(b"\n")[0].decode(errors="replace")
        else:
            if kind in (b"0", b"\0", b"1", b"2"):  # a link has no content, so it is counted as unreadable
                yield name, data, start, end
            start, long_name = end, None
    while rest := file.read(1 << 16):  # reading to the end also checks a compressed file's checksum
        if rest.strip(b"\0"):
            raise ValueError(f"data follows the empty block at byte {end}")


def _parse_header(header: bytes, offset: int) -> tuple[str, int, bytes]:
    # The low half of Adler-32 is one plus the bytes' sum, exactly so for up to 256 bytes.
    total = (zlib.adler32(header[:256]) & 0xFFFF) + (zlib.adler32(header[256:]) & 0xFFFF) - 2
    if header[148:156].strip(b" \0").lstrip(b"0") != b"%o" % (total - sum(header[148:156]) + 8 * ord(" ")):
        raise ValueError(f"no tar header at byte {offset}")
    name = header[:100].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0":
        name = header[345:500].partition(b"\0")[0] + b"/" + name
    size = int(header[124:136].strip(b" \0") or b"0", 8)
    if not 0 <= size <= MAX_MEMBER_BYTES:
        raise ValueError(f"the member at byte {offset} exceeds the limit of {MAX_MEMBER_BYTES >> 30} GiB")
    return name.decode(errors="replace"), size, header[156:157]


def _read(file: IO[bytes], size: int) -> bytes:
    data = file.read(size)
    if len(data) < size:
        raise EOFError("it ends early")
    return data
