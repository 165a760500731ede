"""Parquet files of images, as the Hub has them."""

import json
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cafm.data.packing import parquet
from tests.data.helpers import everything, numbered_png, numbers_in, pack, shards, write_files, write_shards

FIXTURE = Path(__file__).parents[2] / "fixtures" / "datasets.parquet"  # written by the datasets library, 5.2


def stored(numbers):
    return [{"bytes": numbered_png(n), "path": f"{n}.png"} for n in numbers]


def write(path, class_names=(), **columns):
    features = {name: {"_type": "ClassLabel", "names": names} for name, names in dict(class_names).items()}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns).replace_schema_metadata(metadata), path, row_group_size=3)
    return path


def rows(folder, *names):
    batch = everything(folder, captions="text" in names)
    columns = [list(batch[name]) if name == "text" else batch[name].tolist() for name in names]
    return sorted(zip(numbers_in(batch), *columns, strict=True))


def test_a_file_of_the_datasets_library_keeps_its_labels_names_and_captions(tmp_path):
    assert pack(FIXTURE, tmp_path / "out", "--size=8") == 0
    assert rows(tmp_path / "out", "label", "text") == [(n, [2, 0][n % 2], f"number {n}") for n in range(4)]
    info = shards(tmp_path / "out").info
    assert (info.class_names, info.empty_classes) == (("odd", "unused", "even"), (1,))
    assert pack(FIXTURE, tmp_path / "out", "--size=8") == 0


def test_folders_patterns_and_stores_give_one_pack(store, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "BATCH_ROWS", 2)
    for n in range(2):
        write(tmp_path / f"set/data/train-{n:05}-of-00002.parquet", img=stored(range(5 * n, 5 * n + 5)))
    write_files(tmp_path / "set", {"README.md": "#", "teaser.png": numbered_png(99)})
    address, digests = store.upload(tmp_path / "set"), set()
    sources = [tmp_path / "set", tmp_path / "set/data/*.parquet", address, f"{address}/data/train-*.parquet"]
    for n, source in enumerate([*sources, f"{address}/data/train-{{00000..00001}}-of-00002.parquet"]):
        assert pack(source, tmp_path / str(n), "--size=8") == 0
        digests.add(shards(tmp_path / str(n)).info.digest)
    assert len(digests) == 1 and rows(tmp_path / "0") == [(n,) for n in range(10)]


def test_the_column_image_outranks_one_that_is_named_after_a_format(tmp_path):
    assert (
        pack(write(tmp_path / "a.parquet", png=stored([7]), image=stored([1])), tmp_path / "out", "--size=8")
        == 0
    )
    assert rows(tmp_path / "out") == [(1,)]


def test_columns_are_chosen_by_name_or_on_request(tmp_path, capsys):
    names = {"fine": list("abc"), "coarse": list("xy")}
    columns = {"photo": [numbered_png(n) for n in range(3)], "sketch": stored([7, 8, 9]), "id": [1, 2, 3]}
    file = write(tmp_path / "a.parquet", names, fine=[0, 1, 2], coarse=[1, 1, 0], note=list("pqr"), **columns)
    for options, message in (
        ([], "several image columns: photo, sketch. Choose with --image-column"),
        (["--image-column=photo"], "several label columns: fine, coarse"),
        (["--image-column=phot"], "has no column phot, which --image-column names, but: fine"),
        (["--image-column=id"], "no column of image files named id"),
        (["--image-column=photo", "--label-column=sketch"], "no single number or name"),
        (["--image-column=photo", "--classes=none", "--caption-column=id"], "is no text"),
    ):
        assert pack(file, tmp_path / "out", "--size=8", *options) == 2
        assert message in capsys.readouterr().err
    chosen = ["--label-column=coarse", "--caption-column=note", "--fields", "sketch", "id"]
    assert pack(file, tmp_path / "out", "--size=8", *chosen) == 0
    assert rows(tmp_path / "out", "label", "text") == [(0, 1, "p"), (1, 1, "q"), (2, 0, "r")]
    batch = everything(tmp_path / "out", fields=["sketch", "id"])
    assert batch["sketch"][:, 0, 0, 0].tolist() == [n + 7 for n in numbers_in(batch)]
    assert batch["id"].flatten().tolist() == [n + 1 for n in numbers_in(batch)]


def test_odd_rows_are_listed_and_lists_of_captions_give_a_sample_each(tmp_path):
    (tmp_path / "private.png").write_bytes(numbered_png(50))
    images = [
        *stored(range(5)),
        None,
        {"bytes": None, "path": str(tmp_path / "private.png")},
        {"bytes": b"no"},
    ]
    captions = [["a", "b"], [], None, *[["c"]] * 5]
    labels = [0, 1, 0, -1, 2, 0, 0, 0]
    file = write(tmp_path / "a.parquet", {"label": ["x", "y"]}, image=images, label=labels, caption=captions)
    assert pack(file, tmp_path / "out", "--size=8") == 0
    assert rows(tmp_path / "out", "label", "text") == [(0, 0, "a"), (0, 0, "b"), (1, 1, ""), (2, 0, "")]
    listed = (tmp_path / "out" / "unreadable.txt").read_text().splitlines()
    causes = ["no class", "none of the 2 classes", "is missing", "only named", "row 7"]
    assert all(cause in line for cause, line in zip(causes, listed, strict=True))


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        ([-1, -1], ()),
        (["dog", "cat"], ("cat", "dog")),
        (pa.array(["b", "a"]).dictionary_encode(), ("a", "b")),
    ],
)
def test_labels_without_names_in_the_schema(tmp_path, labels, names):
    assert (
        pack(write(tmp_path / "a.parquet", image=stored([0, 1]), label=labels), tmp_path / "out", "--size=8")
        == 0
    )
    assert shards(tmp_path / "out").info.class_names == names


def test_mistakes_are_short_messages(tmp_path, capsys, monkeypatch):
    def refusal(source):
        assert pack(tmp_path / source, tmp_path / "out", "--size=8") == 2
        return capsys.readouterr().err.splitlines()[-1]

    for split, names in (("train", ["a"]), ("test", ["b"])):
        file = write(
            tmp_path / f"set/{split}-00000-of-00001.parquet", {"label": names}, image=stored([0]), label=[0]
        )
    assert "several splits or parts: test-*.parquet, train-*.parquet" in refusal("set")
    assert "has other columns or class names" in refusal("set/*.parquet")
    assert "no Parquet files at" in refusal("set/val*.parquet")
    write(tmp_path / "urls.parquet", url=["a"], width=[1])
    assert "no column of image files. Its columns are: url (string), width (int64)" in refusal("urls.parquet")
    write_files(
        tmp_path, {"cut.parquet": file.read_bytes()[:-9], "lfs.parquet": "version https://git-lfs.x/v1"}
    )
    assert "cut, damaged or no Parquet file" in refusal("cut.parquet")
    assert "only a pointer of Git LFS" in refusal("lfs.parquet")
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    assert "pyarrow" in refusal("urls.parquet")


def test_parquet_files_that_describe_shards_or_pictures_are_not_the_data(tmp_path):
    write(write_shards(tmp_path / "a", [3]) / "000.parquet", url=["a"])
    write(write_files(tmp_path / "b", {"0.png": numbered_png(0)}) / "notes.parquet", url=["a"])
    for name, count in (("a", 3), ("b", 1)):
        assert pack(tmp_path / name, tmp_path / f"{name}-out", "--size=8") == 0
        assert shards(tmp_path / f"{name}-out").info.count == count


def test_memory_does_not_grow_with_a_row_group(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "BATCH_BYTES", 1 << 20)
    random, peaks = np.random.default_rng(0), []
    table = pa.table({"image": [random.bytes(1 << 14) for _ in range(2000)]})  # 33 MB
    pq.write_table(table, tmp_path / "a.parquet", write_batch_size=16)
    del table
    before = pa.total_allocated_bytes()
    reader = parquet.ParquetReader(
        [str(tmp_path / "a.parquet")], tmp_path, parquet.Options(), parquet.FieldFinder((), tmp_path)
    )
    peaks = [pa.total_allocated_bytes() - before for _ in reader.items()]
    assert len(peaks) == 2000 and max(peaks) < 12e6
