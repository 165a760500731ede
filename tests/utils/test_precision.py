import pytest
import torch
from torch import backends

from cafm.utils import precision

OPERATORS = backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn


@pytest.fixture(autouse=True)
def default_flags():
    with precision._rounding("highest", tf32_in_cudnn=True):
        yield
        backends.fp32_precision = "none"


def flags():
    return [operator.fp32_precision for operator in OPERATORS]


@pytest.mark.parametrize(("asked", "expected"), [("float32", "ieee"), ("tf32", "tf32"), ("bf16", "tf32")])
@pytest.mark.parametrize(
    ("owner", "flag", "value"),
    [
        (backends.cuda.matmul, "allow_tf32", True),
        (backends.cudnn, "allow_tf32", False),
        (backends.cuda.matmul, "fp32_precision", "tf32"),
        (backends.cudnn.conv, "fp32_precision", "ieee"),
        (backends, "fp32_precision", "tf32"),
    ],
    ids=["old products", "old cuDNN", "new products", "new convolutions", "new everything"],
)
def test_a_callers_tf32_flags_are_overruled_and_then_restored(owner, flag, value, asked, expected):
    setattr(owner, flag, value)
    before = flags()
    with precision.tensor_cores(asked, torch.device("cuda")):
        assert flags() == [expected] * 4
        assert backends.cuda.matmul.allow_tf32 == backends.cudnn.allow_tf32 == (expected == "tf32")
    assert flags() == before and getattr(owner, flag) == value
