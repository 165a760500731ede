import numpy as np
import pytest

from tests.gaussians import DEVIATION


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    """Features are cached by content, which these tests share."""
    monkeypatch.setenv("CAFM_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def mixture(tmp_path):
    """What `gaussian_model` samples, sorted by class."""
    labels = np.arange(3000) // 1000
    np.savez(
        tmp_path / "real.npz",
        labels[:, None] + DEVIATION * np.random.default_rng(0).normal(size=(3000, 2)),
        labels,
    )
    return str(tmp_path / "real.npz")
