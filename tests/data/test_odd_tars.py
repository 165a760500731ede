"""Tars that `tar` made of a folder, read directly and packed."""

import json
import tarfile

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cafm import UsageError
from cafm.data import streams
from tests.data.helpers import everything, numbered_png, numbers_in, pack, read, shards, write_tar

IMAGES = [(f"d/{n}.png", numbered_png(n)) for n in range(4)]
CAPTIONS = [(f"d/{n}.txt", b"number %d" % n) for n in range(4)]
LABELS = [(f"d/{n}.cls", b"%d" % (n % 2)) for n in range(4)]
EXPECTED = [(n, f"number {n}") for n in range(4)]


def captioned(path, **settings):
    batch = everything(path, **settings)
    return sorted(zip(numbers_in(batch), batch["text"], strict=True))


@settings(max_examples=25, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.permutations([*IMAGES, *CAPTIONS, *LABELS, ("d/0.depth.png", numbered_png(9))]))
def test_a_local_tar_may_have_any_order(tmp_path_factory, members):
    tar = write_tar(tmp_path_factory.mktemp("tar") / "a.tar", members)
    assert captioned(tar, captions=True) == EXPECTED
    batch = everything(tar, size=16, buckets=True)
    assert batch["label"].tolist() == [n % 2 for n in numbers_in(batch)]


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
def test_an_unsorted_tar_is_packed_whole_and_the_rest_is_listed(tmp_path, suffix):
    others = [("d/0.jpg", numbered_png(0)), ("d/9.heic", b""), ("d/9.txt", b"x"), ("README.txt", b"")]
    tar = write_tar(tmp_path / f"a{suffix}", [*IMAGES, *CAPTIONS[::-1], *others])
    assert pack(tar, tmp_path / "out", "--size=8") == 0
    assert captioned(tmp_path / "out") == EXPECTED
    listed = [line.split(": ")[1] for line in (tmp_path / "out/skipped.txt").read_text().splitlines()]
    assert listed == sorted(name for name, _ in others)


def test_an_unsorted_stream_is_refused(tmp_path):
    with pytest.raises(UsageError, match="do not follow each other"):
        everything(write_tar(tmp_path / "a.tar.gz", IMAGES + CAPTIONS))


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
def test_joined_tars_may_repeat_a_name(tmp_path, suffix):
    members = [
        file for n in range(4) for file in ((f"{n % 2}.png", IMAGES[n][1]), (f"{n % 2}.txt", CAPTIONS[n][1]))
    ]
    assert captioned(write_tar(tmp_path / f"a{suffix}", members)) == EXPECTED


@pytest.mark.parametrize(
    ("key", "field", "content"),
    [
        ("info", "txt", "cat"),
        ("__artist__drawn", "txt", "cat"),
        ("a", "caption", "cat"),
        ("a", "png.txt", "cat"),
        ("a", "json", '{"caption": null, "TEXT": "cat"}'),
        ("a", "json", '{"captions": ["cat"]}'),
    ],
)
def test_captions_under_other_names(tmp_path, key, field, content):
    members = [(f"{key}.{field}", content.encode()), (f"{key}.png", numbered_png(1)), ("__meta__/b.png", b"")]
    assert captioned(write_tar(tmp_path / "a.tar", members)) == [(1, "cat")]


def test_captions_that_start_late_are_found_or_refused(server, tmp_path):
    server.ranges = False  # so the shards are streamed
    members = [(f"{n}.png", numbered_png(n)) for n in range(40)]
    assert captioned(write_tar(tmp_path / "a.tar", [*members, ("39.txt", b"cat")]))[-1] == (39, "cat")
    write_tar(tmp_path / "b.tar", [*members, ("39.cls", b"1")])
    for name, what, setting in (("a", "caption", {"captions": False}), ("b", "label", {"classes": 0})):
        with pytest.raises(UsageError, match=f"has a {what}, unlike the first"):
            everything(f"{server.url}/{name}.tar")
        assert len(everything(f"{server.url}/{name}.tar", **setting)) == 40


def test_several_captions_make_several_samples(tmp_path):
    tar = write_tar(
        tmp_path / "a.tar", [IMAGES[1], ("d/1.json", json.dumps({"caption": ["a", "b"]}).encode())]
    )
    with pytest.raises(UsageError, match="several captions"):
        everything(tar)
    assert pack(tar, tmp_path / "out", "--size=8") == 0
    assert captioned(tmp_path / "out") == [(1, "a"), (1, "b")]


def test_a_table_inside_a_tar_is_not_ignored(tmp_path, capsys):
    tar = write_tar(tmp_path / "a.tar", [*IMAGES, ("d/metadata.jsonl", b"{}")])
    with pytest.raises(UsageError, match=r"labels in d/metadata\.jsonl"):
        everything(tar)
    assert pack(tar, tmp_path / "out", "--size=8") == 2 and "Unpack it" in capsys.readouterr().err


def test_a_linked_caption_is_not_taken_for_an_empty_one(tmp_path):
    tar = write_tar(tmp_path / "a.tar", IMAGES + CAPTIONS[:3])
    with tarfile.open(tar, "a") as file:
        link = tarfile.TarInfo("d/3.txt")
        link.type, link.linkname = tarfile.LNKTYPE, "d/2.txt"
        file.addfile(link)
    assert captioned(tar, max_corrupt=0.5) == EXPECTED[:3]
    assert pack(tar, tmp_path / "out", "--size=8") == 0
    assert "d/3.txt is a link" in (tmp_path / "out/unreadable.txt").read_text()


def test_a_stream_that_is_sorted_by_class_is_refused_unless_one_block_holds_it(tmp_path, monkeypatch):
    members = [f for n in range(200) for f in ((f"{n}.png", IMAGES[0][1]), (f"{n}.cls", b"%d" % (n // 100)))]
    source = shards(write_tar(tmp_path / "a.tar.gz", members))
    assert len(read(source, 1)[0]) == 1
    monkeypatch.setattr(streams, "BLOCK_SAMPLES", 150)
    with pytest.raises(UsageError, match="sorted by class"):
        read(source, 1)
