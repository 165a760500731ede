"""Files over HTTP, continuing where a connection broke. No shell or other program is involved."""

import io
import re
import time
from http.client import HTTPException, HTTPResponse
from typing import IO, Any
from urllib.error import HTTPError
from urllib.parse import quote, urlsplit
from urllib.request import Request, urlopen

from cafm.errors import UsageError, require

PAUSES_S = (0, 0.5, 2, 8, 20)  # before each further try; any progress starts the list again
TIMEOUT_S = 30


class NotServed(UsageError):
    """The server's final answer is no."""


def is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


def shown(name: str) -> str:
    """Without the query of any URL in it, which may hold a signature."""
    return re.sub(r"(https?://[^?]*)\?.*?(?=::|$)", r"\1", name, flags=re.IGNORECASE)


def open_url(url: str, size: int | None = None, pauses: tuple[float, ...] | None = None) -> IO[bytes]:
    require("@" not in urlsplit(url).netloc, "A URL in DATA cannot hold a password. Use a signed URL.")
    return io.BufferedReader(_Download(url, size, PAUSES_S if pauses is None else pauses), 1 << 18)


class _Download(io.RawIOBase):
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
        for pause in (*self.pauses, None):
            try:
                data = (self.response or self._connect()).read1(len(buffer))
                if not data and self.size is not None:
                    raise ConnectionError("the connection closed early")
                buffer[: len(data)] = data
                self.position += len(data)
                return len(data)
            except (OSError, HTTPException) as error:
                self._disconnect()
                if isinstance(error, HTTPError) and error.code < 500 and error.code not in (408, 429):
                    raise NotServed(f"{shown(self.url)} cannot be fetched: {error}.") from None
                failure = error
                time.sleep(pause or 0)
        raise UsageError(
            f"{shown(self.url)} failed {len(self.pauses) + 1} times at byte {self.position:,}: {failure}. "
            "Check the address and the connection, then repeat the command."
        )

    def close(self) -> None:
        self._disconnect()
        super().close()

    def _connect(self) -> HTTPResponse:
        headers = {"Range": f"bytes={self.position}-"} if self.position else {}
        request = Request(quote(self.url, safe="%/:=&?~+!$,;'@()*[]"), headers=headers)
        self.response = response = urlopen(request, timeout=TIMEOUT_S)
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
