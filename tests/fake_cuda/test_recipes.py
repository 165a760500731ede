"""Each recipe at full size on a GPU without data: no mixed devices, and the memory that `cafm check` says."""

import pytest

from tests.fake_cuda.launch import needs_cuda_build, result_of
from tests.test_recipes import RECIPES

FILES = [*(name for name in RECIPES if name != "zimage"), "zimage/fm", "zimage/cafm"]


@pytest.mark.slow
@needs_cuda_build
@pytest.mark.parametrize("name", FILES)
def test_steps_samples_and_scores(name, tiny_pipeline, inception_weights, tmp_path):
    result = result_of("rehearse", [f"gin/{name}.gin", tiny_pipeline, inception_weights], tmp_path)
    assert result["scores"] == ["fid", "sfid", "is", "precision", "recall", "kid"]
    assert result["peak"] == pytest.approx(result["state"] + result["activations"], rel=0.15)
    # FSDP shards the state but not the activations, so these must be right by themselves too.
    assert result["peak"] - result["state"] == pytest.approx(result["activations"], rel=0.15)
