"""Tables, arrays and fields on two real ranks give the weights and scores of one process."""

import os

import numpy as np
import pytest

import cafm
from cafm.evaluation import Scores
from cafm.training.folder import SCORES_FILE
from tests.data.helpers import pack
from tests.helpers import ROOT, SHORT, SHORT_CAFM
from tests.parallel.launch import assert_close, finish, free_port, on_loopback, start

pytestmark = pytest.mark.slow

# With β₁ above 0 the first moments hold every step's gradients.
EXACT = ["PRECISION=float64", "Optimizer.betas=(0.5, 0.9)", "MICRO_BATCH=2"]
SCORED = ["Evaluation.samples=21", "Heun.steps=2"]  # two ranks cannot share these samples equally
UPSCALING = """
include 'gin/small/{}.gin'
import super_resolution
Shards.fields = ['small']
Data.conditioner = @SmallImage
Run.network = @Upscaler
Upscaler.width = 16
Upscaler.depth = 1
Pixels.flip = True
Sampling.sampler = @Heun()
Evaluation.extractor = @Identity()
"""
CASES = [(kind, layout) for kind in ("table", "signals", "fields") for layout in ("ddp", "fsdp")]


def write_data(root):
    random = np.random.default_rng(0)
    rows = np.column_stack([np.arange(45) % 3 == 0, random.normal([150, 0.1], [20, 0.01], (45, 2))])
    np.savetxt(root / "table.csv", rows, delimiter=",", header="label,grams,sugar", comments="")
    np.save(root / "signals.npy", random.normal([230, 0], [15, 0.002], (45, 16, 2)))
    x = random.integers(256, size=(45, 14, 14), dtype="uint8")
    np.savez(root / "fields.npz", images=x, small=x[:, ::2, ::2])
    assert pack(root / "table.csv", root / "table") == 0
    assert pack(root / "signals.npy", root / "signals", "--raw") == 0
    assert pack(root / "fields.npz", root / "fields", "--fields", "small:image") == 0


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The folders of CAFM runs, as KIND-ddp, KIND-fsdp and KIND-alone. Each starts from a short FM run."""
    write_data(root := tmp_path_factory.mktemp("kinds"))
    for objective in ("fm", "cafm"):
        (root / f"{objective}.gin").write_text(UPSCALING.format(objective))
    recipes = {"table": "gin/small/table", "signals": "gin/small/arrays", "fields": root}
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "examples")
        runs = []
        for kind, folder in recipes.items():
            data, file = f"DATA={root / kind}", f"{folder}/cafm.gin"
            init = cafm.train(f"{folder}/fm.gin", [*SHORT, data], root / f"{kind}-fm")
            settings = [*SHORT_CAFM, *EXACT, *SCORED, data, f"INIT={init}", f"REFERENCE={root / kind}"]
            cafm.train(file, settings, root / f"{kind}-alone")
            runs += [
                (file, [*settings, f"PARALLEL={way}"], root / f"{kind}-{way}") for way in ("ddp", "fsdp")
            ]
        finish(start(runs, on_loopback(free_port()), PYTHONPATH=f"{ROOT}{os.pathsep}{ROOT / 'examples'}"))
        yield root


@pytest.mark.parametrize(("kind", "layout"), CASES)
def test_two_ranks_train_and_score_as_one_process(trained, kind, layout):
    shared, alone = trained / f"{kind}-{layout}", trained / f"{kind}-alone"
    assert_close(shared, alone)
    ours, theirs = (Scores.load(folder / SCORES_FILE).values for folder in (shared, alone))
    assert ours and ours == pytest.approx(theirs, rel=1e-6)
    assert cafm.load(shared).arrays == cafm.load(alone).arrays
