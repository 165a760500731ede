import logging
import os

import pytest
import torch

from tests.gaussians import mixture  # noqa: F401
from tests.pipelines import (
    tiny,  # noqa: F401
    tiny_pipeline,  # noqa: F401
)
from tests.pretrained import (
    inception_weights,  # noqa: F401
    tiny_dinov2,  # noqa: F401
    tiny_vae,  # noqa: F401
)
from tests.zimage import photos  # noqa: F401


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def session_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CAFM_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def library_logging():
    """The command line takes the logger over; the next test starts as a library user would."""
    yield
    logger = logging.getLogger("cafm")
    logger.handlers, logger.propagate = [], True
    logger.setLevel(logging.NOTSET)


@pytest.fixture
def four_cores(monkeypatch):
    """A machine on which the user has left the threads alone."""
    before = torch.get_num_threads()
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4), raising=False)
    monkeypatch.setattr(torch, "get_num_interop_threads", lambda: 4)
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)
