"""The benchmarks that compare two ways to train one model."""

import json

import pytest

from cafm.cli import main
from cafm.cli.bench import cycles

TINY = ["SiT.depth=2", "SiT.width=8", "SiT.heads=2", "Shards.size=32", "Execution.compile=False"]


@pytest.mark.parametrize(("name", "second"), [("lora", "LoRA of rank 16"), ("blocks", "wrapped blocks")])
def test_both_ways_are_timed(name, second, capsys):
    settings = [f"--set={text}" for text in (*TINY, "Execution.recompute=True")]
    assert main(["bench", name, "--rounds=1", "--json", *settings]) == 0
    result = json.loads(capsys.readouterr().out)
    first, other = (path["images_per_second"] for path in result["paths"].values())
    assert result["speedup"] == pytest.approx(other / first) and second in cycles.describe(result)
