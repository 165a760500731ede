"""LoRA at full size on a GPU without data: it fits the card that the manual names, as `cafm check` says."""

import pytest

from tests.fake_cuda.launch import needs_cuda_build, result_of


@pytest.mark.slow
@needs_cuda_build
def test_z_image_fits_24_gib(tmp_path):
    """It has the least room of the models in the manual's table."""
    gib = result_of("adapters", ["zimage"], tmp_path)
    context = 1  # that the GPU's driver takes
    assert max(gib[phase] for phase in ("encoding", "generator", "discriminator", "preview")) < 24 - context
    assert gib["discriminator"] == pytest.approx(gib["state"] + gib["activations"], rel=0.1)
