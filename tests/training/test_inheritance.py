"""gin/models/init.gin: a run that takes everything about G from its INIT."""

import math
import shutil

import pytest
import torch

import cafm
from cafm import UsageError
from cafm.cli import main
from cafm.core.registry import written
from cafm.models.files import card_of, read_weights
from tests.helpers import ON_DIGITS, assert_identical, experiment_for, final_state

FILE = "gin/diffusers.gin"
QUICK = ["STEPS=2", "WARMUP=0", "Alternating.ratio=1", "BATCH=2", "Execution.preview_every=None"]
QUICK += ["Shards.workers=0", "PRECISION=float32"]


def without_data(init, size, *overrides):
    return experiment_for(FILE, f"INIT={init}", "DATA=None", f"Shards.size={size}", *overrides)


def test_a_runs_whole_card_is_taken_over(tmp_path):
    own = [
        *ON_DIGITS["SiT"],
        "Run.interpolant=@VP()",
        "VP.beta_max=15",
        "Pixels.flip=True",
        "Sampling.guidance=2",
    ]
    own += [
        "Sampling.sampler=@Euler()",
        "Euler.shift=2",
        "STEPS=1",
        "BATCH=2",
        "Execution.preview_every=None",
    ]
    first = cafm.train("gin/small/fm.gin", [*own, "REFERENCE=None"], tmp_path / "first")
    second = cafm.train(FILE, [f"INIT={first}", "DATA=digits", *QUICK], tmp_path / "second")
    assert read_weights(second).card == read_weights(first).card
    assert "Shifted.shift = 2" in (second / "config.gin").read_text()


def test_the_users_settings_win_over_inits(tiny):
    run = without_data(tiny("flux"), 32, "Scheduler.steps=7", "Run.times=@Uniform()").run
    assert (run.sampling.sampler.steps, written(run.times)) == (7, "Uniform(low=0, high=1)")
    assert written(
        without_data(tiny("flux"), 32, "Sampling.sampler=@Heun()").run.sampling.sampler
    ).startswith("Heun")
    with pytest.raises(UsageError, match=r"UNet2D.levels is 10, but the weights"):
        without_data(tiny("ddpm"), 32, "UNet2D.levels=10")


@pytest.mark.parametrize(
    ("name", "size", "shift"),
    [("flux", 64, math.exp(1.15)), ("flux", 48, math.exp(0.825)), ("sana", 32, 3), ("sdxl", 32, 1)],
)
def test_training_times_have_the_pipelines_shift_at_the_datas_size(name, size, shift, tiny):
    experiment = without_data(tiny(name), size)
    assert experiment.run.times.shift == pytest.approx(shift) and experiment.data.shape[-1] == size // 8


def test_z_image_needs_no_file_of_its_own(tiny_pipeline):
    experiment = without_data(tiny_pipeline, 32)
    card = card_of(experiment.as_model(experiment.models["generator"]))
    assert [card[part]["component"] for part in ("network", "codec", "conditioner")] == [
        "ZImage",
        "VAE",
        "Prompts",
    ]


def test_a_run_resumes_exactly_without_its_init_and_repeats_from_its_config(tiny, photos, tmp_path):
    assert main(["pack", str(photos), f"{tmp_path}/shards", "--size=8", "--workers=1"]) == 0
    init = shutil.copytree(tiny("ddpm"), tmp_path / "init")
    settings = [f"INIT={init}", f"DATA={tmp_path}/shards", *QUICK]
    whole = cafm.train(FILE, [*settings, "STEPS=4"], tmp_path / "whole")
    repeated = cafm.train(whole / "config.gin", [], tmp_path / "repeated")
    cafm.train(FILE, settings, tmp_path / "broken")
    shutil.rmtree(init)
    broken = cafm.train(FILE, [*settings, "STEPS=4"], tmp_path / "broken")
    for run in (broken, repeated):
        assert_identical(final_state(run), final_state(whole))


@pytest.mark.slow
def test_a_study_chains_such_runs(tiny, photos, tmp_path):
    assert main(["pack", str(photos), f"{tmp_path}/shards", "--size=8", "--workers=1"]) == 0
    lines = ["Study.runs = ['first', 'second']", f"Trial.file = '{FILE}'", "second/Trial.init = 'first'"]
    (tmp_path / "study.gin").write_text("\n".join(lines))
    settings = [f"INIT={tiny('ddpm')}", f"DATA={tmp_path}/shards", *QUICK]
    study = cafm.train(tmp_path / "study.gin", settings, tmp_path / "out")
    assert read_weights(study / "second").network == "UNet2D"


def test_init_must_say_what_it_holds(tmp_path):
    torch.save(torch.nn.Linear(2, 2).state_dict(), tmp_path / "bare.pt")
    with pytest.raises(UsageError, match="does not say what model it holds"):
        without_data(tmp_path / "bare.pt", 32)
    with pytest.raises(UsageError, match=r"Run\.network follows INIT"):
        without_data(None, 32)
