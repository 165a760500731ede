"""Busy servers, and the secrets in URLs."""

import pytest

from cafm import UsageError
from cafm.config.syntax import read_file, read_override, unsigned
from cafm.data.storage import retries
from cafm.data.storage.download import open_remote
from cafm.utils.urls import shown
from tests.data.helpers import everything, pack, write_shards

NOW = "Sun, 06 Nov 1994 08:49:37 GMT"


@pytest.fixture
def waits(server, monkeypatch):
    """The pauses of one download, whose first requests get these values of Retry-After."""

    def run(*values, status=429):
        left, slept = list(values), []

        def refuse(handler):
            if busy := bool(left):
                handler.send_response_only(status)
                handler.send_header("Date", NOW)
                handler.send_header("Retry-After", left.pop(0))
                handler.end_headers()
            return busy

        server.intercept = refuse
        monkeypatch.setattr(retries.time, "sleep", slept.append)
        (server.folder / "file").write_bytes(b"content")
        with open_remote(f"{server.url}/file?sig=SECRET") as file:
            assert file.read() == b"content"
        return slept

    return run


def test_retry_after_is_honoured_in_seconds_and_as_a_date(waits, caplog):
    assert waits("7", "Sun, 06 Nov 1994 08:50:07 GMT", "Sun Nov  6 08:49:39 1994", status=503) == [7, 30, 2]
    assert waits(*["1"] * 9) == [1] * 9  # more often than failures are tolerated
    assert waits("soon", "-5", "Sun, 06 Nov 1994 08:00:00 GMT") == list(retries.PAUSES_S)
    assert "Waiting 30 s" in caplog.text and "SECRET" not in caplog.text


@pytest.mark.parametrize("values", [["3600"], ["200", "200"], ["9" * 400]])
def test_a_long_wait_is_refused(waits, values):
    with pytest.raises(UsageError, match=r"/file is busy .* beyond the limit of 300 s"):
        waits(*values)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://me:SECRET@host/a.tar", "https://host/a.tar"),
        ("https://SECRET@host:80/a@b.tar?SECRET", "https://host:80/a@b.tar"),
        ("s3://key:SE/CRET@bucket/a", "s3://bucket/a"),
        ("HTTPS://h/a?sig=SECRET::b?.tar::http://h/c?SECRET", "HTTPS://h/a::b?.tar::http://h/c"),
        ("http://h/a::b?.tar", "http://h/a::b?.tar"),
        ("http://[::1]:80/a?SECRET", "http://[::1]:80/a"),
        ("https:/h/a.tar?X-Sig=SECRET", "https:/h/a.tar"),
        ("what is this? a cat", "what is this? a cat"),
    ],
)
def test_shown_removes_only_the_secrets(text, expected):
    assert shown(text) == expected and unsigned([(text, 1)]) == [(expected, 1)]


@pytest.mark.parametrize(
    "data",
    [
        "{url}/missing.tar?sig=SECRET",
        "{url}/missing/?sig=SECRET" + "x" * 300,
        "{url}/{{0..1.tar?sig=SECRET",
        "{url}/000.tar?sig=SECRET",
        "{url}/cut.tar?sig=SECRET",
        "{host}/000.tar?sig=SECRET",
        "http:/{host}/000.tar?sig=SECRET",
        "http://me:SECRET@{host}/000.tar",
        "http://me:SE/SECRET@{host}/",
        "http://[{host}/000.tar?sig=SECRET",
        "ftp://me:SECRET@{host}/000.tar",
    ],
)
def test_no_secret_reaches_a_message_or_a_file(server, tmp_path, monkeypatch, capsys, caplog, data):
    monkeypatch.setenv("CAFM_CACHE", str(tmp_path / "cache"))
    (write_shards(tmp_path, [4], corrupt={1}) / "cut.tar").write_bytes(b"x")
    data = data.format(url=server.url, host=server.url.removeprefix("http://"))
    with pytest.raises(UsageError) as raised:
        everything(data, classes=5, max_corrupt=0)
    pack(data, tmp_path / "unsized")
    pack(data, tmp_path / "out", "--size=4")
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert "SECRET" not in str([raised.value, capsys.readouterr(), caplog.text, written])


@pytest.mark.parametrize(
    "text",
    [
        "DATA=['https://h/a?sig=SECRET', 'https://me:SECRET@h/b' oops]",
        "DATA=['https://h/a?sig=SECRET'",
        "DATA=[https://h/a?sig=SECRET]",
        "DATA=('https://h/a'\n'?sig=SECRET' oops)",
        "https://h/a?sig=SECRET",
        "https://me:SECRET@h/a",
        "include 'https://me:SECRET@h/a.gin?sig=SECRET'",
    ],
)
def test_no_secret_reaches_a_message_about_gin(tmp_path, text):
    (tmp_path / "a.gin").write_text(text)
    for parse in (lambda: read_override(text), lambda: list(read_file(tmp_path / "a.gin"))):
        with pytest.raises(UsageError) as raised:
            parse()
        assert "SECRET" not in str(raised.value)


def test_an_override_keeps_its_secret_out_of_its_origin():
    binding = read_override("DATA=['https://me:SECRET@h/a', 'https://h/b?sig=SECRET']")
    assert binding.value[1] == "https://h/b?sig=SECRET" and "SECRET" not in binding.origin


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://me:SE'CRET@h/a?name=UTF-8''a&sig=SECRET", "https://h/a"),
        ("https://h/a?SECRET", "https://h/a"),
        ("s3:/key:SECRET@bucket/a", "s3:/bucket/a"),
        ("C:/me@work/a", "C:/me@work/a"),
    ],
)
def test_a_message_loses_its_secrets_and_keeps_its_other_words(url, expected):
    assert str(UsageError(f"Is ['{url}', 3] meant? Try {url} again.")) == (
        f"Is ['{expected}', 3] meant? Try {expected} again."
    )
