"""LoRA runs that are branched, scored anew or exported, and whose base must outlast that."""

import shutil

import pytest

import cafm
from cafm.cli import main
from cafm.core import registry
from cafm.evaluation import Scores
from cafm.training import folder as files
from cafm.utils.errors import UsageError
from tests.helpers import ON_DIGITS, SHORT, trainer_for
from tests.pipelines import FILE, TURNS, packed
from tests.training.lora.helpers import CAFM, FM, settings

SCORED = ["REFERENCE='digits'", "Evaluation.extractor=@RandomFeatures()", "Evaluation.samples=16"]


@pytest.mark.parametrize(("init", "rank"), [("base", 2), ("run", 2), ("run", None)])
def test_a_run_that_is_scored_later_still_scores_its_start(init, rank, request, tmp_path):
    given = settings(request.getfixturevalue(init), f"LORA={rank}", "Execution.preview_every=None")
    early = cafm.train(CAFM, [*given, *SCORED], tmp_path / "early")
    late = cafm.train(CAFM, [*given, *SCORED], cafm.train(CAFM, given, tmp_path / "late"))
    first, second = (Scores.load(folder / files.START_SCORES_FILE).values for folder in (early, late))
    assert first == second


@pytest.mark.parametrize("rank", [None, 4])
def test_a_branch_keeps_its_adapters(rank, run, base, tmp_path):
    with pytest.raises(UsageError, match="lora was 2"):
        cafm.train(CAFM, settings(base, "STEPS=9", f"BRANCH={run}", f"LORA={rank}"), tmp_path / "branch")


def test_a_teacher_finds_a_base_that_has_moved(base, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_COMPONENTS", registry.components())

    @cafm.register("objective")
    class Taught(registry.find("FM").cls):
        def models(self, build):
            return super().models(build) | {"teacher": build.teacher()}

    first = shutil.copy(base, tmp_path / "first.safetensors")
    run = cafm.train(CAFM, settings(first), tmp_path / "run")
    first.unlink()
    given = [f"INIT={run}", f"Run.lora_base={base}", "Run.objective=@Taught()"]
    assert "teacher" in trainer_for(FM, *SHORT, *ON_DIGITS["SiT"], *given).frozen


def on_pipeline(name, folder, photos, tmp_path):
    """The captions are encoded in the run, so that it needs all parts of the pipeline."""
    return [
        *packed(name, folder, photos, tmp_path / "shards", size=16, encode_captions=False),
        *TURNS,
        "LORA=2",
        "PRECISION=float32",
    ]


def test_the_base_outlasts_an_export_and_can_be_compared_with_its_run(tiny, photos, tmp_path):
    base = tmp_path / "base"
    export = ["export", "--format=diffusers", f"--out={base}", "--overwrite"]
    assert main([*export, str(tiny("ddpm"))]) == 0
    run = cafm.train(FILE, on_pipeline("ddpm", base, photos, tmp_path), tmp_path / "run")
    assert main([*export, str(run)]) == 2
    moved = base.rename(tmp_path / "moved")
    cafm.load(run, pipeline=moved)

    scoring = [f"--reference={tmp_path}/shards", "--extractor=RandomFeatures", "--count=8", "--steps=1"]
    sweep = ["sweep", str(moved), str(run), f"--base={moved}", f"--out={tmp_path}/sweep", *scoring]
    assert (main(sweep), main([*sweep, "--size=16"])) == (2, 0)  # the pipeline's own size is 32
    assert main(["evaluate", str(moved), "--size=16", *scoring]) == 0


def test_a_run_goes_on_after_its_pipeline_has_moved(tiny, photos, tmp_path):
    first = shutil.copytree(tiny("sd3"), tmp_path / "first")
    given = on_pipeline("sd3", first, photos, tmp_path)
    run = cafm.train(FILE, given, tmp_path / "run")
    moved = first.rename(tmp_path / "moved")
    with pytest.raises(UsageError, match="first is gone"):
        cafm.train(FILE, given, run)
    places = [f"{name}={moved}" for name in ("VAE.model", "PipelinePrompts.model", "Run.lora_base")]
    cafm.train(FILE, [*given, *places, "STEPS=3"], run)
    cafm.load(run)
