import io
import tarfile

import pytest

from cafm import UsageError
from cafm.data.records import adjacent_records, usable
from cafm.data.tars import read_members
from tests.data.helpers import write_tar


def records(data):
    files = usable(read_members(io.BytesIO(data), "some.tar"), "some.tar")
    return [
        (r.key, {field: file.data for field, file in r.files.items()})
        for r in adjacent_records(files, "some.tar")
    ]


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_long_names_and_litter(tmp_path, format):
    key = "./" + "földer.d/" * 12 + "a b"
    members = [(f"{key}.JPEG", b"x"), ("dir/._a.jpg", b""), (".DS_Store", b""), (f"{key}.cls", b"1")]
    members += [("README.txt", b""), ("b.png", b"y"), ("b.pyd", b"never loaded")]
    data = write_tar(tmp_path / "a.tar", members, format).read_bytes()
    assert records(data) == [(key, {"jpeg": b"x", "cls": b"1"}), ("b", {"png": b"y"})]


@pytest.mark.parametrize("ends_only", [False, True])
def test_every_cut_and_every_damaged_header_is_noticed(tmp_path, ends_only):
    data = write_tar(tmp_path / "a.tar", [(f"{n}.png", b"x" * 5000) for n in range(3)]).read_bytes()
    damaged = [data[:cut] for cut in range(0, 3 * 5632 + 1, 128)]
    damaged += [data[:5632] + fill * 512 + data[6144:] for fill in (b"\0", b"?")]
    for variant in [*damaged, data[:5632] + b"7" + data[5633:]]:
        with pytest.raises(UsageError, match=r"some\.tar is cut or damaged"):
            list(read_members(io.BytesIO(variant), "some.tar", ends_only))


def test_names_that_would_merge_are_refused(tmp_path):
    data = write_tar(tmp_path / "a.tar", [("a.v1.jpg", b"1"), ("a.v2.jpg", b"2")]).read_bytes()
    with pytest.raises(UsageError, match="first dot"):
        records(data)


def test_members_with_a_longer_extension_never_displace_the_plain_ones(tmp_path):
    names = ["a.depth.png", "a.jpg", "a.mask.png", "a.alt.txt", "a.txt", "b.image.png"]
    tar = write_tar(tmp_path / "a.tar", [(name, name.encode()) for name in names])
    members = [members for _, members in records(tar.read_bytes())]
    further = {"depth.png": b"a.depth.png", "mask.png": b"a.mask.png"}
    assert members == [{"jpg": b"a.jpg", "txt": b"a.txt", **further}, {"png": b"b.image.png"}]
