import pytest

from cafm.cli.bench import data


@pytest.mark.slow
def test_the_benchmark_measures_everything(monkeypatch):
    monkeypatch.setattr("cafm.data.index.WHOLE_BYTES", 1 << 20)  # so that the index's data counts as large
    result = data.run(samples=8, rounds=1, index=1500, pack=2)
    assert result["index"]["samples"] == 2000 and [found["images"] for found in result["pack"]] == [2, 20] * 2
    assert result["latents"]["speedup"] == result["latents"]["cafm"] / result["latents"]["stock"]
    assert len(data.describe(result).splitlines()) == 10
