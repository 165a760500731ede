"""Files over HTTP, continuing where a connection broke. No shell or other program is involved."""

import io
import logging
import re
import time
from datetime import UTC
from email.utils import parsedate_to_datetime
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import Request, urlopen

from cafm.utils.errors import UsageError, require
from cafm.utils.urls import shown

PAUSES_S = (0, 0.5, 2, 8, 20)  # before each further try; any progress starts the list again
TIMEOUT_S = 30
MAX_WAIT_S = 300  # the total wait that a server may ask for; the other ranks give up after ten minutes

log = logging.getLogger(__name__)


class NotServed(UsageError):
    """The server refuses the file for good, as with 403 or 404."""


def open_url(
    url: str, size: int | None = None, pauses: tuple[float, ...] = ()
) -> "io.BufferedReader[Download]":
    """Open the file at `url`, which must have `size` bytes if that is given."""
    return io.BufferedReader(Download(url, size, pauses or PAUSES_S), 1 << 18)


class Download(io.RawIOBase):
    """A remote file that is read from start to end. `size` is set once the server has told it."""

    def __init__(self, url: str, size: int | None, pauses: tuple[float, ...]) -> None:
        self.url, self.size, self.pauses = url, size, pauses
        self.position = 0
        self.version: str | None = None
        self.response: HTTPResponse | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self.position == self.size:
            return 0
        pauses, waited = iter(self.pauses), 0.0
        while True:
            try:
                data = (self.response or self._connect()).read1(len(buffer))
                if not data and self.size is not None:
                    raise ConnectionError("the connection closed early")
                buffer[: len(data)] = data
                self.position += len(data)
                return len(data)
            except (OSError, HTTPException) as error:
                self._disconnect()
                name, cause = shown(self.url), shown(str(error))
                if isinstance(error, HTTPError) and error.code < 500 and error.code not in (408, 429):
                    raise NotServed(f"{name} cannot be fetched: {cause}.") from None
                asked = _retry_after(error)
            if asked > 0:
                waited += asked
                require(
                    waited <= MAX_WAIT_S,
                    f"{name} is busy ({cause}) and asks for a wait of {waited:,.0f} s, beyond the limit of "
                    f"{MAX_WAIT_S} s. Repeat the command later.",
                )
                log.warning("%s is busy (%s). Waiting %.0f s, as it asks.", name, cause, asked)
                time.sleep(asked)
            elif (pause := next(pauses, None)) is not None:
                time.sleep(pause)
            else:
                raise UsageError(
                    f"{name} failed {len(self.pauses) + 1} times at byte {self.position:,}: {cause}. "
                    "Check the address and the connection, then repeat the command."
                )

    def close(self) -> None:
        self._disconnect()
        super().close()

    def _connect(self) -> HTTPResponse:
        headers = {"Range": f"bytes={self.position}-"} if self.position else {}
        try:
            request = Request(quote(self.url, safe="%/:=&?~+!$,;'@()*[]"), headers=headers)
            self.response = response = urlopen(request, timeout=TIMEOUT_S)
        except ValueError as error:
            raise UsageError(f"{shown(self.url)} cannot be fetched: {shown(str(error))}.") from None
        skip = 0 if response.status == 206 else self.position  # not every server knows ranges
        if response.length is not None:
            size = self.position - skip + response.length
            require(
                self.size in (None, size),
                f"{shown(self.url)} has {size} bytes, not {self.size}: it is cut or was replaced.",
            )
            self.size = size
        version = response.headers["ETag"]
        require(not self.position or version == self.version, f"{shown(self.url)} changed while it was read.")
        self.version = version
        while skip:
            if not (data := response.read(min(skip, 1 << 20))):
                raise ConnectionError("the connection closed early")
            skip -= len(data)
        return response

    def _disconnect(self) -> None:
        if self.response:
            self.response.close()
        self.response = None


def _retry_after(error: Exception) -> float:
    """Return the seconds that the server's Retry-After header asks for, or 0."""
    if not isinstance(error, HTTPError):
        return 0
    value = error.headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
        return float(value)
    # A date counts from the server's clock, since ours may differ.
    then, now = _timestamp(value), _timestamp(error.headers.get("Date", "")) or time.time()
    return 0 if then is None else then - now


def _timestamp(http_date: str) -> float | None:
    try:
        date = parsedate_to_datetime(http_date)
    except (ValueError, OverflowError):
        return None
    return date.replace(tzinfo=date.tzinfo or UTC).timestamp()
