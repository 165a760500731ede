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


def train(out, *settings):
    return main(["train", f"--gin={FM}", f"--out={out}", *(f"--set={text}" for text in [*SHORT, *settings])])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A run on a table with whole doses and one site, beside two tables that have neither."""
    root, rows = tmp_path_factory.mktemp("tables"), np.arange(40)
    grams, dose, site = RANDOM.normal([[150], [1], [50]], [[20], [0.3], [9]], (3, 40))
    packed(root / "near", "class", rows < 10, grams, dose, site)
    packed(root / "far", "class", rows < 10, 1000 * grams, dose, site)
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
    assert "Standardized.whole = []" in Path(tmp_path / "parts/config.gin").read_text()


@pytest.mark.parametrize("file", [FM, "gin/auto.gin"])
def test_a_table_in_other_units_is_refused_until_it_gets_its_own_statistics(root, file):
    settings = [f"INIT={root}/fm", f"DATA={root}/far"]
    with pytest.raises(UsageError, match=r"the column 'grams' is 1\.\d+e\+05"):
        experiment_for(file, *settings)
    data = experiment_for(file, *settings, "Standardized.mean=None", "Standardized.std=None").data
    assert data.arrays == data.info.arrays
