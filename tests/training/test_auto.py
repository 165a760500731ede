"""gin/auto.gin from end to end. Only its sizes and its waiting times are reduced."""

import csv
import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import cafm
from cafm import UsageError
from cafm.cli import main
from cafm.models.files import read_weights
from cafm.training.logs import read_metrics
from cafm.training.memory import estimate, estimate_storage
from tests.helpers import SHORT, assert_identical, experiment_for, final_state, trainer_for
from tests.parallel.launch import finish, free_port, on_loopback, saved_state, start

FILE = "gin/auto.gin"
SMALL = [
    "BATCH=8",
    "Pyramid.width=4",
    "Pyramid.hidden=8",
    "Evaluation.samples=16",
    "RandomFeatures.filters=4",
]
# G moves from the start, whatever D knows.
EAGER = ["Gated.window=2", "Gated.advantage=-1e30", "Gated.ratio=2", "Evaluation.every=10"]
EAGER += ["EarlyStopping.updates=0"]
NO_PICTURES = "Execution.previews=0"


@pytest.fixture(scope="module")
def init(tmp_path_factory):
    overrides = [
        *SHORT,
        "STEPS=200",
        "BATCH=32",
        "MLP.width=16",
        "Sampling.sampler=@Euler()",
        "Euler.steps=3",
    ]
    return cafm.train("gin/small/fm.gin", overrides, tmp_path_factory.mktemp("auto") / "fm")


@pytest.fixture
def settings(init):
    return [f"INIT={init}", "DATA=digits", *SMALL, *EAGER]


def summary(run):
    return json.loads((run / "summary.json").read_text())


def scores(run):
    return {
        row["step"]: row["evaluation/fd"]
        for row in read_metrics(run / "metrics.jsonl")
        if "evaluation/fd" in row
    }


def result(run):
    return json.loads((run / "scores.json").read_text())["values"]["fd"]


def test_it_stops_keeps_the_best_and_is_then_complete(settings, tmp_path, capsys):
    command = ["train", f"--gin={FILE}", f"--out={tmp_path}", *(f"--set={s}" for s in settings)]
    assert main([*command, "--set=EarlyStopping.gain=0.9"]) == 0
    assert summary(tmp_path)["stopped"] and summary(tmp_path)["steps"] == max(scores(tmp_path))
    assert len(scores(tmp_path)) == 4 and result(tmp_path) == min(scores(tmp_path).values())
    evaluation = experiment_for(FILE, *settings).evaluation
    assert evaluation.score(cafm.load(tmp_path))["fd"] == pytest.approx(result(tmp_path))
    assert (tmp_path / "comparison.png").exists() and "result" in "".join(capsys.readouterr())
    assert main([*command, "--set=EarlyStopping.gain=0.9", "--set=STEPS=30000"]) == 0
    assert "is complete" in "".join(capsys.readouterr())


def test_a_ruinous_run_hands_back_its_start_also_when_scored_anew(init, settings, tmp_path):
    ruinous = [*settings, NO_PICTURES, "generator/Optimizer.method=@AdamW()", "generator/Optimizer.rate=10"]
    for reference in ("None", "digits-test"):
        run = cafm.train(FILE, [*ruinous, f"REFERENCE={reference}"], tmp_path)
        assert summary(run)["updates"]["generator"]
        assert_identical(read_weights(run).tensors, read_weights(init).tensors)
        assert result(run) == json.loads((run / "start.json").read_text())["values"]["fd"]


def test_it_ends_if_d_never_learns(init, settings, tmp_path):
    run = cafm.train(FILE, [*settings, NO_PICTURES, "Gated.advantage=5", "EarlyStopping.idle=25"], tmp_path)
    assert summary(run)["updates"] == {"generator": 0, "discriminator": 25} and list(scores(run)) == [0]
    assert_identical(read_weights(run).tensors, read_weights(init).tensors)


def test_it_resumes_exactly_with_micro_batches(settings, tmp_path):
    overrides = [*settings, NO_PICTURES, "MICRO_BATCH=4", "EarlyStopping.patience=9"]
    cafm.train(FILE, [*overrides, "STEPS=20"], tmp_path / "resumed")
    runs = [cafm.train(FILE, [*overrides, "STEPS=40"], tmp_path / name) for name in ("resumed", "unbroken")]
    assert_identical(*map(final_state, runs))
    assert_identical(*(read_weights(run).tensors for run in runs))
    assert scores(runs[0]) == scores(runs[1])


@pytest.mark.parametrize("limit", ["Replay.batches=9", "Replay.megabytes=0.5", "Replay.reuse=1"])
def test_check_counts_the_replay_buffer(settings, limit, tmp_path):
    overrides = [*settings, NO_PICTURES, "BATCH=32", "MICRO_BATCH=8", "Gated.advantage=5", "STEPS=40", limit]
    (checkpoint,) = (cafm.train(FILE, overrides, tmp_path) / "checkpoints").iterdir()
    held = sum(tensor.nbytes for tensor in load_file(checkpoint / "state/rank-00000.safetensors").values())
    written = sum(file.stat().st_size for file in checkpoint.rglob("*.safetensors"))
    full, without = (experiment_for(FILE, *overrides, *more) for more in ([], ["Replay.reuse=1"]))
    assert estimate_storage(full, 1).checkpoint == pytest.approx(written, rel=0.1)
    on_two = estimate_storage(full, 2).checkpoint - estimate_storage(without, 2).checkpoint
    assert on_two == pytest.approx(held * (2 if "megabytes" in limit else 1), rel=0.05)
    assert estimate(full, 1).state - estimate(without, 1).state == pytest.approx(held, rel=0.05)


@pytest.mark.parametrize("rate", [1e-1, 10])
def test_steps_keep_their_size_under_any_rate(settings, rate):
    trainer = trainer_for(FILE, *settings, "BATCH=64", "Gated.ratio=1", f"generator/Optimizer.rate={rate}")
    fields, changes = trainer.data.first_samples(64), []
    for step in range(90):
        _, records = trainer.step(step, trainer.micro_batches(step, fields))
        changes += [float(record["output_change"]) for record in records if "output_change" in record]
    bound = trainer.players["generator"].optimization.settings.method.change
    assert max(changes) < 3 * bound and np.median(changes[-15:]) == pytest.approx(bound, rel=0.3)


OWN_NETWORK = """
import cafm
from cafm.components.networks.mlp import MLP

@cafm.register("network")
class OwnNetworkOfAuto(MLP):
    pass
"""


def test_the_module_of_an_own_network_is_named_once_and_kept_with_the_run(tmp_path):
    (module := tmp_path / "own_network_of_auto.py").write_text(OWN_NETWORK)
    overrides = [*SHORT, "DATA=@Ring()", "Run.network=@OwnNetworkOfAuto"]
    fm = cafm.train("gin/toy/fm.gin", overrides, tmp_path / "fm", modules=str(module))
    overrides = [f"INIT={fm}", "DATA=None", "Data.source=@Ring()", *SMALL, NO_PICTURES, "STEPS=2"]
    options = [f"--gin={FILE}", f"--import={module}", *(f"--set={setting}" for setting in overrides)]
    assert main(["check", *options]) == main(["train", *options, f"--out={tmp_path}/run"]) == 0
    assert "import own_network_of_auto\n" in (tmp_path / "run" / "config.gin").read_text()
    assert (tmp_path / "run" / module.name).read_text() == OWN_NETWORK


def inputs_with_and_without_margin(*overrides):
    for margin in ([], ["Data.margin=0"]):
        data = experiment_for(FILE, *overrides, *margin).data
        yield data.prepare(data.first_samples(512), torch.device("cpu"))[0]


def test_the_margin_moves_only_black_and_white(settings):
    widened, plain = inputs_with_and_without_margin(*settings)
    assert torch.equal(widened.clamp(-1, 1), plain)
    for bound in (-1, 1):
        assert widened[plain == bound].unique().tolist() == [pytest.approx(1.15 * bound)]


def test_g_gets_its_updates_however_often_it_is_scored(settings, tmp_path):
    overrides = [*settings, NO_PICTURES, "EarlyStopping.gain=0.9", "EarlyStopping.updates=15"]
    run = cafm.train(FILE, overrides, tmp_path)
    # It stops at the first score after G's 15th update. G takes at most 4 of the 10 steps between scores.
    assert 15 <= summary(run)["updates"]["generator"] < 15 + 4
    assert summary(run)["steps"] == max(scores(run))


def test_arrays_get_no_margin(settings, tmp_path):
    np.save(tmp_path / "signals.npy", 5 * np.random.default_rng(0).normal(size=(40, 2, 12)).astype("float32"))
    assert main(["pack", f"{tmp_path}/signals.npy", f"{tmp_path}/shards", "--raw", "--workers=1"]) == 0
    data = f"DATA={tmp_path}/shards"
    fm = cafm.train("gin/small/arrays/fm.gin", [*SHORT, data, "STEPS=2", "Heun.steps=2"], tmp_path / "fm")
    overrides = [*settings, data, f"INIT={fm}", NO_PICTURES, "STEPS=10"]
    assert torch.equal(*inputs_with_and_without_margin(*overrides))
    assert len(scores(cafm.train(FILE, overrides, tmp_path / "auto"))) == 2


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("Evaluation.every=None", "EarlyStopping needs scores"),
        ("discriminator/Optimizer.method=@Bounded()", "generator/Optimizer.method"),
        ("Replay.objective=@FM()", "must be @CAFM"),
    ],
)
def test_parts_that_do_not_fit_are_refused(settings, override, message):
    with pytest.raises(UsageError, match=message):
        experiment_for(FILE, *settings, override)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "lora"), [("ddpm", None), ("flux", 2), ("sdxl", None)])
def test_pipelines_with_captions_latents_and_aspect_ratios(name, lora, tiny, photos, tmp_path):
    packing = ["--size=32"] if name == "ddpm" else ["--size=32", "--buckets"]
    packing += [f"--pipeline={tiny(name)}", "--encode-captions"] if name == "flux" else []
    assert main(["pack", str(photos), f"{tmp_path}/shards", "--workers=1", *packing]) == 0
    overrides = [f"INIT={tiny(name)}", f"DATA={tmp_path}/shards", *SMALL, *EAGER, f"LORA={lora}", "STEPS=10"]
    overrides += ["BATCH=2", "Evaluation.samples=6", "Scheduler.steps=2", "Execution.previews=1"]
    run = cafm.train(FILE, overrides, tmp_path / "run")
    assert summary(run)["updates"]["generator"] and result(run) == min(scores(run).values())
    assert (run / "comparison.png").exists() and cafm.load(run).sample(None).isfinite().all()


@pytest.mark.parametrize("latents", [False, True])
def test_buckets_are_scored_at_the_commonest_ratio_without_repeats(latents, tiny, tmp_path):
    random = np.random.default_rng(0)
    for n, size in enumerate([(40, 120)] * 9 + [(120, 40)] * 5 + [(50, 50)]):
        Image.fromarray(random.integers(256, size=(*size, 3), dtype=np.uint8)).save(tmp_path / f"{n}.png")
        (tmp_path / f"{n}.txt").write_text(f"photo {n}")
    packing = ["--size=32", "--buckets", "--workers=1", *[f"--pipeline={tiny('sd3')}"] * latents]
    assert main(["pack", str(tmp_path), f"{tmp_path}/shards", *packing]) == 0
    overrides = [f"INIT={tiny('sd3')}", f"DATA={tmp_path}/shards", *SMALL, NO_PICTURES, "Shards.workers=0"]
    overrides += ["STEPS=1", "BATCH=1", "Evaluation.samples=6", "Scheduler.steps=1"]
    part = experiment_for(FILE, *overrides).evaluation.reference
    assert part.shape == (3, 16, 64) and sorted(part.conditions(part.count)) == [
        f"photo {n}" for n in range(9)
    ]
    assert main(["check", f"--gin={FILE}", *(f"--set={setting}" for setting in overrides)]) == 0
    stored = json.loads((cafm.train(FILE, overrides, tmp_path / "run") / "scores.json").read_text())
    assert stored["reference"]["count"] == 9 and stored["protocol"]["shape"] == [4, 2, 8]


@pytest.mark.slow
def test_two_ranks_resume_exactly(settings, tmp_path):
    overrides = [*settings, "STEPS=30", "EarlyStopping.patience=9", "Execution.previews=2"]
    for parallel in ("ddp", "fsdp"):
        runs = [tmp_path / f"{parallel}-{name}" for name in ("unbroken", "resumed")]
        for run, faults in zip(runs, ({}, {"FAULT": "1 step 14 SIGTERM", "RESUME": "1"}), strict=True):
            finish(
                start([(FILE, [*overrides, f"PARALLEL={parallel}"], run)], on_loopback(free_port()), **faults)
            )
        assert_identical(*map(saved_state, runs))
        assert result(runs[0]) == result(runs[1]) == min(scores(runs[0]).values())
        assert all(torch.isfinite(tensor).all() for tensor in read_weights(runs[1]).tensors.values())


def test_the_study_scores_every_run_in_features_that_did_not_stop_it(init, tiny_dinov2, tmp_path):
    overrides = [f"INIT={init}", "DATA=digits", "REFERENCE=digits-test", "Study.seeds=[1]", "Study.workers=1"]
    overrides += ["Run.network=@MLP", "Heun.steps=2", "Euler.steps=2", "EQUAL_TIME=3", NO_PICTURES]
    overrides += [f"fm/DINOv2.weights={tiny_dinov2}", "fm/DINOv2.size=56", "fm/Evaluation.samples=16"]
    overrides += [f"auto/{setting}" for setting in (*SMALL, *EAGER, "EarlyStopping.gain=0.9")]
    for _ in range(2):
        cafm.train("gin/studies/auto.gin", overrides, tmp_path)
    with (tmp_path / "results.csv").open() as file:
        rows = {row["run"]: float(row["fd_dinov2"]) for row in csv.DictReader(file)}
    assert len(set(rows.values())) == len(rows) == 6
    own = json.loads((tmp_path / "auto-seed=1" / "scores.json").read_text())
    assert own["reference"]["name"] == "a part of digits" and own["extractor"]["name"] == "RandomFeatures"
    assert len(list((tmp_path / "auto-seed=1").glob("scores-*.json"))) == 1
