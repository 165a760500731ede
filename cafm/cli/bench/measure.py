"""Time and memory of a piece of work, on a CPU or a GPU."""

import os
import time
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from cafm.utils.precision import Precision, storage_type, tensor_cores


def seconds(work: Callable[[], object], device: torch.device) -> float:
    _wait(device)
    start = time.perf_counter()
    work()
    _wait(device)
    return time.perf_counter() - start


def extra_bytes(work: Callable[[], object], device: torch.device) -> int:
    """The most that tensors held during `work`, beyond what they held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler announces each start and stop
    recording: Any = profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True)
    with recording:
        work()
    changes = [event for event in recording.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(
        accumulate((event.nbytes() for event in sorted(changes, key=lambda e: e.start_ns())), initial=0)
    )


def matrix_rate(precision: Precision, device: torch.device) -> float:
    """The operations per second of a large matrix product."""
    side = 8192 if device.type == "cuda" else 2048
    matrix = torch.randn(
        side, side, device=device, dtype=torch.bfloat16 if precision == "bf16" else storage_type(precision)
    )
    with tensor_cores(precision, device):
        return 2 * side**3 / min(seconds(lambda: matrix @ matrix, device) for _ in range(5))


def machine(device: torch.device) -> dict[str, Any]:
    name = (
        torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else torch.cpu.get_capabilities().get("cpu_name", "CPU")
    )
    return {"device": name, "threads": torch.get_num_threads(), "torch": torch.__version__}


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
