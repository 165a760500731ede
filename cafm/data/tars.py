"""The files in a tar.

The headers are parsed here because `tarfile`, and so webdataset's own reader, takes a file that is cut or
damaged between two members for a complete one. It is also several times slower.
"""

import bz2
import gzip
import lzma
import tarfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

from cafm.utils.errors import UsageError

BLOCK = 512
END = bytes(2 * BLOCK)
MAX_MEMBER_BYTES = 1 << 30
EDGE = (
    2048  # bytes at each end of a file that abridged reading keeps; they lie beside headers, so cost no seek
)
NEVER_ABRIDGED = (".cls", ".json", ".txt", ".text", ".caption")
DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".tar.gz": gzip.open,
    ".tgz": gzip.open,
    ".tar.xz": lzma.open,
    ".tar.bz2": bz2.open,
}
SUFFIXES = (".tar", *DECOMPRESSORS)


class Member(NamedTuple):
    """A file in a tar."""

    name: str
    data: bytes
    size: int
    start: int  # of its first header
    end: int  # of its padding
    regular: bool = True  # unlike a link, which has no content

    @property
    def extension(self) -> str:
        return self.name.rpartition(".")[2].lower()

    @property
    def offset(self) -> int:
        """Where its content starts."""
        return self.end - self.size - -self.size % BLOCK


def decompressor(name: str) -> Callable[..., Any] | None:
    return next((open_ for suffix, open_ in DECOMPRESSORS.items() if name.lower().endswith(suffix)), None)


def read_members(file: IO[bytes], shard: str, abridged: bool = False, start: int = 0) -> Iterator[Member]:
    """Every file from the position `start`, where `file` stands, up to the tar's closing block.

    Abridged, which needs seeking, a large image or array gives only its two ends.
    """
    with naming_damage(shard):
        yield from _members(file, abridged, start)


@contextmanager
def naming_damage(shard: str) -> Iterator[None]:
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


def _members(file: IO[bytes], abridged: bool, start: int) -> Iterator[Member]:
    end, long_name = start, None
    while (header := _read(file, BLOCK)) != END[:BLOCK]:
        name, size, kind = _parse_header(header, end)
        name = long_name or name
        padded = size + -size % BLOCK
        end += BLOCK + padded
        regular = kind in (b"0", b"\0", b"7")
        if abridged and regular and size > 2 * EDGE and not name.lower().endswith(NEVER_ABRIDGED):
            data = _read(file, EDGE)
            file.seek(size - 2 * EDGE, 1)
            data += _read(file, EDGE)
        else:
            data = _read(file, size)
        _read(file, padded - size)
        if kind == b"L":  # GNU's and POSIX's ways to name the next member
            long_name = data.rstrip(b"\0").decode(errors="replace")
        elif kind == b"x":
            long_name = data.partition(b" path=")[2].partition(b"\n")[0].decode(errors="replace")
        elif kind != b"K":  # the long target of the next member, a link
            if regular or kind in (b"1", b"2", b"S"):  # hard and symbolic links, and sparse files
                yield Member(name, data, size, start, end, regular)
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
