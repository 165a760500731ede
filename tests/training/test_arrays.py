"""Tables, arrays and other programs' latents, from a file to samples and scores."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import cafm
from cafm.cli import main
from cafm.data.npy import array_bytes
from cafm.evaluation.stored import open_samples
from cafm.training.data import Data
from tests.data.helpers import encoded, everything, pack, shards, write_files, write_tar
from tests.helpers import CPU, FIXTURES, SHORT, SHORT_CAFM, assert_identical, experiment_for, final_state

HEADER = ["=cmd|' /C calc'!A0", "kind", "$tiny^$ é", "count", "fixed"]
RANDOM = np.random.default_rng(0)
KINDS = (RANDOM.random(300) < 0.3).astype(int)
VALUES = np.stack(
    [
        5000 + 600 * KINDS + RANDOM.normal(0, 100, 300),
        RANDOM.normal(0.02, 0.001, 300),
        RANDOM.poisson(30, 300),
        np.full(300, 1234567.89),
    ],
    axis=1,
)
TINY_ARRAYS = [
    "ArrayTransformer.depth=1",
    "ArrayTransformer.width=16",
    "Heun.steps=2",
    "Evaluation.samples=20",
]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*words):
    return main(list(map(str, words)))


def train(file, out, *settings):
    return run("train", f"--gin={file}", f"--out={out}", *(f"--set={text}" for text in settings))


def write_table(path, values=VALUES, order=range(5)):
    rows = [[x[0], ["@red", "white"][kind], *x[1:]] for x, kind in zip(values, KINDS, strict=True)]
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([row[place] for place in order] for row in [HEADER, *rows])
    return path


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """A folder with an unscaled table, its shards, and a run of FM."""
    root = tmp_path_factory.mktemp("table")
    assert pack(write_table(root / "table.csv"), root / "shards", "--label-column=kind") == 0
    settings = [f"DATA={root}/shards", f"REFERENCE={root}/table.csv", "Evaluation.samples=300"]
    small = ["STEPS=600", "BATCH=64", "MLP.width=32", "Execution.previews=50"]
    assert train("gin/small/table/fm.gin", root / "fm", *settings, *small) == 0
    return root


def test_a_table_comes_back_in_its_own_units_with_its_header(table):
    assert run("sample", table / "fm", "--out=drawn", "--count=400") == 0
    with Path("drawn/samples.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["'" + HEADER[0], *HEADER[1:]] and {row[1] for row in rows} == {"'@red", "white"}
    assert all(row[3].isdecimal() and row[4] == "1234567.89" for row in rows)
    x = np.array([[row[0], *row[2:4]] for row in rows], float)
    kinds = np.array([row[1] == "white" for row in rows])
    assert kinds.mean() == pytest.approx(KINDS.mean(), abs=0.01)
    for kind in (0, 1):
        real = VALUES[kind == KINDS, :3]
        assert (np.abs(x[kinds == kind].mean(0) - real.mean(0)) < 0.3 * real.std(0)).all()
        assert x[kinds == kind].std(0) == pytest.approx(real.std(0), rel=0.25)
    assert Path("drawn/grid.png").exists() and list((table / "fm/samples").glob("step-*.png"))
    assert pack("drawn/samples.csv", "again", "--label-column=kind") == 0
    assert shards("again").info.arrays.columns == shards(table / "shards").info.arrays.columns


def test_a_model_and_its_samples_score_alike_against_any_form_of_the_table(table, capsys):
    assert run("sample", table / "fm", "--out=drawn", "--count=300") == 0
    expected = json.loads((table / "fm/scores.json").read_text())["values"]
    assert expected["fd"] < 0.1
    for reference in (table / "shards", write_table("reordered.csv", order=[4, 3, 2, 1, 0])):
        capsys.readouterr()
        assert run("evaluate", "drawn", "--reference", reference, "--json") == 0
        assert json.loads(capsys.readouterr().out)["values"] == pytest.approx(expected, rel=1e-3)
    assert run("evaluate", table / "fm", "--reference", write_table("short.csv", order=[0, 1, 2, 4])) == 2
    assert "has no column 'count'" in capsys.readouterr().err


def test_rows_can_be_drawn_for_the_datas_classes_and_a_cut_table_is_noticed(table, capsys):
    command = ["sample", table / "fm", "--out=drawn", "--conditions", table / "table.csv"]
    assert run(*command) == 0 and run(*command) == 0
    assert json.loads(Path("drawn/sampling.json").read_text())["labels"] == KINDS.tolist()
    Path("drawn/samples.csv").write_bytes(Path("drawn/samples.csv").read_bytes()[:-3])
    assert run(*command) == 2 and "is damaged" in capsys.readouterr().err


def test_post_training_keeps_the_statistics_of_its_start_and_resumes_exactly(table, capsys):
    assert pack(write_table("other.csv", VALUES * 1.1), "other", "--label-column=kind") == 0
    settings = [*SHORT_CAFM, f"INIT={table}/fm", "MLP.width=32"]
    assert train("gin/small/table/cafm.gin", "whole", *settings, "DATA=other") == 0
    ours, theirs = cafm.load("whole").arrays, cafm.load(table / "fm").arrays
    assert ours.std == theirs.std and ours.mean == (*theirs.mean[:3], VALUES[0, 3] * 1.1)  # a new constant
    assert train("gin/small/table/cafm.gin", "parts", *settings, "DATA=other", "STEPS=6") == 0
    assert train("parts/config.gin", "parts", "STEPS=9") == 0
    assert train("gin/small/table/cafm.gin", "parts", *settings, "DATA=other") == 0
    assert_identical(final_state(Path("whole")), final_state(Path("parts")))
    assert pack(write_table("swapped.csv", order=[2, 1, 0, 3, 4]), "swapped", "--label-column=kind") == 0
    assert train("gin/small/table/cafm.gin", "no", *settings, "DATA=swapped") == 2
    assert "The model has the columns" in capsys.readouterr().err


DOSED = """
import cafm
from cafm.components.conditioners import Labels

@cafm.register("conditioner")
class Dosed(Labels):
    def __init__(self, fields, classes=0, class_names=()):
        super().__init__(classes, class_names)
        self.fields = fields
"""


def test_a_column_can_be_a_field_that_samples_are_drawn_for(table, capsys):
    Path("dosed.py").write_text(DOSED)
    Path("dosed.gin").write_text("import dosed\ninclude 'gin/small/table/fm.gin'\nData.conditioner = @Dosed")
    assert pack(table / "table.csv", "shards", "--label-column=kind", "--fields=count") == 0
    settings = [
        "DATA=shards",
        "Shards.fields=['count']",
        f"REFERENCE={table}/table.csv",
        "Evaluation.samples=9",
    ]
    assert train("dosed.gin", "run", "STEPS=2", "MLP.width=8", "Execution.previews=9", *settings) == 0
    assert run("sample", "run", "--out=drawn", "--field", "count=[5, 7.5]") == 2
    assert "Give --class" in capsys.readouterr().err
    assert run("sample", "run", "--out=drawn", "--field", "count=[5, 7.5]", "--class", "white") == 0
    rows = list(csv.DictReader(Path("drawn/samples.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert [(row["kind"], row["count"]) for row in rows] == [("white", "5.0"), ("white", "7.5")]


def vector_shards(path, x):
    """Vectors without statistics, as cafm 0.1.0 and other programs store them."""
    return write_tar(
        Path(path), [(f"{n}.npy", array_bytes(row)) for n, row in enumerate(x.astype("float32"))]
    )


def test_stored_vectors_and_their_runs_keep_their_meaning(capsys):
    x = RANDOM.normal(size=(50, 3))
    assert train("gin/small/fm.gin", "old", *SHORT, f"DATA={vector_shards('old.tar', x)}") == 0
    assert cafm.load("old").arrays is None
    np.save("x.npy", 100 * x)
    assert pack("x.npy", "new") == 0
    assert experiment_for("gin/small/fm.gin", "DATA=new").data.arrays.std == pytest.approx(100 * x.std(0))
    assert train("gin/small/cafm.gin", "post", *SHORT_CAFM, "DATA=new", "INIT=old") == 0
    assert cafm.load("post").arrays is None and "far larger or smaller" in capsys.readouterr().err


def test_unscaled_vectors_without_statistics_are_measured():
    data = experiment_for("gin/small/fm.gin", f"DATA={vector_shards('a.tar', VALUES[:, :3])}").data
    x = data.encode(everything("a.tar"), CPU)
    assert x.mean(0).abs().max() < 1e-3 and x.std(0).tolist() == pytest.approx([1] * 3, abs=0.01)


def test_samples_of_version_3_open():
    samples = open_samples(FIXTURES / "samples-v3", None, None, 0)
    assert samples.arrays.columns == ("a", "b") and samples.labels.tolist() == [0, 1, 0]


@pytest.mark.parametrize("shape", [(21, 2), (1, 6, 6), (5, 6, 7, 3)], ids=["signal", "field", "clip"])
def test_arrays_go_through_fm_and_cafm_to_samples_and_scores(shape):
    x = RANDOM.normal(300, 5, (20, *shape)).astype("float32")
    write_files(Path("in"), {f"{'ab'[n % 2]}/{n}.npy": array_bytes(sample) for n, sample in enumerate(x)})
    assert pack("in", "shards", "--raw") == 0
    shared = [*TINY_ARRAYS, "DATA=shards", "REFERENCE=in"]
    assert train("gin/small/arrays/fm.gin", "fm", *SHORT, *shared) == 0
    assert train("gin/small/arrays/cafm.gin", "cafm", *SHORT_CAFM, *shared, "INIT=fm") == 0
    assert run("sample", "cafm", "--out=drawn", "--count=20") == 0
    drawn = np.load("drawn/samples.npz")["arr_0"]
    assert (
        drawn.shape == x.shape
        and drawn.mean() == pytest.approx(300, abs=3)
        and Path("drawn/grid.png").exists()
    )
    scores = cafm.make("Evaluation", reference="in").score_data("drawn")
    assert scores.values == pytest.approx(
        json.loads(Path("cafm/scores.json").read_text())["values"], rel=1e-3
    )


@pytest.mark.parametrize("axis", [0, 2, "none"])
def test_decoding_undoes_standardising(axis):
    x = torch.randn(9, 2, 3, 2) * 40 + 7
    mean, std = ([7], [40]) if axis == "none" else ([1, 100], [0.5, 30])
    codec = cafm.make("Standardized", mean=mean, std=std, axis=axis)
    encoded = codec.encode(codec.compress(x))
    assert encoded.shape[1:] == codec.shape((2, 3, 2)) and torch.allclose(codec.decode(encoded), x, atol=1e-4)


@pytest.mark.parametrize("shape", [(5,), (2, 21), (3, 5, 6, 7)])
def test_patches_are_joined_as_they_were_cut(shape):
    network, x = cafm.make("ArrayTransformer", shape=shape, patch=2, width=8, depth=1), torch.randn(2, *shape)
    assert network._unpatchify(network._patchify(x)).equal(x)


@pytest.mark.parametrize("name", ["images.npz", "images.npy", "floats.npz", "table.csv", "tabled"])
def test_whatever_can_be_packed_is_the_same_as_a_reference(name):
    x, y = RANDOM.integers(256, size=(6, 8, 8), dtype="uint8"), np.arange(6) % 2
    np.savez("images.npz", images=x, labels=y)
    np.save("images.npy", x / 127.5 - 1)
    np.save("labels.npy", y)
    np.savez("floats.npz", x[:, None] / 255, y)
    write_files(Path("tabled"), {f"{n}.png": encoded(Image.fromarray(x[n])) for n in range(6)})
    Path("tabled/labels.csv").write_text("file,label\n" + "".join(f"{n}.png,{y[n]}\n" for n in range(6)))
    samples = open_samples("tabled/labels.csv" if name == "table.csv" else name, 8, 1, 0)
    found = samples.subset(6, lambda x: x)
    assert np.array_equal(found.x[:, 0], x) and found.labels.tolist() == y.tolist()


def declared(tiny_vae, stored, form, **settings):
    source = shards(vector_shards(f"{form}.tar", stored.numpy()), latents=form, **settings)
    return Data(
        source, cafm.make("VAE", model=str(tiny_vae), scale=0.2, shift=1.0), type(cafm.make("Labels")), 4
    )


def test_each_form_of_latents_gives_the_scaled_latents(tiny_vae):
    torch.manual_seed(0)
    scaled = torch.randn(16, 4, 8, 8)
    mean, std = scaled / 0.2 + 1, torch.full_like(scaled, 0.5)
    forms = {
        "scaled": (scaled[:, None], 0),
        "unscaled": (mean, 0),
        "mean_std": (torch.cat([mean, std], 1), 0.1),
        "mean_logvar": (torch.cat([mean, 2 * std.log()], 1), 0.1),
    }
    for form, (stored, spread) in forms.items():
        data = declared(tiny_vae, stored, form)
        error = data.encode(next(data.source.once()), CPU) - scaled
        assert error.square().mean().sqrt().item() == pytest.approx(spread, abs=0.005)
        assert data.round_trip(next(data.source.once(1))).shape[1:] == data.info.shape
    for stored, form, message in [
        (scaled, "unscaled", "latents='scaled'"),
        (mean, "scaled", "latents='unscaled'"),
        (forms["mean_logvar"][0], "mean_std", "latents='mean_logvar'"),
        (forms["mean_std"][0], "mean_logvar", "latents='mean_std'"),
        (scaled, "mean_std", r"\(8, h, w\)"),
        (scaled, None, "set Shards.latents"),
    ]:
        with pytest.raises(cafm.UsageError, match=message):
            declared(tiny_vae, stored, form)
    with pytest.raises(cafm.UsageError, match="size is 256"):
        declared(tiny_vae, scaled, "scaled", size=256)


def test_packed_latents_train_a_sit_and_decode(tiny_vae):
    np.save("latents.npy", RANDOM.normal(size=(8, 4, 4, 4)).astype("float16"))
    assert pack("latents.npy", "shards", "--raw") == 0
    sit = ["Run.network=@SiT", "SiT.depth=1", "SiT.width=8", "SiT.heads=2", "Execution.previews=2"]
    vae = ["Data.codec=@VAE()", f"VAE.model={tiny_vae}", "Shards.latents='scaled'"]
    assert train("gin/small/fm.gin", "run", "STEPS=2", "BATCH=4", "DATA=shards", *sit, *vae) == 0
    assert run("sample", "run", "--out=drawn", "--count=2", "--steps=2") == 0
    assert len(list(Path("drawn/images").glob("*.png"))) == 2
