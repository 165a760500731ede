"""Lists the files in a store. HTTP servers cannot be listed."""

import re
from collections.abc import Iterable
from functools import partial

from cafm.data.storage.filesystems import clear_caches, filesystem
from cafm.data.storage.retries import retrying
from cafm.utils.urls import is_url

WILDCARD = re.compile(r"[*?[]")


def forget_listings(address: str) -> None:
    """Make a store's client ask again. It would report the sizes and versions that it once listed for ever."""
    if not is_url(address):
        retrying(address, partial(filesystem, address))  # the user's own code may have made this client
        clear_caches()


def entries_of(folder: str) -> list[str]:
    """Return the sorted names in a folder. Those of subfolders end in a slash."""

    def attempt() -> list[str]:
        fs, root = filesystem(folder)
        fs.invalidate_cache(root)
        found = fs.ls(root, detail=True)
        names = (info["name"].rstrip("/") + ("/" if info["type"] == "directory" else "") for info in found)
        return _below(root, names)

    return retrying(folder, attempt)


def files_below(folder: str) -> list[str]:
    """Return the sorted paths of all files at any depth of a folder, relative to it."""

    def attempt() -> list[str]:
        fs, root = filesystem(folder)
        # Some consoles store a folder as an empty file whose name ends in a slash.
        return _below(root, (path for path in fs.find(root) if not path.endswith("/")))

    return retrying(folder, attempt)


def matching(pattern: str) -> list[str]:
    """Return the sorted addresses that match a pattern with wildcards."""
    folder = WILDCARD.split(pattern)[0].rpartition("/")[0]

    def attempt() -> list[str]:
        (fs, path), (_, root) = filesystem(pattern), filesystem(folder)
        fs.invalidate_cache(root)
        found = fs.glob(path)
        if not found:
            fs.ls(root)  # reports a denied or missing folder
        return [f"{folder}/{name}" for name in _below(root, found)]

    return retrying(pattern, attempt)


def _below(root: str, paths: Iterable[str]) -> list[str]:
    prefix = root.rstrip("/") + "/"
    return sorted(path[len(prefix) :] for path in paths if path.startswith(prefix) and path != prefix)
