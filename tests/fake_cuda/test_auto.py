"""gin/auto.gin on a GPU without data: its steps, its replay and its scores mix no devices."""

import numpy as np
import pytest

import cafm
from cafm.cli import main
from tests.fake_cuda.launch import needs_cuda_build, result_of
from tests.helpers import SHORT

SMALL = ["BATCH=4", "MICRO_BATCH=2", "Evaluation.samples=6", "Execution.previews=1", "Shards.workers=0"]
SMALL += ["Gated.window=2"]


def pixels(request, folder):
    """Classes and the margin, and a regularizer with a frozen module of its own."""
    init = cafm.train("gin/small/jit/fm.gin", [*SHORT, "Heun.steps=2"], folder / "fm")
    regularizers = "CAFM.regularizers=[@Centering(), @FMAnchor(), @Projected()]"
    return [f"INIT={init}", "DATA=digits", regularizers, "Projected.frozen=True"]


def table(request, folder):
    np.save(folder / "rows.npy", np.random.default_rng(0).normal(size=(40, 3)).astype("float32"))
    assert main(["pack", f"{folder}/rows.npy", f"{folder}/shards", "--workers=1"]) == 0
    data = f"DATA={folder}/shards"
    return [
        f"INIT={cafm.train('gin/small/table/fm.gin', [*SHORT, data, 'Heun.steps=2'], folder / 'fm')}",
        data,
    ]


def latents(request, folder):
    """Captions, buckets, LoRA and bf16."""
    pipeline, photos = map(request.getfixturevalue, ("tiny_pipeline", "photos"))
    packing = ["--size=48", "--buckets", f"--pipeline={pipeline}", "--workers=1"]
    assert main(["pack", str(photos), f"{folder}/shards", *packing]) == 0
    return [f"INIT={pipeline}", f"DATA={folder}/shards", "LORA=2", "PRECISION=bf16", "Euler.steps=2"]


@pytest.mark.slow
@needs_cuda_build
@pytest.mark.parametrize("settings", [pixels, table, latents])
def test_steps_replay_and_scores(settings, request, tmp_path):
    file = tmp_path / "auto.gin"
    file.write_text("import tests.training.module_parts\ninclude 'gin/auto.gin'")
    result = result_of("auto", [file, *SMALL, *settings(request, tmp_path)], tmp_path)
    assert [set(kinds) for kinds in result["steps"]] == [{"discriminator", "replay", "generator"}] * 2
    assert "evaluation/fd" in result["scores"]
    assert {"model.safetensors", "comparison.png", "scores.json"} <= set(result["files"])
