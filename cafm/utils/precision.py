"""The arithmetic of a run. Weights, optimizer state, times and logits stay in at least float32."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from typing import Any, Literal

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

Precision = Literal["float64", "float32", "tf32", "bf16"]
CPU = torch.device("cpu")


def storage_type(precision: Precision) -> torch.dtype:
    """Return the dtype of weights and optimizer state."""
    return torch.float64 if precision == "float64" else torch.float32


def autocast(precision: Precision, device: torch.device) -> AbstractContextManager[Any]:
    """Run forward passes in bf16 inside the block, if the precision asks for it."""
    if precision != "bf16":
        return nullcontext()
    # The cache would hold a whole copy of weights that FSDP has sharded.
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)


@contextmanager
def tensor_cores(precision: Precision, device: torch.device, onednn: bool = True) -> Iterator[None]:
    """Choose how matrices are multiplied inside the block: in TF32 on a GPU, or through oneDNN on a CPU."""
    allowed = device.type == "cuda" and precision in ("tf32", "bf16")
    through_onednn = onednn and device.type == "cpu" and onednn_is_faster_and_exact()
    products = "high" if allowed else "highest"
    with (
        _rounding("medium" if through_onednn else products, tf32_in_cudnn=allowed),
        # Fused attention makes many tiny products, and oneDNN takes long to set each one up.
        sdpa_kernel(SDPBackend.MATH) if through_onednn else nullcontext(),
    ):
        yield


@contextmanager
def arithmetic(device: torch.device, precision: Precision = "float32") -> Iterator[None]:
    """Set the precision for sampling and scoring: the given one on a GPU, and float32 elsewhere."""
    lowered = device.type == "cuda" and precision == "bf16"
    kind = "cuda" if device.type == "cuda" else "cpu"
    with tensor_cores(precision, device), torch.autocast(kind, torch.bfloat16, enabled=lowered):
        yield


@cache
def onednn_is_faster_and_exact() -> bool:
    """Whether this CPU should multiply float32 matrices through oneDNN.

    On AMD's AVX-512 cores it is twice as fast as MKL, which torch calls by default. Torch turns to oneDNN only
    when allowed to round to bf16. oneDNN rounds only with matrix units (AMX), which these cores lack; a trial
    product confirms that it does not.
    """
    cpu = torch.cpu.get_capabilities()
    if "AMD" not in cpu.get("cpu_name", "") or not cpu.get("avx512_bf16") or cpu.get("amx_tile"):
        return False
    matrix = torch.rand(256, 256, generator=torch.Generator(), dtype=torch.float32, device="cpu")
    with _rounding("medium"), torch.autocast("cpu", enabled=False):
        product = matrix @ matrix
    return torch.allclose(product.double(), matrix.double() @ matrix.double(), rtol=1e-5, atol=0)


@contextmanager
def _rounding(products: str, tf32_in_cudnn: bool = False) -> Iterator[None]:
    """Set the precision of float32 products inside the block.

    Torch has two old flags for this and a newer one for each operator. Both kinds are set, and restored.
    It refuses to read an old flag that contradicts the new ones, as when the caller has set only those.
    """
    backends: Any = torch.backends
    operators = backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn
    new_flags = [operator.fp32_precision for operator in operators]
    old_products, old_cudnn = "highest", True  # torch's defaults
    with suppress(RuntimeError):
        old_products = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        old_cudnn = backends.cudnn.allow_tf32
    torch.set_float32_matmul_precision(products)
    backends.cudnn.allow_tf32 = tf32_in_cudnn
    for operator in (backends.cudnn.conv, backends.cudnn.rnn):
        operator.fp32_precision = "tf32" if tf32_in_cudnn else "ieee"
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(old_products)
        backends.cudnn.allow_tf32 = old_cudnn
        for operator, flag in zip(operators, new_flags, strict=True):
            operator.fp32_precision = flag
