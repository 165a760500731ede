"""Reading a user's text, and writing files so that a crash or a full disk never leaves half of one."""

import errno
import hashlib
import json
import os
import re
import shutil
import stat
import sys
import tempfile
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from cafm.utils.errors import UsageError, require
from cafm.utils.urls import is_url, shown

_PARTIAL = re.compile(r"\.\d+\.partial\..+")
_LOCK = ".writing"
_NO_LOCK = (OSError, NotImplementedError)  # what filelock raises on a file system without locks
_ACCESS_LIST = "system.posix_acl_access"


@contextmanager
def replacing(path: Path, source: Path | None = None, private: bool = False) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path` once the block has succeeded.

    A file that is replaced keeps its permissions, and a symbolic link keeps pointing at the new content.
    `source` is a file that the content comes from: whoever may not read that may not read the result.
    A new file that is `private` is for its owner alone.
    """
    target = _destination(path)
    with scratch_folder(target) as scratch:
        partial = scratch / target.name
        partial.touch()
        usual = partial.stat().st_mode  # a library may put a file of another mode in its place
        yield partial
        flush_to_disk(partial)
        _set_mode(partial, 0o600 if private else usual)
        move_over(partial, target, source)


def move_over(new: Path, path: Path, source: Path | None = None) -> None:
    """Rename a file, with no wider permissions than those of the file that it replaces, or of `source`."""
    if path.is_file():
        _keep_permissions(path, new)
    if source:
        _restrict(new, source)
    new.replace(path)


@contextmanager
def scratch_folder(target: Path) -> Iterator[Path]:
    """Yield a private, temporary folder beside `target`. An error in writing there names `target`."""
    target.parent.mkdir(parents=True, exist_ok=True)
    prefix, scratch = f".{os.getpid()}.partial.", None
    try:
        scratch = Path(tempfile.mkdtemp(prefix=prefix, dir=target.parent))
        with ExitStack() as stack:
            with suppress(*_NO_LOCK):
                stack.enter_context(FileLock(scratch / _LOCK, timeout=0))
            yield scratch
    except OSError as error:
        if error.filename and prefix not in str(error.filename2 or error.filename):
            raise
        # NumPy reports a full disk without an error number.
        raise OSError(error.errno or errno.EIO, error.strerror or str(error), str(target)) from error
    finally:
        if scratch:
            shutil.rmtree(scratch, ignore_errors=True)


def remove_partial_files(folder: Path, recursive: bool = True) -> None:
    """Remove what killed commands left half written in `folder`. What is still being written stays."""
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in (*folders, *files) if _PARTIAL.fullmatch(name)):
            with suppress(OSError):
                if path.is_symlink() or not path.is_dir():
                    path.unlink()
                elif _is_abandoned(path):
                    shutil.rmtree(path)
        folders[:] = [name for name in folders if recursive and not _PARTIAL.fullmatch(name)]


def copy_file(source: Path, path: Path) -> None:
    """Copy a file whole or not at all. The copy of a private file is private."""
    with replacing(path, source) as partial:
        shutil.copyfile(source, partial)


def require_not_url(location: str | Path) -> None:
    """Refuse a URL where a file is needed, without repeating a password or a signature."""
    url = re.sub(":/+", "://", str(location), count=1)  # a Path keeps only one of the slashes
    require(not is_url(url), f"{shown(url)} is a URL. Download it, and give its path.")


def read_text(path: Path) -> str:
    """Read a user's UTF-8 file, with or without a byte-order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 file whole or not at all."""
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def cache_folder() -> Path:
    """Return the folder for results that can be computed again."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "cafm"
    return Path(os.environ.get("CAFM_CACHE") or home).expanduser()


def file_version(status: os.stat_result) -> tuple[int, int, int]:
    """Return values that change whenever the file does. A copy can restore mtime, but not ctime."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def stamp(paths: Iterable[Path]) -> str:
    """Return a short text that changes when any of the files is moved or written to. It does not read them."""
    return json_digest([(str(path.absolute()), file_version(path.stat())) for path in paths])[:32]


def json_digest(values: object) -> str:
    """Return the SHA-256 of JSON values. Stored files hold such digests, so the rule cannot change."""
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


class CacheEntry:
    """Bytes that were computed from some files, kept for as long as their sizes and dates stay the same."""

    def __init__(self, folder: str, purpose: str, paths: Iterable[Path]) -> None:
        self.path = cache_folder() / folder / f"{purpose}-{stamp(paths)}"

    def load(self) -> bytes | None:
        """Return the stored bytes, or None if they are missing or damaged."""
        with suppress(OSError):
            stored = self.path.read_bytes()
            if stored[:64] == self._checksum(stored[64:]):
                return stored[64:]
        return None

    def store(self, data: bytes) -> bytes:
        """Store the bytes if the cache can be written, and return them."""
        with suppress(OSError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.write_bytes(self._checksum(data) + data)  # `load` notices a half-written entry
        return data

    def _checksum(self, data: bytes) -> bytes:
        return hashlib.sha256(self.path.name.encode() + data).hexdigest().encode()


class CachedDigest(CacheEntry):
    """A cache entry that holds a short text."""

    def __init__(self, purpose: str, paths: Iterable[Path]) -> None:
        super().__init__("digests", purpose, paths)
        self.path = self.path.with_name(f"{self.path.name}.txt")

    def read(self) -> str | None:
        """Return the stored text, or None if it is missing or damaged."""
        return (self.load() or b"").decode() or None

    def write(self, digest: str) -> str:
        """Store the text if the cache can be written, and return it."""
        return self.store(digest.encode()).decode()


def flush_to_disk(path: Path) -> None:
    """Wait until a file's content is on the disk."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _destination(path: Path) -> Path:
    """Return the file to replace: where a link leads, or the link itself if that file is write-protected."""
    if not path.is_symlink():
        require(path.is_file() or not path.exists(), f"{path} is not a regular file. Move it away.")
        return path
    writable = not path.exists() or (path.is_file() and path.stat().st_mode & stat.S_IWUSR)
    return Path(os.path.realpath(path)) if writable else path


def _keep_permissions(old: Path, new: Path) -> None:
    """Give `new` the owner, group, access list and mode of `old`, or less access where that is not allowed."""
    wanted, found = old.stat(), new.stat()
    mode = wanted.st_mode
    if found.st_gid != wanted.st_gid:
        try:
            os.chown(new, -1, wanted.st_gid)
        except OSError:
            mode &= ~stat.S_IRWXG
    if sys.platform == "linux":
        with suppress(OSError):  # an access list that was inherited from the folder
            os.removexattr(new, _ACCESS_LIST)
        with suppress(OSError):
            os.setxattr(new, _ACCESS_LIST, os.getxattr(old, _ACCESS_LIST))
    _set_mode(new, mode)
    if found.st_uid != wanted.st_uid:
        with suppress(OSError):
            os.chown(new, wanted.st_uid, -1)


def _restrict(path: Path, source: Path) -> None:
    """Take from `path` the permissions that would give it more readers than `source` has."""
    theirs, ours = source.stat(), path.stat()
    others = theirs.st_mode & stat.S_IRWXO
    group = theirs.st_mode & stat.S_IRWXG if theirs.st_gid == ours.st_gid else others << 3
    allowed = group | others
    writable = (
        allowed & (stat.S_IRGRP | stat.S_IROTH)
    ) >> 1  # whoever may read the source may write the copy
    _set_mode(path, ours.st_mode & (stat.S_IRWXU | allowed | writable))


def _set_mode(path: Path, mode: int) -> None:
    if stat.S_IMODE(path.stat().st_mode) != stat.S_IMODE(mode):  # some file systems refuse every chmod
        path.chmod(stat.S_IMODE(mode))


def _is_abandoned(scratch: Path) -> bool:
    """Whether a scratch folder's writer has died. The system then releases the lock that it held."""
    if all(path.name == _LOCK for path in scratch.iterdir()):  # a live writer may be about to take the lock
        return time.time() - scratch.stat().st_mtime > 10
    try:
        with FileLock(scratch / _LOCK, timeout=0):
            return True
    except _NO_LOCK as error:
        return not isinstance(error, Timeout)


def crc32(path: Path) -> int:
    """Compute a file's CRC-32."""
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 24):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def is_gone(place: object) -> bool:
    """Whether `place` is an absolute path with nothing there. A relative one may be a name on the Hub."""
    return isinstance(place, str) and Path(place).is_absolute() and not Path(place).exists()
