"""The arithmetic of a run. Weights, optimizer state, times and logits stay in at least float32."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal

import torch

Precision = Literal["float64", "float32", "tf32", "bf16"]


def storage_type(precision: Precision) -> torch.dtype:
    return torch.float64 if precision == "float64" else torch.float32


def autocast(precision: Precision, device: torch.device) -> AbstractContextManager[Any]:
    """For forward passes."""
    return torch.autocast(device.type, torch.bfloat16) if precision == "bf16" else nullcontext()


@contextmanager
def tensor_cores(precision: Precision, device: torch.device) -> Iterator[None]:
    """For forward and backward passes: whether a GPU may round float32 products to TF32."""
    before = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
    allowed = device.type == "cuda" and precision in ("tf32", "bf16")
    torch.set_float32_matmul_precision("high" if allowed else "highest")
    torch.backends.cudnn.allow_tf32 = allowed
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before[0])
        torch.backends.cudnn.allow_tf32 = before[1]
