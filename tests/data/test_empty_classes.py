import numpy as np

import cafm
from cafm.cli import main
from tests.data.helpers import pack


def test_a_class_without_images_is_not_sampled_unasked(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.full((8, 4, 4), 99, "u1"), y=[1, 3] * 4)
    assert pack(tmp_path / "a.npz", tmp_path / "shards") == 0
    settings = [f"--set={text}" for text in (f"DATA={tmp_path}/shards", "STEPS=2", "BATCH=4")]
    assert main(["train", "--gin=gin/small/fm.gin", f"--out={tmp_path}/run", *settings]) == 0
    model = cafm.load(tmp_path / "run")
    assert set(model.sampling.conditions(model.conditioner, 20, 0)) == {1, 3}
    assert model.conditioner.examples(4) == [1, 3, 1, 3]
