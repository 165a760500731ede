"""Tells a server's refusal from a passing failure, and waits before the next try."""

import logging
import re
import time
from collections.abc import Callable
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import TypeVar
from urllib.error import HTTPError

from cafm.utils.errors import UsageError, require
from cafm.utils.urls import shown, shown_in_sentence

PAUSES_S = (0, 0.5, 2, 8, 20)  # before each further try
MAX_WAIT_S = 300  # the total wait that a server may ask for; the other ranks give up after ten minutes
# How clients report a denial that comes without a status. The text starts with the exception's name.
DENIED = re.compile(r"PermissionError|(No|Partial|Default)Credentials|ProfileNotFound|OSError: Forbidden")
MALFORMED = re.compile(r"ParamValidationError|InvalidURL|NotImplementedError|ValueError|HfUriError")
CREDENTIALS = {
    "s3": "Check AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. For a public bucket, set "
    "FSSPEC_S3_ANON=true.",
    "gs": "Check GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`.",
    "hf": "Check HF_TOKEN, and that you have accepted the data set's terms.",
}

T = TypeVar("T")

log = logging.getLogger(__name__)


class NotServed(UsageError):
    """The server refuses the file for good, as with 403 or 404."""


def retrying(address: str, attempt: Callable[[], T], pauses: tuple[float, ...] = (), where: str = "") -> T:
    """Return the result of `attempt`, which is repeated after each failure that may pass."""
    name, pauses, waited = shown(address), pauses or PAUSES_S, 0.0
    left = iter(pauses)
    while True:
        try:
            return attempt()
        except UsageError:
            raise
        except Exception as error:  # each service's client has exceptions of its own
            status, headers = _response(error)
            cause = shown_in_sentence(" ".join(str(error).split()))[:200].rstrip(".") or type(error).__name__
            _require_passing(name, error, status, cause)
        if (asked := _retry_after(headers)) > 0:
            waited += asked
            require(
                waited <= MAX_WAIT_S,
                f"{name} is busy ({cause}) and asks for a wait of {waited:,.0f} s, beyond the limit of "
                f"{MAX_WAIT_S} s. Repeat the command later.",
            )
            log.warning("%s is busy (%s). Waiting %.0f s, as it asks.", name, cause, asked)
            time.sleep(asked)
        elif (pause := next(left, None)) is not None:
            time.sleep(pause)
        else:
            raise UsageError(
                f"{name} failed {len(pauses) + 1} times{where}: {cause}. "
                "Check the address and the connection, then repeat the command."
            )


def _require_passing(name: str, error: Exception, status: int, cause: str) -> None:
    """Raise `NotServed` unless another try may succeed."""
    protocol, described = name.partition(":")[0].lower(), f"{type(error).__name__}: {error}"
    advice = CREDENTIALS.get({"s3a": "s3", "gcs": "gs"}.get(protocol, protocol), "")
    if isinstance(error, FileNotFoundError):
        detail = f": {cause}" if " " in cause else ""  # otherwise it only repeats the path
        raise NotServed(f"{name} does not exist{detail}.") from None
    if not isinstance(error, HTTPError) and (status in (401, 403) or DENIED.match(described)):
        raise NotServed(f"Access to {name} is denied: {cause}. {advice}".rstrip()) from None
    timed_out = status in (408, 429) or "RequestTimeout" in str(error.__cause__)  # S3 sends that with 400
    if (300 <= status < 500 and not timed_out) or MALFORMED.match(described):
        raise NotServed(f"{name} cannot be fetched: {cause}.") from None


def _response(error: Exception) -> tuple[int, dict[str, str]]:
    """Return the HTTP status behind an error, or 0, and the response's headers by their lower-case names."""
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    if isinstance(response, dict):  # botocore
        metadata = response.get("ResponseMetadata", {})
        status, headers = metadata.get("HTTPStatusCode"), metadata.get("HTTPHeaders")
    elif response is not None:  # the Hub
        status, headers = getattr(response, "status_code", None), getattr(response, "headers", None)
    else:  # urllib and gcsfs
        status, headers = getattr(error, "code", None), getattr(error, "headers", None)
    return status if isinstance(status, int) else 0, {k.lower(): v for k, v in (headers or {}).items()}


def _retry_after(headers: dict[str, str]) -> float:
    """Return the seconds that the server's Retry-After header asks for, or 0."""
    value = headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
        return float(value)
    # A date counts from the server's clock, since ours may differ.
    then, now = _timestamp(value), _timestamp(headers.get("date", "")) or time.time()
    return 0 if then is None else then - now


def _timestamp(http_date: str) -> float | None:
    try:
        date = parsedate_to_datetime(http_date)
    except (ValueError, OverflowError):
        return None
    return date.replace(tzinfo=date.tzinfo or UTC).timestamp()
