"""Post-training a model that is given a field, with a recipe that takes its parts from INIT."""

import numpy as np
import pytest

from cafm.cli import main
from cafm.utils.errors import UsageError
from tests.data.helpers import pack
from tests.helpers import ROOT, experiment_for


def test_forgetting_the_fields_of_init_gets_the_setting_that_reads_them(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    __import__("super_resolution")
    x = np.random.default_rng(0).integers(256, size=(8, 14, 14), dtype="uint8")
    np.savez(tmp_path / "pairs.npz", images=x, small=x[:, ::2, ::2])
    assert pack(tmp_path / "pairs.npz", tmp_path / "pairs", "--fields", "small:image") == 0
    data, fields = f"DATA={tmp_path}/pairs", "Shards.fields=['small']"
    model = ["Data.conditioner=@SmallImage", "Run.network=@Upscaler", "Upscaler.depth=1"]
    settings = [data, fields, *model, "STEPS=1", "BATCH=2", "Execution.preview_every=None"]
    options = ["--gin=gin/small/fm.gin", f"--out={tmp_path}/fm", *(f"--set={text}" for text in settings)]
    assert main(["train", *options]) == 0
    with pytest.raises(UsageError, match=r"Shards\.fields=\['small'\]"):
        experiment_for("gin/auto.gin", data, f"INIT={tmp_path}/fm")
    assert experiment_for("gin/auto.gin", data, f"INIT={tmp_path}/fm", fields).data.conditioner.fields
