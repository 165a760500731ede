"""Recognizes URLs, and removes their passwords and access tokens."""

import re

# "user:password@" after any scheme, of whose two slashes a Path keeps only one. A password may hold a slash,
# but "host:8000/" is no password.
CREDENTIALS = re.compile(r"(?:(?<=://)|(?<=\w\w:/))(?:[^/?\s]*@|[^/:?\s\[]+:(?!\d*[/?])[^@\s]*@)")
# The query of a URL, or the "?name=value" of one whose scheme is missing or mistyped. "::" starts the next name.
QUERY = re.compile(
    r"(?:(https?://(?:\[[^]]*])?(?:(?!::)[^?])*)\?|\?(?=[\w%.-]+=)).*?(?=::|\Z)", re.IGNORECASE | re.DOTALL
)


def is_url(name: str) -> bool:
    """Whether this is an http or https address."""
    return name.lower().startswith(("http://", "https://"))


def is_remote(name: str) -> bool:
    """Whether this is the address of a server or a store, such as https://… or s3://…."""
    return bool(re.match(r"(?!file://)[A-Za-z][\w+.-]+://", name))


def shown(text: str) -> str:
    """Remove the passwords and queries of URLs. A query may hold any character, so all after it is cut off."""
    return QUERY.sub(r"\1", CREDENTIALS.sub("", text))


def shown_in_sentence(sentence: str) -> str:
    """Apply `shown` to each word, so that the rest of the sentence survives a query."""
    return re.sub(r"\S*[^\s'\",\]]", lambda word: shown(word[0]), sentence)


def split_query(name: str) -> tuple[str, str]:
    """Split a URL before its question mark. A local path has no query."""
    address, mark, query = name.partition("?")
    return (address, mark + query) if is_url(name) else (name, "")
