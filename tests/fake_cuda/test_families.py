"""Each diffusers family on a GPU without data: no mixed devices or types, and text encoders that leave."""

import pytest

from tests.fake_cuda.launch import needs_cuda_build, run_script
from tests.pipelines import NAMES


@pytest.mark.slow
@needs_cuda_build
def test_every_family_trains_and_samples_in_bf16(tiny, tmp_path):
    run_script("families", [tiny(name) for name in NAMES if name != "klein"], tmp_path)
