"""A cycle that trains adapters, against one that trains all weights."""

from collections.abc import Sequence
from typing import Any

from cafm.cli.bench.cycles import compare, describe
from cafm.cli.bench.trainer import BenchTrainer, configuration

__all__ = ["describe", "run"]


def run(model: str, batch: int, rounds: int, rank: int = 16, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Time both on cafm's default path."""
    trainers = {
        name: BenchTrainer(configuration(model, *overrides, f"LORA={value}"), batch, {})
        for name, value in (("all weights", None), (f"LoRA of rank {rank}", rank))
    }
    return compare(model, batch, trainers, rounds)
