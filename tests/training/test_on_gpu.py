"""The paths that differ on a GPU: its kernels, its autocast and its compiler."""

import pytest

import cafm
from cafm.cli.bench import accuracy
from tests.helpers import ON_DIGITS, SHORT, SHORT_CAFM, final_state

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("model", ["SiT-S/2", "JiT-B/16"])
def test_every_fast_path_gives_the_float64_gradients(model):
    result = accuracy.run(model, batch=2)
    assert result["right"], accuracy.describe(result)


@pytest.mark.parametrize("precision", ["float32", "tf32", "bf16"])
@pytest.mark.parametrize(
    ("file", "overrides"), [("gin/small/cafm.gin", SHORT_CAFM), ("gin/small/afm.gin", SHORT)]
)
def test_a_run_trains_resumes_and_previews(tmp_path, file, overrides, precision):
    overrides = [*overrides, *ON_DIGITS["JiT"], f"PRECISION={precision}", "Execution.preview_every=6"]
    cafm.train(file, [*overrides, "STEPS=6", "OptimalTransport.weight=0"], tmp_path)
    state = final_state(cafm.train(file, [*overrides, "OptimalTransport.weight=0"], tmp_path))
    assert state["generator/updates"][0] + state["discriminator/updates"][0] == 12
    assert cafm.load(tmp_path, "cuda").sample([1, 2]).isfinite().all()
