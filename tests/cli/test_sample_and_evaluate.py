import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import cafm
from cafm.cli import main
from cafm.core.generator import Generator
from cafm.models.files import card_of, write_model
from cafm.models.model import Model

ROOT = Path(__file__).parents[2]
PARITY = ROOT / "tests" / "fixtures" / "parity"
NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
SCORING = ["--reference", "digits-test", "--extractor", "Classifier(steps=30)"]


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CAFM_CACHE", str(tmp_path / "cache"))
    save_run("run")


def save_run(folder, seed=0, classes=10, sampler=None):
    torch.manual_seed(seed)
    network = cafm.make("MLP", shape=(1, 14, 14), classes=classes, width=16)
    for parameter in network.parameters():
        parameter.data.normal_(std=0.1)
    labels = cafm.make("Labels", classes=classes, class_names=NAMES[:classes])
    sampling = cafm.make("Sampling", sampler=sampler or cafm.make("Heun", steps=3))
    model = Model(Generator(network, cafm.make("Linear")), (1, 14, 14), cafm.make("Pixels"), labels, sampling)
    write_model(Path(folder, "model.safetensors"), network.state_dict(), card_of(model))


def printed(capsys, *arguments):
    capsys.readouterr()
    assert main([str(argument) for argument in arguments]) == 0
    return capsys.readouterr().out


def test_samples_by_name_or_number_equal_those_from_python(capsys):
    options = [
        "--class",
        "seven",
        2,
        "--count",
        3,
        "--seed",
        4,
        "--guidance",
        2,
        "--sampler",
        "Euler",
        "--steps",
        2,
    ]
    printed(capsys, "sample", "run", "--out", "out", *options)
    model = cafm.load("run").with_sampling(guidance=2, sampler=cafm.make("Euler", steps=2))
    files = np.stack([Image.open(path) for path in sorted(Path("out/images").iterdir())])
    assert np.array_equal(files, model.sampling.to_bytes(model.sample([7, 2, 7], seed=4))[:, 0])
    assert json.loads(Path("out/sampling.json").read_text())["protocol"]["labels"].startswith("chosen")


def test_a_public_jit_checkpoint_brings_its_protocol(capsys):
    options = ["--network", "context_start=1", "--steps", 2, "--count", 10, "--format", "npz"]
    printed(capsys, "sample", PARITY / "jit_generator.safetensors", "--out", "out", *options)
    record = json.loads(Path("out/sampling.json").read_text())
    assert (record["protocol"]["interval"], record["labels"]) == ([0, 0.9], [0, 0, 1, 1, 2, 2, 3, 3, 4, 4])
    assert np.load("out/samples.npz")["arr_0"].shape == (10, 16, 16, 3)


@pytest.mark.slow
def test_a_public_sit_checkpoint_decodes_with_the_chosen_vae(capsys):
    diffusers = pytest.importorskip("diffusers")
    diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=2).save_pretrained("vae")
    options = ["--network", "heads=2", "--steps", 2, "--count", 2, "--decoder", "vae"]
    printed(capsys, "sample", PARITY / "sit_generator.safetensors", "--out", "out", *options)
    protocol = json.loads(Path("out/sampling.json").read_text())["protocol"]
    assert (protocol["decoder"], protocol["channels"], protocol["rounding"]) == ("vae", 3, "half_up")
    assert Image.open("out/images/000001.png").mode == "RGB"


@pytest.mark.parametrize("format", ["png", "npz"])
def test_a_model_and_its_stored_samples_score_alike(capsys, format):
    direct = json.loads(printed(capsys, "evaluate", "run", *SCORING, "--count", 60, "--json"))
    printed(capsys, "sample", "run", "--out", "out", "--count", 60, "--format", format)
    text = printed(capsys, "evaluate", "out", *SCORING, "--out", "scores.json")
    stored = json.loads(Path("scores.json").read_text())
    assert list(direct["values"]) == ["fd", "unit_fd", "accuracy", "precision", "recall"]
    assert stored.pop("values") == pytest.approx(direct.pop("values"), rel=1e-4)
    assert stored == direct
    assert "60 samples; Heun(steps=3, shift=1); guidance 1; Classifier features against digits-test" in text


def test_metrics_are_chosen_by_their_scores_names(capsys):
    result = json.loads(
        printed(capsys, "evaluate", "digits-test", *SCORING, "--metrics", "KID", "is", "--json")
    )
    assert list(result["values"]) == ["kid", "is"]


def test_scores_replace_only_scores(capsys):
    command = ["evaluate", "run", *SCORING[:3], "Identity", "--count", "5", "--out"]
    assert [main([*command, name]) for name in ("scores.json", "scores.json")] == [0, 0]
    assert main([*command, "run/model.safetensors"]) == 2
    assert "something other than scores" in capsys.readouterr().err
    assert cafm.load("run").shape == (1, 14, 14)


def test_a_sweep_tabulates_plots_and_resumes(capsys, monkeypatch):
    save_run("other", seed=1)
    command = ["sweep", "base=run", "other", *SCORING, "--count", 40, "--out", "sweep", "--guidance", 1.5, 1]
    text = printed(capsys, *command)
    rows = list(csv.DictReader(Path("sweep/guidance.csv").read_text().splitlines()))
    assert [(row["run"], row["guidance"]) for row in rows] == [
        (r, w) for r in ("base", "other") for w in ("1.0", "1.5")
    ]
    alone = json.loads(
        printed(capsys, "evaluate", "other", *SCORING, "--count", 40, "--guidance", 1.5, "--json")
    )
    assert float(rows[3]["fd"]) == alone["values"]["fd"]
    assert text.count("*") == 2
    assert Image.open("sweep/guidance.png").width > 500

    with monkeypatch.context() as patch:
        patch.delattr(Model, "sample_batch")
        assert printed(capsys, *command) == text
    save_run("other", seed=2)
    assert printed(capsys, *command) != text


def test_a_sweep_of_a_study_gives_the_mean_and_spread_over_its_seeds(capsys):
    Path("study.gin").write_text(
        "Study.runs = ['b', 'a']\nStudy.seeds = [1, 2]\nTrial.file = 'gin/toy/fm.gin'"
    )
    cafm.train("study.gin", {"STEPS": 2, "DATA": "@Ring()", "Execution.preview_every": None}, "study")
    np.savez("ring.npz", np.random.default_rng(0).normal(size=(50, 2)).astype("float32"))
    command = ["sweep", "study", "--reference", "ring.npz", "--count", 40, "--guidance", 1, "--out", "sweep"]
    lines = printed(capsys, *command, "--steps", 2).splitlines()
    rows = list(csv.DictReader(Path("sweep/guidance.csv").read_text().splitlines()))
    assert [row["run"] for row in rows] == ["b-seed=1", "b-seed=2", "a-seed=1", "a-seed=2"]
    name, _, mean, _, spread, *_ = lines[1].split()
    distances = [float(row["fd"]) for row in rows[:2]]
    assert (name, lines[2].split()[0]) == ("b", "a")
    assert (float(mean), float(spread)) == pytest.approx(
        (np.mean(distances), np.std(distances, ddof=1)), abs=0.005
    )


def test_a_users_components_are_imported_only_on_request(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr("cafm.core.registry._COMPONENTS", cafm.core.registry.components())
    Path("brightness_metric.py").write_text(
        "import cafm\n"
        "@cafm.register('metric')\n"
        "class Brightness:\n"
        "    def __call__(self, generated, reference):\n"
        "        return {'gap': float(generated.vectors.mean() - reference.vectors.mean())}\n"
    )
    command = ["evaluate", "digits-test", *SCORING[:3], "Identity", "--metrics", "Brightness"]
    assert main(command) == 2
    assert printed(capsys, *command, "--import", "brightness_metric.py").split()[:2] == ["gap", "0.00"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("sample run --out out --class sevn", "Did you mean seven"),
        ("sample run --out out --class 1,2", "Its classes are zero, one, two"),
        ("sample run --out out --prompt seven", "takes classes, not prompts"),
        ("sample notes.gin --out out", "notes.gin is no checkpoint. Give a run's folder"),
        (
            "evaluate . --reference digits --extractor Identity --count 5",
            "Choose one of its runs: euler, plain",
        ),
        ("evaluate run --reference mnist --extractor Identity", "has no IDX header"),
        (
            "evaluate run --reference digits --extractor Identity --metrics fd,recall",
            "precision recall accuracy",
        ),
        ("pack fotos out --size 8", "fotos does not exist"),
        ("table notes.gin", "reads what the scorers of GenEval"),
        ("list hinge", "Did you mean Hinge"),
        ("list Optimiser", "Did you mean optimizer"),
        ("sample absent --out out", "absent does not exist"),
        ("sample run --out run", "run is not empty"),
        ("sample run --out out --sampler Huen", "Did you mean Heun"),
        ("sample run --out out --sampler Heun(3)", "cannot be read"),
        ("sample run --out out --sampler Jumps", "continuous time"),
        ("sample run --out out --device gpu", "--device gpu cannot be used"),
        ("sample run --out out --import absent", "no module absent"),
        ("sample run --out out --format grid --count 5000", "at most 4,096"),
        ("sample plain --out out --guidance 2", "unconditional"),
        ("evaluate absent --reference digits --extractor Identity", "absent does not exist"),
        ("evaluate run --reference digts --extractor Identity", "Did you mean digits"),
        ("evaluate digits --reference run --extractor Identity", "folder of a run"),
        ("evaluate digits --reference digits --extractor Identity --guidance 2", "--guidance is for models"),
        (
            "evaluate run --reference digits --extractor Identity --metrics fid",
            "fid needs the extractor Inception",
        ),
        ("sweep run run --reference digits --extractor Identity --guidance 1 --out out", "same name"),
        (
            "sweep run euler --reference digits --extractor Identity --guidance 1 --out out",
            "sampled differently",
        ),
    ],
)
def test_mistakes_exit_with_2_and_a_remedy(capsys, command, message):
    save_run("plain", classes=0)
    save_run("euler", sampler=cafm.make("Euler"))
    Path("notes.gin").write_text("STEPS = 5")
    Path("mnist").mkdir()
    Path("mnist/train-images-idx3-ubyte.gz").touch()
    assert main(command.split()) == 2
    assert message in capsys.readouterr().err
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("command", "missing", "messages"),
    [
        ("sample owner/name --out out", "huggingface_hub", ["does not exist", "`text` extra", '"jinja2>=']),
        (
            "evaluate run --reference digits --extractor Inception=absent.pth",
            "torch_fidelity.feature_extractor_inceptionv3",
            ["`evaluation` extra", 'pip install "torch-fidelity>=', "default", "--extractor Classifier"],
        ),
    ],
)
def test_a_missing_extra_is_named_with_its_packages(capsys, monkeypatch, command, missing, messages):
    monkeypatch.setitem(sys.modules, missing, None)
    assert main(command.split()) == 2
    error = capsys.readouterr().err
    assert [message for message in messages if message not in error] == []


def test_a_job_that_drew_nothing_leaves_its_folder_to_the_corrected_one(capsys):
    command = ["sample", "run", "--out", "out", "--count", "1"]
    assert main([*command, "--guidance", "1e300"]) == 2
    assert printed(capsys, *command).startswith("1 sample: ")
    assert main([*command, "--guidance", "2"]) == 2


def on_ranks(ranks, *arguments):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [*launch, f"--nproc-per-node={ranks}", "-m", "cafm", *map(str, arguments)]
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True, timeout=300).stdout


@pytest.mark.slow
def test_ranks_give_the_samples_and_scores_of_one_process(capsys, monkeypatch):
    options = ["--count", 7, "--format", "npz", "--sampler", "EulerMaruyama=3", "--device", "cpu"]
    printed(capsys, "sample", "run", "--out", "one", *options)
    on_ranks(2, "sample", "run", "--out", "two", *options, "--batch", 2)
    one, two = (np.load(f"{name}/samples.npz")["arr_0"].astype(int) for name in ("one", "two"))
    assert np.abs(one - two).max() <= 1  # matrix products round differently in other batches
    assert (one != two).mean() < 0.01

    options = [*SCORING[:3], "Identity", "--count", 7, "--batch", 1, "--json"]  # one rank has a spare turn
    shared = json.loads(on_ranks(2, "evaluate", "run", *options))
    monkeypatch.setenv("CAFM_CACHE", "another")
    assert shared["values"] == pytest.approx(
        json.loads(printed(capsys, "evaluate", "run", *options))["values"], rel=1e-4
    )
