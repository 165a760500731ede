"""Time and memory of a piece of work, on a CPU or a GPU."""

import logging
import os
import time
from collections.abc import Callable, Mapping
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar

import torch
from torch.profiler import ProfilerActivity, profile

from cafm.utils.precision import Precision, storage_type, tensor_cores

Name = TypeVar("Name")
log = logging.getLogger(__name__)


def seconds(work: Callable[[], object], device: torch.device) -> float:
    """Time `work`, including what it leaves running on a GPU."""
    _wait(device)
    start = time.perf_counter()
    work()
    _wait(device)
    return time.perf_counter() - start


def stopwatch(device: torch.device) -> Callable[[Callable[[], object]], float]:
    """Return a function that times work. On one thread it takes CPU time, the wall time of an idle machine."""
    on_one_thread = device.type == "cpu" and torch.get_num_threads() == 1
    return _cpu_seconds if on_one_thread else partial(seconds, device=device)


def _cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def in_turns(title: str, timers: Mapping[Name, Callable[[], float]], rounds: int) -> dict[Name, list[float]]:
    """Call the timers in turns, so that a change in the load affects all alike, and return their times."""
    times: dict[Name, list[float]] = {name: [] for name in timers}
    for number in range(rounds):
        log.info(f"{title}: round {number + 1} of {rounds}")
        for name, timer in timers.items():
            times[name].append(timer())
    return times


def extra_bytes(work: Callable[[], object], device: torch.device) -> int:
    """Measure the peak memory of tensors during `work`, beyond what they held before."""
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
    changes.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in changes), initial=0))


def matrix_rate(precision: Precision, device: torch.device) -> float:
    """Measure the operations per second of a large matrix product."""
    side = 8192 if device.type == "cuda" else 2048
    dtype = torch.bfloat16 if precision == "bf16" else storage_type(precision)
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    with tensor_cores(precision, device):
        return 2 * side**3 / min(seconds(lambda: matrix @ matrix, device) for _ in range(5))


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Compute ‖actual − expected‖ / ‖expected‖."""
    return float((actual - expected).norm() / expected.norm())


def machine(device: torch.device) -> dict[str, Any]:
    """Describe the device, the threads and torch, for a benchmark's result."""
    gpu = device.type == "cuda"
    name = torch.cuda.get_device_name(device) if gpu else torch.cpu.get_capabilities().get("cpu_name", "CPU")
    return {"device": name, "threads": torch.get_num_threads(), "torch": torch.__version__}


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
