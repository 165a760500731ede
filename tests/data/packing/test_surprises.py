"""Sources that could be taken for something else."""

from tests.data.helpers import everything, numbered_png, numbers_in, pack, write_files

PICTURES = {f"{name}/{number}.png": numbered_png(number) for number, name in enumerate("aabb")}


def test_pictures_beside_packed_shards_are_not_packed_in_their_place(tmp_path):
    assert pack(write_files(tmp_path / "images", PICTURES), tmp_path / "first", "--size=8") == 0
    write_files(tmp_path / "first", {"previews/grid.png": numbered_png(9)})
    assert pack(tmp_path / "first", tmp_path / "second", "--size=8") == 0
    assert sorted(numbers_in(everything(tmp_path / "second"))) == [0, 1, 2, 3]


def test_an_unrelated_table_can_be_skipped_and_a_picture_needs_no_extension(tmp_path):
    extras = {
        "metadata.csv": "photographer,licence\nx,y\n",
        "a/download": numbered_png(4),
        "a/LICENSE": "text",
    }
    source = write_files(tmp_path / "images", PICTURES | extras)
    assert pack(source, tmp_path / "refused", "--size=8") == 2
    assert pack(source, tmp_path / "out", "--size=8", "--table=none") == 0
    assert sorted(numbers_in(everything(tmp_path / "out"))) == [0, 1, 2, 3, 4]


def test_a_picture_without_an_extension_does_not_take_its_folders_caption(tmp_path):
    files = {"set.v1/download": numbered_png(0), "set.txt": "notes", "set.v1/1.png": numbered_png(1)}
    write_files(tmp_path, files | {"set.v1/1.txt": "one"})
    assert pack(tmp_path / "set.v1", tmp_path / "out", "--size=8") == 0
    assert sorted(everything(tmp_path / "out")["text"]) == ["", "one"]


def test_dated_splits_are_no_classes(tmp_path, capsys):
    source = write_files(
        tmp_path / "coco", {f"{split}2017/0.png": numbered_png(0) for split in ("train", "val")}
    )
    assert pack(source, tmp_path / "out", "--size=8") == 2
    assert "holds splits" in capsys.readouterr().err
