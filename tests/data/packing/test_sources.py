import gzip
import json
import unicodedata

import numpy as np
import pytest
from PIL import Image

from cafm import UsageError
from cafm.data.packing.classes import number_classes
from tests.data.helpers import (
    encoded,
    everything,
    numbered_png,
    numbers_in,
    pack,
    shards,
    write_files,
    write_tar,
)

PIXELS = np.arange(6, dtype=np.uint8).repeat(16).reshape(6, 4, 4) * 51
LABELS = np.array([0, 1, 2, 0, 1, 2])


@pytest.fixture
def packed(tmp_path):
    """Packs files, of which numbers stand for images, and gives {image: (class, its name, caption)}."""

    def run(files, *options, source=""):
        write_files(
            tmp_path / "in", {k: numbered_png(v) if isinstance(v, int) else v for k, v in files.items()}
        )
        if pack(tmp_path / "in" / source, tmp_path / "out", "--size=4", *options):
            return None
        names = shards(tmp_path / "out").info.class_names
        captioned = json.loads((tmp_path / "out/manifest.json").read_text())["captions"]
        batch = everything(tmp_path / "out", captions=captioned, channels=3)
        labels = batch["label"].tolist() if names else [None] * len(batch)
        texts = batch["text"] if captioned else [None] * len(batch)
        rows = zip(numbers_in(batch), labels, texts, strict=True)
        return {n: (label, names[label] if names else None, text) for n, label, text in rows}

    return run


def test_a_messy_folder(packed, tmp_path, capsys):
    cafe = unicodedata.normalize("NFD", "café")
    files = {
        f"all/{cafe}/a.v1.JPG": 1,
        f"all/{cafe}/a.v2.jpeg": 2,
        f"all/{cafe}/a.v2.txt": "\ufeff zwei \r\n",
    }
    files |= {"all/big dogs/2020/summer/#1?.Png": 3, "all/big dogs/2020/summer/#1?.Png.txt": "three"}
    files |= {"all/big dogs/._x.png": b"", "all/.git/a.png": 9, "__MACOSX/all/a.png": 9, "all/Thumbs.db": b""}
    files |= {"all/big dogs/cut.png": numbered_png(4)[:40], "all/big dogs/b.heic": b"", "all/loose.png": 5}
    files |= {"all/empty/notes.pdf": b""}
    (tmp_path / "in/all/big dogs").mkdir(parents=True)
    (tmp_path / "in/all/big dogs/loop").symlink_to("..")
    (tmp_path / "in/all/big dogs/gone.jpg").symlink_to("nowhere")
    assert packed(files) == {1: (1, "café", ""), 2: (1, "café", "zwei"), 3: (0, "big dogs", "three")}
    listed = [line.partition(":")[0] for line in (tmp_path / "out/unreadable.txt").read_text().splitlines()]
    assert listed == ["all/big dogs/b.heic", "all/big dogs/cut.png", "all/big dogs/gone.jpg", "all/loose.png"]
    output = capsys.readouterr()
    assert "Left out 4" in output.out and "1 .pdf" in output.err


@pytest.mark.parametrize(
    ("folders", "options", "expected"),
    [
        (["n01440764", "n02084071x", "B"], [], [1, 2, 0]),
        (["n15075141", "n01440764", "n02099601"], [], [999, 0, 207]),
        (["n15075141", "n01440764", "n02099601"], ["--classes=sorted"], [2, 0, 1]),
        (["10", "9", "100"], [], [1, 0, 2]),
        (["train/b", "train/a", "val/b"], ["--class-depth=2"], [1, 0, 1]),
        (["a", "b", "c"], ["--classes=none"], [None] * 3),
        ([".", ".", "."], [], [None] * 3),
    ],
)
def test_class_numbers(packed, folders, options, expected):
    result = packed({f"{folder}/{n}.png": n for n, folder in enumerate(folders)}, *options)
    assert [result[n][0] for n in range(3)] == expected


def test_a_list_fixes_the_order_of_classes(packed, tmp_path):
    (tmp_path / "names").write_text("b\nc\na\n")
    result = packed({"a/1.png": 1, "b/2.png": 2}, "--classes", tmp_path / "names")
    assert result == {1: (2, "a", None), 2: (0, "b", None)}


def test_splits_are_not_taken_for_classes(packed, capsys):
    assert packed({"train/a/1.png": 1, "val/a/2.png": 2}) is None
    assert "holds splits" in capsys.readouterr().err


def test_imagenets_own_tars(packed, tmp_path):
    write_tar(tmp_path / "in/n02099601.tar", [("n02099601_1.JPEG", numbered_png(1))])
    assert packed({}) == {1: (207, "n02099601", None)}


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("metadata.csv", 'file_name,caption,label\nd/1.png,"a, b",x\n2.png,NA,y\n'),
        (
            "labels.csv",
            "\ufeffMy set\r\n\r\nClass;File Name;Text\r\nx;d\\1.png;a, b\r\n;;\r\ny;./2.png;NA\r\n",
        ),
        ("captions.tsv", "image\tprompt\tlabel\nd/1.png\ta, b\tx\n2.png\tNA\ty"),
        (
            "metadata.jsonl",
            '{"file":"d/1.png","text":"a, b","label":"x"}\n\n{"file":"2.png","text":"NA","label":"y"}',
        ),
    ],
)
def test_tables(packed, name, table):
    assert packed({"d/1.png": 1, "2.png": 2, name: table}) == {1: (0, "x", "a, b"), 2: (1, "y", "NA")}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("file,text\n1.png,a, b\n", "line 2, has more cells"),
        ('file,text\n1.png,"a\n', "quotes"),
        ("1.png,a\n", "no header"),
        ("x,y\n1,2\n", "no image column"),
        ("file,label\n1.png,2\n1.png,10.0\n1.png,n/a\n", "'n/a' is no class number"),
        ("file,notes\n1.png,a\n", "no captions or labels"),
        ("file,text\n../1.png,a\n", "lies outside"),
        ("file,text\n1.png,é\n".encode("cp1252"), "not UTF-8"),
    ],
)
def test_unclear_tables_are_refused(packed, capsys, table, message):
    assert packed({"1.png": 1, "t.csv": table}, source="t.csv") is None
    assert message in capsys.readouterr().err


def idx(array):
    return gzip.compress(
        bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
    )


@pytest.mark.parametrize("form", ["idx", "npz", "npy", "unit", "signed", "last", "first", "fortran"])
def test_arrays(tmp_path, form):
    colour = PIXELS[..., None].repeat(3, -1)
    forms = {"unit": PIXELS / 255, "signed": PIXELS / 127.5 - 1, "fortran": np.asfortranarray(PIXELS)}
    forms |= {"last": colour, "first": colour.transpose(0, 3, 1, 2)}
    np.save(tmp_path / "images.npy", forms.get(form, PIXELS))
    np.save(tmp_path / "labels.npy", LABELS)
    np.savez_compressed(tmp_path / "a.npz", x=PIXELS, y=np.eye(3)[LABELS])
    files = {
        "train-images-idx3-ubyte.gz": idx(PIXELS),
        "train-labels-idx1-ubyte.gz": idx(LABELS.astype("u1")),
    }
    source = {"idx": write_files(tmp_path / "idx", files), "npz": tmp_path / "a.npz"}
    assert pack(source.get(form, tmp_path / "images.npy"), tmp_path / "out") == 0
    batch = everything(tmp_path / "out")
    batch = batch[batch["x"][:, 0, 0, 0].argsort()]
    assert batch["x"].shape[1] == (3 if form in ("last", "first") else 1)
    assert np.array_equal(batch["x"][:, 0], PIXELS) and np.array_equal(batch["label"], LABELS)


def test_vectors_keep_their_values(tmp_path):
    np.save(tmp_path / "points.npy", np.array([[0.5, -3.0], [7.0, 1.0]]))
    assert pack(tmp_path / "points.npy", tmp_path / "out") == 0
    assert sorted(everything(tmp_path / "out")["x"].tolist()) == [[0.5, -3.0], [7.0, 1.0]]


def test_bad_arrays_are_refused(tmp_path, capsys):
    np.save(tmp_path / "objects.npy", np.array([{}]))
    np.savez(tmp_path / "short.npz", x=PIXELS, y=LABELS[:5])
    (tmp_path / "cut-idx3-ubyte").write_bytes(gzip.decompress(idx(PIXELS))[:-1])
    for name, message in [
        ("objects.npy", "plain array"),
        ("short.npz", "5 labels"),
        ("cut-idx3-ubyte", "cut,"),
    ]:
        assert pack(tmp_path / name, tmp_path / "out") == 2 and message in capsys.readouterr().err


def listed(tmp_path):
    return [line.partition(": ")[0] for line in (tmp_path / "out/skipped.txt").read_text().splitlines()]


def test_tables_in_subfolders_describe_their_own_images(packed, tmp_path):
    files = {"train/a/1.png": 1, "train/a/metadata.jsonl": '{"file_name": "1.png", "text": "one"}'}
    files |= {"train/b/1.png": 2, "train/b/Metadata.csv": "file_name,text\n1.png,two", "train/b/9.png": 9}
    assert packed(files | {"train/c/3.png": 3}) == {1: (0, "a", "one"), 2: (1, "b", "two"), 3: (2, "c", "")}
    assert listed(tmp_path) == ["train/b/9.png"]


def test_a_table_of_labels_keeps_the_captions_beside_the_images(packed):
    files = {"labels.csv": "file,label\n1.png,0\n2.png,1.0\n```", "1.png": 1, "2.png": 2}
    files |= {"1.txt": unicodedata.normalize("NFD", "un\u00a0café"), "2.caption": "two"}
    assert packed(files) == {1: (0, "0", "un café"), 2: (1, "1", "two")}


def test_a_table_that_cannot_be_read_is_not_ignored(packed, capsys):
    assert packed({"train/1.png": 1, "train/metadata.parquet": b""}) is None
    assert "metadata.parquet cannot be read" in capsys.readouterr().err


def test_every_file_is_packed_or_listed(packed, tmp_path, capsys):
    frames = [Image.new("RGB", (4, 4), (n, 0, 0)) for n in (2, 3)]
    files = {
        "1.png": 1,
        "1.txt": "one",
        "2.tif": encoded(frames[0], "TIFF", save_all=True, append_images=frames),
    }
    others = {".hidden.png": 4, "1.json": "{}", "clip.mp4": b"", "texts/1.txt": "lost"}
    assert packed(files | others) == {1: (None, None, "one"), 2: (None, None, "")}
    assert listed(tmp_path) == sorted([*others, "2.tif"])
    assert "Passed over 5 files" in capsys.readouterr().out


def test_arrays_and_files_beside_the_packed_ones_are_listed(tmp_path):
    (tmp_path / "in").mkdir()
    np.savez(tmp_path / "in/train-images.npz", x_train=PIXELS, y_train=LABELS, x_test=PIXELS)
    np.save(tmp_path / "in/t10k-images.npy", PIXELS)
    assert pack(tmp_path / "in", tmp_path / "out") == 0
    assert listed(tmp_path) == ["t10k-images.npy", "train-images.npz"]
    assert "x_test.npy" in (tmp_path / "out/skipped.txt").read_text()


@pytest.mark.parametrize("label", ["DOG", "dog.", "ｄｏｇ", "N/A"])
def test_a_slip_in_a_label_does_not_make_a_class_unasked(packed, capsys, label):
    files = {"1.png": 1, "2.png": 2, "labels.csv": f"file,label\n1.png,dog\n2.png,{label}"}
    assert packed(files) is None and repr(label) in capsys.readouterr().err
    assert {name for _, name, _ in packed(files, "--classes=sorted").values()} == {"dog", label}


@pytest.mark.parametrize("text", ["cat\ndog", "\ufeffcat \r\n\r\ndog\r\n", "0 cat\n1: dog"])
def test_a_list_names_numbers(tmp_path, text):
    file = write_files(tmp_path, {"names": text}) / "names"
    assert number_classes(["1", "0"], str(file), numbered=True) == (["cat", "dog"], {"0": 0, "1": 1})


@pytest.mark.parametrize(
    ("text", "labels", "message"),
    [
        ("\n", "01", "is empty"),
        ("Name\ncat\ndog", "01", "heading"),
        ('[\n"cat",\n"dog"\n]', "01", "one name a line"),
        ("1 cat\n2 dog", "01", "not as 0, 1, 2"),
        ("a\nb\na", "ab", "more than once"),
    ],
)
def test_unclear_lists_of_classes_are_refused(tmp_path, text, labels, message):
    with pytest.raises(UsageError, match=message):
        number_classes(list(labels), str(write_files(tmp_path, {"names": text}) / "names"), numbered=True)


def test_classes_without_images_are_known(packed, tmp_path):
    assert packed({"1.png": 1, "2.png": 2, "labels.csv": "file,label\n1.png,1\n2.png,3"})
    assert shards(tmp_path / "out").info.empty_classes == (0, 2)
    (tmp_path / "out/manifest.json").unlink()
    assert shards(tmp_path / "out", classes=5).info.empty_classes == (0, 2, 4)
