"""Recognizes URLs, and removes their passwords and access tokens."""

import re

# "user:password@" after any scheme. A password may hold a slash, but "host:8000/" is no password.
CREDENTIALS = re.compile(r"(?<=://)(?:[^/?\s]*@|[^/:?\s\[]+:(?!\d*[/?])[^@\s]*@)")
# The query of a URL, or the "?name=value" of one whose scheme is missing or mistyped. "::" starts the next name.
QUERY = re.compile(
    r"(?:(https?://(?:\[[^]]*])?(?:(?!::)[^?])*)\?|\?(?=[\w%.-]+=)).*?(?=::|\Z)", re.IGNORECASE | re.DOTALL
)


def is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


def shown(text: str) -> str:
    """The text without the passwords and queries of its URLs. Whatever follows a query is cut off with it."""
    return QUERY.sub(r"\1", CREDENTIALS.sub("", text))


def split_query(name: str) -> tuple[str, str]:
    """A URL up to its question mark, and the rest. A local path has no query."""
    address, mark, query = name.partition("?")
    return (address, mark + query) if is_url(name) else (name, "")
