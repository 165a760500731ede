"""The gradients of each fast path, against the paper's algorithm in float64."""

from collections.abc import Sequence
from typing import Any

from cafm.cli.bench.measure import machine, relative_error
from cafm.cli.bench.trainer import BenchTrainer, Pool, configuration
from cafm.core.contracts.training import DISCRIMINATOR, GENERATOR
from cafm.parallel.world import default_device

# Well above each format's rounding error, and well below that of a wrong derivative.
TOLERANCE = {"float64": 1e-9, "float32": 1e-4, "tf32": 1e-2, "bf16": 1e-1}
# Enough blocks to have one of every kind, and few enough for float64 to stay quick.
SHALLOW = ["SiT.depth=3", "JiT.depth=3", "JiT.context_start=1"]

EAGER = "Execution.compile=False"
EXACT = ["PRECISION=float64", "JVP.mode=forward", EAGER]
PATHS = {
    "float32, eager": ["PRECISION=float32", EAGER],
    "float32, tiled attention": ["PRECISION=float32", EAGER, "Execution.attention=tiled"],
    "default": [],
    "bf16": ["PRECISION=bf16"],
}
TRITON = {"bf16, Triton attention": ["PRECISION=bf16", EAGER, "Execution.attention=triton"]}


def run(model: str, batch: int, overrides: Sequence[str] = (), triton: bool = True) -> dict[str, Any]:
    """Compute each player's gradient on every path, and its relative error."""
    device = default_device()
    paths = PATHS | TRITON if triton and device.type == "cuda" else PATHS
    pool: Pool = {}
    trainers = {
        name: BenchTrainer(configuration(model, *SHALLOW, *overrides, *settings), batch, pool)
        for name, settings in paths.items()
    }
    # The reference is built last, so that its float64 weights are exact copies of the others'.
    reference = BenchTrainer(configuration(model, *SHALLOW, *overrides, *EXACT), batch, pool)
    expected = {player: reference.gradient(player) for player in (DISCRIMINATOR, GENERATOR)}
    errors: dict[str, Any] = {}
    for name, trainer in trainers.items():
        found = {p: relative_error(trainer.gradient(p), gradient) for p, gradient in expected.items()}
        allowed = TOLERANCE[trainer.matmul_precision]
        errors[name] = {**found, "right": all(error < allowed for error in found.values())}
    right = all(path["right"] for path in errors.values())
    return {"model": model, **machine(device), "errors": errors, "right": right}


def describe(result: dict[str, Any]) -> str:
    """Format the errors as a table."""
    lines = [
        f"{result['model']}: relative error of the gradient against float64",
        f"{'':28}{'D':>10}{'G':>10}",
    ]
    for name, found in result["errors"].items():
        verdict = "" if found["right"] else "  WRONG"
        lines.append(f"{name:28}{found['discriminator']:10.1e}{found['generator']:10.1e}{verdict}")
    return "\n".join(lines)
