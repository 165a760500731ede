"""Reads and writes the files in a tar.

The headers are parsed here because `tarfile`, and so webdataset's own reader, takes a file that is cut or
damaged between two members for a complete one. It is also several times slower.
"""

import bz2
import gzip
import lzma
import struct
import tarfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

from cafm.utils.errors import UsageError

BLOCK = 512
END = bytes(2 * BLOCK)
HEADER = struct.Struct("100s 24x 12s 12x 8s c 100x 6s 82x 155s 12x")  # name, size, sum, type, magic, prefix
MAX_MEMBER_BYTES = 1 << 30
EDGE = 2048  # bytes that `ends_only` keeps at each end of a file. They lie beside headers, so cost no seek.
ALWAYS_WHOLE = frozenset({"cls", "json", "txt", "text", "caption"})
DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".tar.gz": gzip.open,
    ".tgz": gzip.open,
    ".tar.xz": lzma.open,
    ".tar.bz2": bz2.open,
}
SUFFIXES = (".tar", *DECOMPRESSORS)


@dataclass(slots=True)
class Member:
    """A file in a tar."""

    name: str
    extension: str  # in lower case; empty if the name has no dot
    data: bytes
    size: int
    start: int  # the offset of its first header
    end: int  # the offset after its padding
    offset: int  # of its content
    regular: bool  # unlike a link, which has no content


def decompressor(name: str) -> Callable[..., Any] | None:
    """Return the function that opens a compressed shard of this name, or None for a plain tar."""
    return next((open_ for suffix, open_ in DECOMPRESSORS.items() if name.lower().endswith(suffix)), None)


def read_members(file: IO[bytes], shard: str, ends_only: bool = False, start: int = 0) -> Iterator[Member]:
    """Yield every file from the position `start`, where `file` stands, up to the tar's closing block.

    With `ends_only`, which needs seeking, the `data` of a large image or array is only its two ends.
    """
    end, long_name, closing_block = start, None, bytes(BLOCK)
    with reporting_damage(shard):
        while (header := file.read(BLOCK)) != closing_block:
            name, size, kind = _parse_header(header, end)
            name = long_name or name
            extension = name.rpartition(".")[2].lower() if "." in name else ""
            offset, padding = end + BLOCK, -size % BLOCK
            end = offset + size + padding
            regular = kind in (b"0", b"\0", b"7")
            if ends_only and size > 2 * EDGE and regular and extension not in ALWAYS_WHOLE:
                data = _read(file, EDGE)
                file.seek(size - 2 * EDGE, 1)
                data += _read(file, EDGE)
            else:
                data = _read(file, size)
            file.read(padding)  # if the file ends here, the next header is missing
            if kind == b"L":  # GNU's way to give the next member a long name
                long_name = data.rstrip(b"\0").decode(errors="replace")
            elif kind == b"x":  # POSIX's way
                long_name = data.partition(b" path=")[2].partition(b"\n")[0].decode(errors="replace")
            elif kind != b"K":  # the long target of the next member, a link
                if regular or kind in (b"1", b"2", b"S"):  # hard and symbolic links, and sparse files
                    yield Member(name, extension, data, size, start, end, offset, regular)
                start, long_name = end, None
        while rest := file.read(1 << 16):  # reading to the end also checks a compressed file's checksum
            if rest.strip(b"\0"):
                raise ValueError(f"data follows the empty block at byte {end}")


@contextmanager
def reporting_damage(shard: str) -> Iterator[None]:
    """Turn the errors of reading and decompressing a tar into a message."""
    try:
        yield
    except (EOFError, ValueError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
        raise UsageError(f"The shard {shard} is cut or damaged ({error}). Copy or pack it again.") from error


def write_record(file: IO[bytes], key: str, members: Mapping[str, bytes]) -> None:
    """Append a sample, without dates or owners, so that equal data gives equal files. Finish with `END`."""
    for extension, data in members.items():
        header = tarfile.TarInfo(f"{key}.{extension}")
        header.size = len(data)
        file.writelines([header.tobuf(tarfile.USTAR_FORMAT), data, bytes(-len(data) % BLOCK)])


def _parse_header(header: bytes, offset: int) -> tuple[str, int, bytes]:
    """Return a member's name, size and type."""
    if len(header) < BLOCK:
        raise EOFError("it ends early")
    name, octal_size, stated_sum, kind, magic, prefix = HEADER.unpack(header)
    # The header states the sum of its bytes, with that field counted as spaces. The low half of Adler-32 is
    # one plus the sum of up to 256 bytes, and much faster than `sum`.
    total = (zlib.adler32(header[:256]) & 0xFFFF) + (zlib.adler32(header[256:]) & 0xFFFF) - 2
    if stated_sum.strip(b" \0").lstrip(b"0") != b"%o" % (total - sum(stated_sum) + 8 * 0x20):
        raise ValueError(f"no tar header at byte {offset}")
    name = name.partition(b"\0")[0]
    if prefix[0] and magic == b"ustar\0":
        name = prefix.partition(b"\0")[0] + b"/" + name
    size = int(octal_size.strip(b" \0") or b"0", 8)
    if not 0 <= size <= MAX_MEMBER_BYTES:
        raise ValueError(f"the member at byte {offset} exceeds the limit of {MAX_MEMBER_BYTES >> 30} GiB")
    return name.decode("utf-8", "replace"), size, kind


def _read(file: IO[bytes], size: int) -> bytes:
    data = file.read(size)
    if len(data) < size:
        raise EOFError("it ends early")
    return data
