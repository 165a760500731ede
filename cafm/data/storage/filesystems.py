"""Which addresses may be read, and the fsspec file system of each."""

import os
import re
from typing import Any
from urllib.parse import quote, urlsplit
from urllib.request import getproxies, proxy_bypass

import fsspec
from fsspec.registry import known_implementations

from cafm.utils.errors import UsageError, import_extra, require, suggest
from cafm.utils.urls import CREDENTIALS, is_url, shown

TIMEOUT_S = 30  # of silence from a server
CONCURRENCY = 32  # requests that one process has open at a time
# The module and the extra that each service needs.
SERVICES = {"s3": ("s3fs", "s3"), "s3a": ("s3fs", "s3"), "gs": ("gcsfs", "gs"), "gcs": ("gcsfs", "gs")}
SERVICES["hf"] = ("huggingface_hub", "hf")
# Those of fsspec's own protocols that only fetch bytes. The others wrap further addresses, unpickle (dask and
# the caches), render templates (reference) or start programs (hdfs), as the dvc package does too.
PLAIN = frozenset(
    {"http", "https", "ftp", "sftp", "ssh", "smb", "webhdfs", "dbfs", "github", "gist", "memory"}
)
UNSAFE = frozenset({"pipe", "dvc"})

# A forked worker must never collect the file systems that it inherits: that would close its parent's sockets.
_in_use: dict[int, Any] = {}


def require_safe_protocol(protocol: str) -> None:
    """Refuse a protocol that does more than fetch bytes."""
    implementation = known_implementations.get(protocol, {}).get("class", "")
    require(
        protocol in PLAIN or not (protocol in UNSAFE or implementation.startswith("fsspec.")),
        f"Data may come from files, servers and object stores, but not {protocol}: addresses, which could run "
        "commands or unpickle data. Name the files themselves; Shards.cache_gb keeps local copies.",
    )


def require_readable(address: str) -> None:
    """Refuse an address of an unsafe protocol, or with a secret that belongs in the service's own settings."""
    protocol = address.partition("://")[0].lower()
    require_safe_protocol(protocol)
    if is_url(address):
        password = CREDENTIALS.match(address, len(protocol) + 3)
        require(not password, "A URL cannot hold a password. Use a signed URL.")
        return
    require(
        shown(address) == address,
        f"{protocol}:// addresses cannot hold a user, a password or a query. "
        "Give credentials in the service's usual way, such as its environment variables.",
    )
    require("::" not in address, f"{address} chains several addresses. Name the files themselves.")


def filesystem(address: str) -> tuple[Any, str]:
    """Return the file system of an address, and the path within it."""
    require_readable(address)
    if is_url(address):
        # With trust_env, aiohttp would look the proxy up for each request, which doubles a request's cost.
        parts = urlsplit(address)
        proxy = None if proxy_bypass(parts.netloc) else getproxies().get(parts.scheme)
        proxy = f"http://{proxy}" if proxy and "://" not in proxy else proxy
        client = {"requote_redirect_url": False}  # which could break a signature
        found = fsspec.filesystem("http", encoded=True, proxy=proxy, client_kwargs=client), quoted(address)
    else:
        found = _store(address)
    _in_use[id(found[0])] = found[0]
    return found


def clear_caches() -> None:
    """Make all clients forget what they have listed. Some kinds, such as the Hub's, have one for each thread."""
    for fs in list(_in_use.values()):
        fs.invalidate_cache()


def call(fs: Any, method: str, *arguments: Any, **options: Any) -> Any:
    """Call a method that makes few requests. A client's own retries could otherwise hide a stall for minutes."""
    limit = {"timeout": 2 * TIMEOUT_S} if fs.async_impl else {}
    return getattr(fs, method)(*arguments, **options, **limit)


def read_range(fs: Any, path: str, start: int, end: int) -> bytes:
    """Fetch a range of a file in a store, and no more."""
    return call(
        fs, "cat_file", path, start=start, end=end, **({} if fs.async_impl else {"cache_type": "none"})
    )


def quoted(url: str) -> str:
    """Escape the characters that a URL may not hold, and leave escaped ones as they are."""
    return quote(url, safe="%/:=&?~+!$,;'@()*[]")


def on_hub(address: str) -> bool:
    """Whether the address is on the Hugging Face Hub, which limits the number of requests."""
    return bool(re.match(r"hf://|https://(huggingface|hf)\.co/", address, re.IGNORECASE))


def _store(address: str) -> tuple[Any, str]:
    protocol, _, rest = address.partition("://")
    protocol = protocol.lower()
    if protocol in ("gs", "gcs"):  # its experimental client uses gRPC, which does not survive a fork
        os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    if protocol in SERVICES:
        import_extra(*SERVICES[protocol])
    try:
        fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        raise UsageError(f"{protocol}:// needs another package: {str(error).rstrip('.')}.") from error
    except ValueError:
        raise UsageError(f"{protocol}:// is no known kind of address.{suggest(protocol, SERVICES)}") from None
    options = {}
    if protocol in ("s3", "s3a"):
        # By default, botocore keeps ten connections and signs URLs in an obsolete way.
        own = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = {"max_pool_connections": CONCURRENCY, "signature_version": "s3v4", **own}
    return fsspec.url_to_fs(f"{protocol}://{rest}", **options)
