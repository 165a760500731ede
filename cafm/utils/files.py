"""Reading a user's text, and writing files so that a crash or a full disk never leaves half of one."""

import errno
import hashlib
import os
import re
import shutil
import stat
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from cafm.utils.errors import UsageError, require

if sys.platform != "win32":
    import fcntl

_PARTIAL = re.compile(r"\.\d+\.partial\..+")
_LOCK = ".writing"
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
        with (scratch / _LOCK).open("wb") as lock:
            _try_lock(lock)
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
    if found := re.match(r"(https?):/+(?:[^/?]*@)?([^?]*)", str(location), re.IGNORECASE):
        raise UsageError(f"{found[1]}://{found[2]} is a URL. Download it, and give its path.")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def cache_folder() -> Path:
    """For what can be computed again."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "cafm"
    return Path(os.environ.get("CAFM_CACHE") or home).expanduser()


def stamp(paths: Iterable[Path]) -> str:
    """A short text that changes when any of the files is moved or written to. It does not read them."""
    running = hashlib.sha256()
    for path in paths:
        status = path.stat()
        running.update(
            repr((path.absolute(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode()
        )
    return running.hexdigest()[:32]


class CachedDigest:
    """A digest of some files, kept in the cache for as long as their sizes and dates stay the same.

    `form` is a regular expression that it matches: by default, that of SHA-256.
    """

    def __init__(self, purpose: str, paths: Iterable[Path], form: str = "[0-9a-f]{64}") -> None:
        self.form = form.encode()
        self.path = cache_folder() / "digests" / f"{purpose}-{stamp(paths)}.txt"

    def read(self) -> str | None:
        """None if it is not there, or damaged."""
        with suppress(OSError):
            if found := re.fullmatch(self.form, self.path.read_bytes()):
                return found[0].decode()
        return None

    def write(self, digest: str) -> str:
        with suppress(OSError):
            remove_partial_files(self.path.parent)
            write_text(self.path, digest)
        return digest


def flush_to_disk(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _destination(path: Path) -> Path:
    """Where a link leads. A link to a write-protected file, as in a data store, is itself replaced."""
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
        with suppress(OSError):  # one that the folder handed down
            os.removexattr(new, _ACCESS_LIST)
        with suppress(OSError):
            os.setxattr(new, _ACCESS_LIST, os.getxattr(old, _ACCESS_LIST))
    _set_mode(new, mode)
    if found.st_uid != wanted.st_uid:
        with suppress(OSError):
            os.chown(new, wanted.st_uid, -1)


def _restrict(path: Path, source: Path) -> None:
    theirs, ours = source.stat(), path.stat()
    others = theirs.st_mode & stat.S_IRWXO
    group = theirs.st_mode & stat.S_IRWXG if theirs.st_gid == ours.st_gid else others << 3
    allowed = group | others
    allowed |= (
        allowed & (stat.S_IRGRP | stat.S_IROTH)
    ) >> 1  # it is about reading: a reader may write a copy
    _set_mode(path, ours.st_mode & (stat.S_IRWXU | allowed))


def _set_mode(path: Path, mode: int) -> None:
    if stat.S_IMODE(path.stat().st_mode) != stat.S_IMODE(mode):  # some file systems refuse every chmod
        path.chmod(stat.S_IMODE(mode))


def _is_abandoned(scratch: Path) -> bool:
    """Its writer takes the lock before it writes anything, and the system releases that when it ends."""
    if not any(path.name != _LOCK for path in scratch.iterdir()):
        return time.time() - scratch.stat().st_mtime > 10
    with (scratch / _LOCK).open("ab") as lock:
        return _try_lock(lock)


def _try_lock(file: IO[bytes]) -> bool:
    """False if another holds the lock. A system without locks cannot tell."""
    if sys.platform != "win32":
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
    return True
