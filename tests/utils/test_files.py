import errno
import os
import stat
import subprocess
import sys

import pytest

from cafm.utils.files import CachedDigest, copy_file, remove_partial_files, replacing, write_text


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("permissions", [0o600, 0o640, 0o664, 0o444])
def test_a_replaced_file_keeps_its_mode_and_is_private_meanwhile(tmp_path, permissions):
    path = tmp_path / "scores.json"
    write_text(path, "old")
    assert mode(path) == 0o644
    path.chmod(permissions)
    with replacing(path) as partial:
        partial.write_text("new")
        assert mode(partial.parent) == 0o700
    assert (path.read_text(), mode(path), list(tmp_path.iterdir())) == ("new", permissions, [path])


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may give a file away")
def test_a_replaced_file_keeps_its_owner_and_group(tmp_path):
    write_text(path := tmp_path / "file", "old")
    os.chown(path, 1234, 5678)
    write_text(path, "new")
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)


def test_a_link_is_followed_unless_its_file_is_write_protected(tmp_path):
    link, file = tmp_path / "link", tmp_path / "elsewhere" / "file"
    link.symlink_to(file)
    for text in ("first", "second"):
        write_text(link, text)
        assert link.is_symlink() and file.read_text() == text
    file.chmod(0o400)
    write_text(link, "third")
    assert (file.read_text(), link.read_text(), mode(link)) == ("second", "third", 0o400)


@pytest.mark.parametrize(
    ("original", "copied"), [(0o600, 0o600), (0o640, 0o640), (0o444, 0o644), (0o777, 0o644)]
)
def test_a_copy_has_no_more_readers_than_its_source(tmp_path, original, copied):
    write_text(source := tmp_path / "source", "secret")
    source.chmod(original)
    copy_file(source, tmp_path / "copy")
    assert ((tmp_path / "copy").read_text(), mode(tmp_path / "copy")) == ("secret", copied)


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space"), OSError("8 requested and 0 written")])
def test_a_failed_write_names_the_file_and_leaves_the_old_one(tmp_path, failure):
    write_text(path := tmp_path / "file", "old")
    with pytest.raises(OSError) as caught, replacing(path):
        raise failure
    assert caught.value.errno and caught.value.filename == str(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_only_abandoned_partial_files_are_removed(tmp_path):
    killed = (
        "import os, pathlib, sys; from cafm.utils.files import replacing\n"
        "with replacing(pathlib.Path(sys.argv[1])): os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", killed, tmp_path / "samples" / "a.png"], check=True)
    assert any((tmp_path / "samples").iterdir())
    kept = {".my.partial.notes", "1.partial.txt"}
    for name in (".123.partial.model.safetensors", *kept):
        (tmp_path / name).touch()
    with replacing(tmp_path / "live") as partial:
        partial.write_text("whole")
        remove_partial_files(tmp_path)
    assert {path.name for path in tmp_path.rglob("*")} == {"samples", "live", *kept}


def test_files_are_written_where_there_are_no_locks(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", refuse)
    write_text(path := tmp_path / "file", "whole")
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "whole"


def test_a_cached_digest_is_dropped_when_damaged_or_outdated(tmp_path):
    write_text(path := tmp_path / "file", "old")
    cached = CachedDigest("test", [path])
    assert cached.write("a" * 64) == CachedDigest("test", [path]).read()
    write_text(path, "newer")
    assert CachedDigest("test", [path]).read() is None
    cached.path.write_bytes(bytes(64))
    assert cached.read() is None
