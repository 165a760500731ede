"""Post-training a table's model on another table with the same columns."""

from pathlib import Path

import numpy as np
import pytest

import cafm
from cafm.cli import main
from cafm.utils.errors import UsageError
from tests.data.helpers import pack
from tests.helpers import SHORT, assert_identical, experiment_for, final_state

FM = "gin/small/table/fm.gin"
RANDOM = np.random.default_rng(0)


def packed(folder, label, kinds, grams, dose, site):
    rows = np.stack(np.broadcast_arrays(kinds, grams, dose, site), axis=1)
    np.savetxt(f"{folder}.csv", rows, delimiter=",", header=f"{label},grams,dose,site", comments="")
    assert pack(f"{folder}.csv", folder) == 0
    return f"DATA={folder}"


def train(out, *settings, options=(f"--gin={FM}",)):
    return main(["train", *options, f"--out={out}", *(f"--set={text}" for text in [*SHORT, *settings])])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A run on a table with whole doses and one site, beside tables that have neither."""
    root, rows = tmp_path_factory.mktemp("tables"), np.arange(40)
    grams, dose, site = RANDOM.normal([[150], [1], [50]], [[20], [0.3], [9]], (3, 40))
    packed(root / "near", "class", rows < 10, grams, dose, site)
    packed(root / "far", "class", rows < 10, 1000 * grams, dose, site)
    packed(root / "tiny", "class", rows < 10, grams / 1000, dose, site)
    assert train(root / "fm", packed(root / "old", "label", rows % 2, grams, rows % 3, 5), "MLP.width=8") == 0
    return root


@pytest.mark.parametrize("file", [FM, "gin/auto.gin"])
def test_only_the_statistics_come_from_init(root, file):
    data = experiment_for(file, f"INIT={root}/fm", f"DATA={root}/near").data
    old, new, arrays = cafm.load(root / "fm").arrays, data.info.arrays, data.arrays
    assert arrays.mean == (*old.mean[:2], new.mean[2]) and arrays.std == (*old.std[:2], new.std[2])
    assert (arrays.whole, arrays.label_column, arrays.class_counts) == ((), "class", (30, 10))


def test_a_branch_frees_rounded_and_constant_columns_and_resumes_exactly(root, tmp_path):
    settings = [f"BRANCH={root}/fm", f"DATA={root}/near", "MLP.width=8", "Cosine.length=16"]
    assert train(tmp_path / "whole", *settings, "STEPS=16") == 0
    assert train(tmp_path / "parts", *settings, "STEPS=14") == 0
    assert train(tmp_path / "parts", *settings, "STEPS=16") == 0
    assert_identical(final_state(tmp_path / "whole"), final_state(tmp_path / "parts"))
    arrays = cafm.load(tmp_path / "parts").arrays
    assert arrays.whole == () and arrays.std[2] > 5
    assert (arrays.label_column, arrays.class_counts) == ("class", (30, 10))
    assert arrays.mean[:2] == cafm.load(root / "fm").arrays.mean[:2]
    assert "Standardized.whole = []" in Path(tmp_path / "parts/config.gin").read_text()


@pytest.mark.parametrize("file", [FM, "gin/auto.gin"])
@pytest.mark.parametrize(("table", "mean"), [("far", r"1\.\d+e\+05"), ("tiny", r"0\.1\d+")])
def test_a_table_in_other_units_is_refused_until_it_gets_its_own_statistics(root, file, table, mean):
    settings = [f"INIT={root}/fm", f"DATA={root}/{table}"]
    with pytest.raises(UsageError, match=f"the column 'grams' is {mean}"):
        experiment_for(file, *settings)
    data = experiment_for(file, *settings, "Standardized.mean=None", "Standardized.std=None").data
    assert data.arrays == data.info.arrays


def test_a_branch_refuses_other_units_and_other_columns(root, tmp_path, capsys):
    assert pack(root / "near.csv", tmp_path / "swapped", "--columns", "dose", "grams", "site") == 0
    for data, message in ((root / "far", "the column 'grams' is"), (tmp_path / "swapped", "has the columns")):
        assert train(tmp_path / "run", f"BRANCH={root}/fm", f"DATA={data}", "MLP.width=8", "STEPS=14") == 2
        assert message in capsys.readouterr().err


def test_a_run_with_everything_from_init_describes_the_table_that_it_goes_on_with(root, tmp_path):
    options = [f"--gin={FM}", "--gin=gin/models/init.gin"]
    assert train(tmp_path / "a", f"INIT={root}/fm", f"DATA={root}/near", options=options) == 0
    rows = np.arange(40)
    data = packed(tmp_path / "new", "label", rows < 36, 130 + rows, rows % 3, 30 + rows + 0.5)
    assert train(tmp_path / "b", f"BRANCH={tmp_path}/a", data, "STEPS=14", options=options) == 0
    assert train(tmp_path / "a", f"INIT={root}/fm", data, options=[*options, "--accept=DATA"]) == 0
    for arrays in (cafm.load(tmp_path / run).arrays for run in "ab"):
        assert (arrays.label_column, arrays.class_counts, arrays.whole) == ("label", (4, 36), (0, 1))


def raw(folder, x, *options):
    np.save(f"{folder}.npy", x)
    assert pack(f"{folder}.npy", folder, *options) == 0
    return f"DATA={folder}"


def test_a_model_of_vectors_learns_the_header_of_a_table(root, tmp_path):
    vectors = raw(tmp_path / "vectors", RANDOM.normal([150, 1, 50], [20, 0.3, 9], (40, 3)))
    assert train(tmp_path / "fm", vectors, "MLP.width=8") == 0
    data = experiment_for(FM, f"INIT={tmp_path}/fm", f"DATA={root}/near").data
    assert data.arrays.columns == ("grams", "dose", "site")


def test_arrays_keep_their_space_whatever_the_channels_or_the_kind_of_the_new_data(tmp_path, capsys):
    x = RANDOM.uniform(0, 255, (20, 1, 4, 4))
    assert train(tmp_path / "fm", raw(tmp_path / "a", x, "--raw"), "MLP.width=8") == 0
    far = raw(tmp_path / "far", 1000 * x, "--raw", "--channel-axis=none")
    with pytest.raises(UsageError, match="channel 0 is"):
        experiment_for(FM, f"INIT={tmp_path}/fm", far)
    images = raw(tmp_path / "images", x[:, 0].astype("uint8"))
    assert train(tmp_path / "run", f"BRANCH={tmp_path}/fm", images, "MLP.width=8", "STEPS=14") == 2
    assert "standardised" in capsys.readouterr().err
