"""A run knows its inputs by their content: they may move, but not change unnoticed."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cafm
from cafm import UsageError
from cafm.core import registry
from tests.data.helpers import pack
from tests.helpers import FIXTURES, SHORT, SHORT_CAFM, assert_identical, final_state

FM, CAFM = "gin/small/fm.gin", "gin/small/cafm.gin"
SCORED = ["Evaluation.extractor=@Identity()", "Evaluation.samples=8", "Evaluation.metrics=[@Frechet()]"]
MODULE = """
import cafm
import own_secrets

@cafm.register("contrastive")
class Edited(type(cafm.make("Hinge"))):
    def generator(self, real, fake):
        return -fake.mean()
"""


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(registry, "_COMPONENTS", registry.components())
    for name in (
        "own_loss",
        "own_secrets",
        "anchor",
    ):  # an earlier test may have imported another of that name
        sys.modules.pop(name, None)
    yield
    sys.modules.pop("anchor", None)


def shards(out, **brightness):
    """Packs a class of noisy images for each keyword, in place of whatever `out` holds."""
    random = np.random.default_rng(0)
    for folder in ("photos", out):
        shutil.rmtree(folder, ignore_errors=True)
    for name, level in brightness.items():
        Path("photos", name).mkdir(parents=True)
        for n in range(8):
            Image.fromarray(random.integers(level, level + 20, (4, 4), "uint8")).save(
                f"photos/{name}/{n}.png"
            )
    assert pack("photos", out, "--size=4", "--channels=1") == 0


def test_moved_inputs_resume_exactly_from_another_working_directory(tmp_path, monkeypatch):
    shards("data", cat=30, dog=200)
    cafm.train(FM, [*SHORT, "DATA=data"], "fm")
    settings = [*SHORT_CAFM, *SCORED, "REFERENCE=%DATA"]
    whole = cafm.train(CAFM, [*settings, "DATA=data", "INIT=fm"], tmp_path / "whole")
    cafm.train(CAFM, [*settings, "DATA=data", "INIT=fm", "STEPS=6"], "run")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    shutil.move("../data", "moved")
    shutil.move("../fm/model.safetensors", "start.safetensors")
    resumed = cafm.train(CAFM, [*settings, "DATA=moved", "INIT=start.safetensors"], tmp_path / "run")
    assert_identical(final_state(resumed), final_state(whole))


def test_other_data_needs_accepting_and_other_classes_are_never_accepted(tmp_path):
    shards("data", cat=30, dog=200)
    cafm.train(FM, [*SHORT, "DATA=data"], "run")
    longer = [*SHORT, "DATA=data", "STEPS=14"]
    shards("data", ant=200, cat=30)
    with pytest.raises(UsageError, match=r"other classes.*INIT=run"):
        cafm.train(FM, longer, "run", accept="DATA")
    shards("data", cat=40, dog=200)
    with pytest.raises(UsageError, match="--accept DATA"):
        cafm.train(FM, longer, "run")
    cafm.train(FM, longer, "run", accept="DATA")
    cafm.train(FM, [*longer, "STEPS=15"], "run")
    (change,) = json.loads((tmp_path / "run/inputs.json").read_text())["accepted"]
    assert (change["input"], change["step"]) == ("DATA", 12)


def test_a_finished_run_notices_that_its_start_has_changed():
    cafm.train(FM, SHORT, "fm")
    cafm.train(CAFM, [*SHORT_CAFM, "INIT=fm"], "run")
    cafm.train(FM, [*SHORT, "STEPS=13"], "fm")
    with pytest.raises(UsageError, match="INIT has changed"):
        cafm.train(CAFM, [*SHORT_CAFM, "INIT=fm"], "run")


def test_an_accepted_reference_scores_the_run_again_and_never_competes_with_the_old_best(tmp_path):
    def reference_of(name):
        return json.loads((tmp_path / "run" / name).read_text())["reference"]["digest"]

    shards("data", cat=30, dog=200)
    shards("real", cat=0, dog=235)
    settings = [*SHORT, *SCORED, "DATA=data", "REFERENCE=real", "Evaluation.every=6"]
    cafm.train(FM, settings, "run")
    before = reference_of("scores.json")
    shards("real", cat=235)
    cafm.train(FM, settings, "run")
    assert reference_of("scores.json") != before == reference_of("scores-step-000000012.json")
    cafm.train(FM, [*settings, "STEPS=18"], "run")
    assert reference_of("best-until-step-12.json") == before
    assert reference_of("best.json") == reference_of("scores.json")


@pytest.fixture
def own_gin(tmp_path):
    (tmp_path / "own_loss.py").write_text(MODULE)
    (tmp_path / "own_secrets.py").write_text("TOKEN = 'secret'")
    (tmp_path / "own_secrets.py").chmod(0o600)
    (tmp_path / "own.gin").write_text(f"import own_loss\ninclude '{CAFM}'\nCAFM.contrastive = @Edited()")
    return "own.gin"


def test_edited_code_needs_accepting_and_the_original_is_kept(own_gin, tmp_path):
    run = cafm.train(own_gin, SHORT_CAFM, "run")
    assert (run / "own_secrets.py").stat().st_mode & 0o777 == 0o600
    (tmp_path / "own_loss.py").write_text(f"{MODULE}\n# only a comment\n")
    cafm.train(own_gin, [*SHORT_CAFM, "STEPS=13"], "run")
    (tmp_path / "own_loss.py").write_text(MODULE.replace("mean", "sum"))
    with pytest.raises(UsageError, match=r"--accept own_loss\.py"):
        cafm.train(own_gin, [*SHORT_CAFM, "STEPS=14"], "run")
    cafm.train(own_gin, [*SHORT_CAFM, "STEPS=14"], "run", accept="own_loss.py")
    assert "sum" in (run / "own_loss.py").read_text()
    assert "mean" in (run / "own_loss.py.until-step-13").read_text()


@pytest.mark.parametrize("name", ["own_loss.py", "inputs.json", "start.json", "samples/overview.png"])
def test_a_run_replaces_no_file_of_the_users(own_gin, tmp_path, name):
    (path := tmp_path / "run" / name).parent.mkdir(parents=True)
    path.write_text("MINE = 1")
    with pytest.raises(UsageError, match="Choose another folder"):
        cafm.train(own_gin, SHORT_CAFM, "run")
    assert path.read_text() == "MINE = 1"


@pytest.fixture
def stored_study(tmp_path, monkeypatch):
    """Written by cafm 0.1.0, which kept no record of its inputs."""
    for name in ("study_v1", "shards-v1"):
        shutil.copytree(FIXTURES / name, tmp_path / name)
    monkeypatch.chdir(tmp_path / "study_v1")
    return tmp_path / "study_v1"


def test_a_study_of_the_first_release_is_complete_and_can_be_extended(stored_study, caplog):
    cafm.train("study.gin", out="out")
    assert caplog.text.count("is complete") == 2
    cafm.train("study.gin", ["cafm/STEPS=6"], "out")
    assert "Resuming from step 4" in caplog.text
    assert "CAFM.damp_real = False" in (stored_study / "out/cafm/config.gin").read_text()  # as it began
    with pytest.raises(UsageError, match="damp_real was False and is now True"):
        cafm.train("study.gin", ["cafm/STEPS=8", "cafm/CAFM.damp_real=True"], "out")
    recorded = json.loads((stored_study / "out/cafm/inputs.json").read_text())["digests"]
    assert recorded.keys() == {"DATA", "INIT", "REFERENCE", "anchor.py"}


def test_a_run_of_the_first_release_notices_edited_code_and_other_classes(stored_study):
    (module := stored_study / "anchor.py").write_text(module.read_text().replace("square", "abs"))
    with pytest.raises(UsageError, match=r"anchor\.py has changed"):
        cafm.train("study.gin", out="out")
    manifest = stored_study.parent / "shards-v1" / "manifest.json"
    stored = json.loads(manifest.read_text())
    manifest.write_text(json.dumps(stored | {"class_names": stored["class_names"][::-1]}))
    with pytest.raises(UsageError, match="other classes"):
        cafm.train("study.gin", out="out")


def test_the_stored_record_still_matches_the_same_inputs(stored_study):
    shutil.copy(FIXTURES / "inputs-v1.json", "out/cafm/inputs.json")
    shutil.move("../shards-v1", "moved")
    stored = json.loads((FIXTURES / "inputs-v1.json").read_text())
    cafm.train("out/cafm/config.gin", ["STEPS=6", "DATA=moved"], "out/cafm")
    assert json.loads((stored_study / "out/cafm/inputs.json").read_text()) == stored


@pytest.mark.parametrize("setting", ["Shards.size=URL", "DATA=['URL', 3]", "INIT=URL", "MLP.norm=URL"])
def test_no_message_quotes_a_signature_or_a_password(setting):
    with pytest.raises(UsageError) as caught:
        cafm.train(FM, [setting.replace("URL", "http://me:SECRET@127.0.0.1:9/a.pt?sig=SECRET")], "run")
    assert "SECRET" not in str(caught.value)


def test_accepted_code_is_scored_again_and_a_run_without_checkpoints_needs_no_accepting(own_gin, tmp_path):
    settings = [*SHORT_CAFM, *SCORED, "REFERENCE=digits-test"]
    run = cafm.train(own_gin, settings, "run")
    (tmp_path / "own_loss.py").write_text(MODULE.replace("mean", "sum"))
    cafm.train(own_gin, settings, "run", accept="own_loss.py")
    assert (run / "scores-step-000000012.json").exists() and (run / "scores.json").exists()

    shutil.rmtree(run / "checkpoints")
    for name in ("model.safetensors", "summary.json"):
        (run / name).unlink()
    (tmp_path / "own_loss.py").write_text(MODULE)
    assert final_state(cafm.train(own_gin, settings, "run"))["generator/updates"][0] == 3


def test_a_starts_scores_belong_to_its_weights_and_not_to_its_folder(tmp_path):
    settings = [*SHORT, *SCORED, "REFERENCE=digits-test"]
    first, second = (cafm.train(FM, [*settings, f"SEED={seed}"], f"fm{seed}") for seed in (1, 2))
    shutil.copy(second / "model.safetensors", first)
    run = cafm.train(FM, [*settings, f"INIT={first}"], "run")
    assert (run / "start.json").read_text() == (second / "scores.json").read_text()


def test_a_study_goes_on_after_its_start_is_deleted():
    start = cafm.train(FM, SHORT, "fm")
    settings = [*SHORT, "WARMUP=1", "STEPS=18", "INIT=fm", "REFERENCE=None"]
    cafm.train("gin/ablations/fm_control.gin", settings, "study")
    shutil.rmtree(start)
    study = cafm.train("gin/ablations/fm_control.gin", [*settings, "STEPS=19"], "study")
    assert final_state(study / "fm")["generator/updates"][0] == 19


def test_a_users_component_resumes_in_a_new_process_without_a_parameter_that_it_gained():
    source = "import cafm\n@cafm.register('curve')\nclass Own:\n    def __call__(self, step): return 1e-3\n"
    gained = "    added = {'gain': 1}\n    def __init__(self, gain=2): pass\n"
    Path("own.gin").write_text(f"import own_loss\ninclude '{FM}'\ngenerator/Optimizer.rate = @Own()")
    Path("own_loss.py").write_text(source)
    cafm.train("own.gin", [*SHORT, "STEPS=2"], "run")
    Path("own_loss.py").write_text(source + gained)
    del sys.modules["own_loss"], registry._COMPONENTS["Own"]
    cafm.train("own.gin", [*SHORT, "STEPS=4"], "run", accept="own_loss.py")
    assert "Own.gain = 1" in Path("run/config.gin").read_text()
