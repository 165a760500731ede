"""Every benchmark that suits the device at hand, correctness first."""

import gc
import json
import logging
import time
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from cafm.bench.measure import machine
from cafm.errors import require
from cafm.files import write_text
from cafm.parallel.world import default_device

Item = tuple[str, dict[str, Any]]
GPU_SECONDS = 480  # after which nothing new is begun, so that the suite ends within ten minutes
logger = logging.getLogger(__name__)


def plan(device: torch.device) -> list[Item]:
    """In order of importance. The baseline's memory bounds the batch of a comparison."""
    large = device.type == "cuda" and torch.cuda.get_device_properties(device).total_memory > 70 * 2**30
    sit, jit = ("SiT-XL/2", "JiT-H/16") if large else ("SiT-B/2", "JiT-B/16")
    batches = {sit: 8, jit: 4} if device.type == "cuda" else {sit: 2, jit: 2}
    precisions = ["tf32", "bf16"] if device.type == "cuda" else ["float32"]
    steps = [
        {"model": m, "batch": b, "precision": p, "rounds": 3} for p in precisions for m, b in batches.items()
    ]
    items: list[Item] = [("accuracy", {"model": model, "batch": batch}) for model, batch in batches.items()]
    items += [("step", arguments) for arguments in steps]
    items += [
        ("sample", {"models": [sit, jit], "batch": batches[sit], "steps": 3, "guidance": 1.0, "rounds": 3})
    ]
    items += [("loop", {"model": jit, "batch": batches[jit], "steps": 10})]
    if large:  # the shipped micro-batches, then each method of attention in bf16
        alone = {"rounds": 3, "alone": True}
        items += [
            ("step", {"model": m, "batch": 2 * b, "precision": "tf32", **alone}) for m, b in batches.items()
        ]
        for method in ("plain", "triton", "tiled"):
            overrides = [f"Execution.attention={method}"]
            items += [
                ("step", {"model": sit, "batch": 32, "precision": "bf16", "overrides": overrides, **alone})
            ]
    return items


def run(out: Path) -> dict[str, Any]:
    device, start = default_device(), time.perf_counter()
    results: list[dict[str, Any]] = []
    suite = {"format": 1, **machine(device), "file": str(out), "results": results}
    for name, arguments in plan(device):
        benchmark = import_module(f"cafm.bench.{name}")
        entry: dict[str, Any] = {"benchmark": name, "arguments": arguments}
        if device.type == "cuda" and time.perf_counter() - start > GPU_SECONDS:
            entry["skipped"] = "out of time; a second run finds the compiled code in its cache"
        else:
            try:
                entry["result"] = benchmark.run(**arguments)
                logger.info(benchmark.describe(entry["result"]) + "\n")
            except torch.OutOfMemoryError:
                entry["skipped"] = "out of memory"
        results.append(entry)
        write_text(out, json.dumps(suite, indent=2) + "\n")
        require(
            entry.get("result", {}).get("right", True), f"A fast path gives wrong gradients here. See {out}."
        )
        gc.collect()
        torch.cuda.empty_cache()
    return suite


def describe(suite: dict[str, Any]) -> str:
    skipped = [
        f"Skipped {e['benchmark']} {e['arguments']}: {e['skipped']}"
        for e in suite["results"]
        if "skipped" in e
    ]
    return "\n".join([*skipped, f"Results are in {suite['file']}"])
