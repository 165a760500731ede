"""Every benchmark that suits the device at hand, correctness first."""

import gc
import json
import logging
import time
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from cafm.cli.bench.measure import machine
from cafm.evaluation.reports import require_replaceable
from cafm.parallel.world import default_device
from cafm.utils.errors import require
from cafm.utils.files import remove_partial_files, write_text

Item = tuple[str, dict[str, Any]]
GPU_SECONDS = 480  # no benchmark starts after this, so that the suite ends within about ten minutes
OUT_OF_TIME = "out of time; a second run finds the compiled code in its cache"
logger = logging.getLogger(__name__)


def plan(device: torch.device) -> list[Item]:
    """List the benchmarks for a device with their arguments, the most important first.

    Compiling may use up the time, so one model is finished before the next begins.
    The Triton kernel comes last: no default uses it, and a faulty kernel can disable the process's GPU.
    """
    gpu = device.type == "cuda"
    large = gpu and torch.cuda.get_device_properties(device).total_memory > 70 * 2**30
    sit, jit = ("SiT-XL/2", "JiT-H/16") if large else ("SiT-B/2", "JiT-B/16")
    batches = {sit: 8, jit: 4} if gpu else {sit: 2, jit: 2}  # the baseline's memory bounds them

    def accuracy(model: str, triton: bool) -> Item:
        return "accuracy", {"model": model, "batch": batches[model], "triton": triton}

    def step(model: str, batch: int, precision: str, **options: Any) -> Item:
        return "step", {"model": model, "batch": batch, "precision": precision, "rounds": 3, **options}

    def comparisons(model: str) -> list[Item]:
        precisions = ["tf32", "bf16"] if gpu else ["float32"]
        return [accuracy(model, triton=False), *(step(model, batches[model], p) for p in precisions)]

    def attention(method: str) -> Item:
        return step(sit, 32, "bf16", overrides=[f"Execution.attention={method}"], alone=True)

    items = [
        *comparisons(sit),
        ("sample", {"models": [sit, jit], "batch": batches[sit], "steps": 3, "guidance": 1.0, "rounds": 3}),
        *comparisons(jit),
        ("loop", {"model": jit, "batch": batches[jit], "steps": 10}),
        *((name, {"model": sit, "batch": batches[sit], "rounds": 3}) for name in ("lora", "blocks")),
    ]
    if large:
        shipped_micro_batches = {sit: 16, jit: 8}
        items += [step(model, batch, "tf32", alone=True) for model, batch in shipped_micro_batches.items()]
        items += [attention("plain"), attention("tiled")]
    if gpu:
        items += [accuracy(sit, triton=True), accuracy(jit, triton=True)]
    return [*items, attention("triton")] if large else items


def run(out: Path) -> dict[str, Any]:
    """Run the plan, and write the results to `out` after each benchmark. Wrong gradients stop the suite."""
    out = out.expanduser()
    require_replaceable(out, _holds_results, "this suite's results")
    remove_partial_files(out.parent, recursive=False)
    device, start = default_device(), time.perf_counter()
    results: list[dict[str, Any]] = []
    suite = {"format": 1, **machine(device), "file": str(out), "results": results}
    for name, arguments in plan(device):
        late = device.type == "cuda" and time.perf_counter() - start > GPU_SECONDS
        outcome: dict[str, Any] = {"skipped": OUT_OF_TIME} if late else _attempt(name, arguments)
        results.append({"benchmark": name, "arguments": arguments, **outcome})
        write_text(out, json.dumps(suite, indent=2) + "\n")
        right = outcome.get("result", {}).get("right", True)
        require(right, f"A fast path gives wrong gradients here. See {out}.")
        gc.collect()
        torch.cuda.empty_cache()
    failed = [entry["benchmark"] for entry in results if "failed" in entry]
    require(not failed, f"These benchmarks failed: {', '.join(failed)}. The others' results are in {out}.")
    return suite


def _holds_results(path: Path) -> bool:
    return json.loads(path.read_bytes()).keys() >= {"format", "file", "results"}


def _attempt(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Run one benchmark. A failure is recorded, so that the others still run."""
    benchmark = import_module(f"cafm.cli.bench.{name}")
    try:
        result = benchmark.run(**arguments)
    except torch.OutOfMemoryError:
        return {"skipped": "out of memory"}
    except Exception as error:
        logger.exception(f"The benchmark {name} failed with {arguments}.")
        return {"failed": f"{type(error).__name__}: {error}"}
    logger.info(benchmark.describe(result) + "\n")
    return {"result": result}


def describe(suite: dict[str, Any]) -> str:
    """Say what was skipped, and where the results are."""
    skipped = [
        f"Skipped {e['benchmark']} {e['arguments']}: {e['skipped']}"
        for e in suite["results"]
        if "skipped" in e
    ]
    return "\n".join([*skipped, f"Results are in {suite['file']}"])
