import pytest

import cafm
from tests.training.lora.helpers import CAFM, settings, write_base


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_base(tmp_path_factory.mktemp("base") / "base.safetensors")


@pytest.fixture(scope="module")
def run(base):
    return cafm.train(CAFM, settings(base), base.with_name("run"))
