"""The arithmetic of a run. Weights, optimizer state, times and logits stay in at least float32."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, Literal

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

Precision = Literal["float64", "float32", "tf32", "bf16"]


def storage_type(precision: Precision) -> torch.dtype:
    return torch.float64 if precision == "float64" else torch.float32


def autocast(precision: Precision, device: torch.device) -> AbstractContextManager[Any]:
    """For forward passes. Autocast's cache would hold a whole copy of weights that FSDP has sharded."""
    return (
        torch.autocast(device.type, torch.bfloat16, cache_enabled=False)
        if precision == "bf16"
        else nullcontext()
    )


@contextmanager
def tensor_cores(precision: Precision, device: torch.device, onednn: bool = True) -> Iterator[None]:
    """For forward and backward passes: whether a GPU may round products to TF32, and a CPU's library."""
    before = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
    allowed = device.type == "cuda" and precision in ("tf32", "bf16")
    through_onednn = onednn and device.type == "cpu" and onednn_is_faster_and_exact()
    torch.set_float32_matmul_precision("medium" if through_onednn else "high" if allowed else "highest")
    torch.backends.cudnn.allow_tf32 = allowed
    try:
        # Fused attention makes many tiny products, and oneDNN takes long to set each one up.
        with sdpa_kernel(SDPBackend.MATH) if through_onednn else nullcontext():
            yield
    finally:
        torch.set_float32_matmul_precision(before[0])
        torch.backends.cudnn.allow_tf32 = before[1]


@cache
def onednn_is_faster_and_exact() -> bool:
    """On AMD's AVX-512 cores oneDNN multiplies float32 twice as fast as MKL, which torch calls by default.

    Torch turns to oneDNN only when allowed to round to bf16. oneDNN rounds only with matrix units (AMX),
    which these cores lack; a trial product confirms that it does not.
    """
    cpu = torch.cpu.get_capabilities()
    if "AMD" not in cpu.get("cpu_name", "") or not cpu.get("avx512_bf16") or cpu.get("amx_tile"):
        return False
    matrix = torch.rand(256, 256, generator=torch.Generator(), dtype=torch.float32, device="cpu")
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    with torch.autocast("cpu", enabled=False):
        product = matrix @ matrix
    torch.set_float32_matmul_precision(before)
    return torch.allclose(product.double(), matrix.double() @ matrix.double(), rtol=1e-5, atol=0)
