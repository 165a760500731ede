"""The gradients of each fast path, against the paper's algorithm in float64."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from cafm.bench.contestant import STEP_OF, Contestant, configuration
from cafm.bench.measure import machine
from cafm.parallel.world import default_device

TOLERANCE = {
    "float32": 1e-4,
    "tf32": 1e-2,
    "bf16": 1e-1,
}  # some 100 times each format's rounding error, or less
SHALLOW = [
    "SiT.depth=3",
    "JiT.depth=3",
    "JiT.context_start=1",
]  # every kind of block, and float64 stays quick


def run(model: str, batch: int, overrides: Sequence[str] = ()) -> dict[str, Any]:
    device = default_device()
    paths = {
        "float32, eager": ["PRECISION=float32", "Execution.compile=False"],
        "float32, tiled attention": [
            "PRECISION=float32",
            "Execution.compile=False",
            "Execution.attention=tiled",
        ],
        "default": [],
        "bf16": ["PRECISION=bf16"],
    }
    if device.type == "cuda":
        paths["bf16, Triton attention"] = [
            "PRECISION=bf16",
            "Execution.compile=False",
            "Execution.attention=triton",
        ]
    pool: dict[Any, Tensor] = {}
    exact = ["PRECISION=float64", "JVP.mode=forward", "Execution.compile=False"]
    contestants = {
        name: Contestant(configuration(model, *SHALLOW, *overrides, *settings), batch, pool)
        for name, settings in (paths | {"exact": exact}).items()
    }
    reference = contestants.pop("exact")
    expected = {player: reference.gradient(player) for player in STEP_OF}
    errors: dict[str, Any] = {}
    for name, contestant in contestants.items():
        found = {
            p: float((contestant.gradient(p) - wanted).norm() / wanted.norm())
            for p, wanted in expected.items()
        }
        precision = contestant.trainer.run.precision
        allowed = TOLERANCE["float32" if precision == "tf32" and device.type == "cpu" else precision]
        errors[name] = {**found, "right": all(error < allowed for error in found.values())}
    return {
        "model": model,
        **machine(device),
        "errors": errors,
        "right": all(e["right"] for e in errors.values()),
    }


def describe(result: dict[str, Any]) -> str:
    lines = [
        f"{result['model']}: relative error of the gradient against float64",
        f"{'':28}{'D':>10}{'G':>10}",
    ]
    for name, found in result["errors"].items():
        verdict = "" if found["right"] else "  WRONG"
        lines.append(f"{name:28}{found['discriminator']:10.1e}{found['generator']:10.1e}{verdict}")
    return "\n".join(lines)
