"""The paper's recipes with the settings that they ship with. Only sizes are reduced."""

import csv

import pytest
import torch
from PIL import Image

import cafm
from cafm.cli import main
from cafm.config.config import Config
from cafm.parallel.world import World
from cafm.studies.plan import Plan, is_study
from cafm.training import costs
from cafm.training.experiment import assemble
from cafm.training.logs import read_metrics
from tests.helpers import FIXTURES, ROOT, experiment_for
from tests.parallel.launch import finish, free_port, on_loopback, saved_state, start

BATCH = ["BATCH=8", "MICRO_BATCH=2", "Execution.previews=2"]  # two passes on each of two ranks
SIT = [f"INIT={FIXTURES}/parity/sit_generator.safetensors", "SiT.heads=2", "Shards.size=64"]
JIT = [f"INIT={FIXTURES}/parity/jit_generator.safetensors", "JiT.context_start=1", "Shards.size=16"]
FRESH_SIT = ["SiT.width=24", "SiT.depth=2", "SiT.heads=2", "Shards.size=64"]
# By file: how its data is packed, its sizes, and the format that it is exported in.
RECIPES = {
    "sit_xl2": ("images", [*SIT, "STEPS=18", "WARMUP=1"], "sit"),
    "sit_xl2_fm": ("latents", [*SIT, "STEPS=5"], "sit"),
    "sit_b2_scratch": ("latents", [*FRESH_SIT, "STEPS=5"], "sit"),
    "sit_b2_afm": ("latents", [*FRESH_SIT, "STEPS=5"], None),
    "sit_b2_afm_steps": ("latents", [*FRESH_SIT, "STEPS=5"], None),
    "jit_h16": ("pixels", [*JIT, "STEPS=18", "WARMUP=1"], "jit"),
    "jit_h16_fm": ("pixels", [*JIT, "STEPS=5"], "jit"),
    "zimage": ("captions", ["Shards.size=48", "STEPS=5", "cafm/STEPS=18", "cafm/WARMUP=1"], "diffusers"),
}
PACKING = {
    "images": ["--size=64"],
    "latents": ["--size=64", "--vae"],
    "pixels": ["--size=16"],
    "captions": ["--size=48", "--buckets"],
}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """Packs 32 real digits, in three shapes and with captions of very unequal lengths."""
    root = tmp_path_factory.mktemp("recipes")
    digits = next(cafm.make("Shards", path="digits").once(32))
    for n, (x, label) in enumerate(zip(digits["x"], digits["label"].tolist(), strict=True)):
        path = root / "photos" / str(label) / f"{n}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(x[0].numpy()).resize([(64, 64), (128, 64), (64, 128)][n % 3]).save(path)
        path.with_suffix(".txt").write_text(f"a handwritten {label}" + ", in white on black" * (n % 4 * 7))

    def pack(kind):
        assert main(["pack", f"{root}/photos", f"{root}/{kind}", "--workers=1", *PACKING[kind]]) == 0
        return root / kind

    return pack


def full_size_runs(file):
    config = Config.load([file], ["INIT=None", "DATA=None"])
    configs = [job.config for job in Plan(config).jobs] if is_study(config) else [config]
    return [assemble(config, strict=False) for config in configs]


def test_every_file_at_the_papers_scale_is_covered():
    assert {path.stem for path in (ROOT / "gin").glob("*.gin")} - {*RECIPES} == {
        "auto",  # in training/test_auto.py
        "base",
        "diffusers",  # in components/families/test_diffusers.py
        "fashion",
        "quickstart",
    }


@pytest.mark.parametrize("name", RECIPES)
def test_a_gpu_compiles_the_recipe_at_full_size(name, monkeypatch):
    monkeypatch.setattr(costs, "can_compile", lambda _: True)
    for experiment in full_size_runs(f"gin/{name}.gin"):
        assert experiment.execution.compile is None
        assert costs.worth_compiling(experiment, World(torch.device("cuda")))


@pytest.mark.slow
@pytest.mark.skipif(not costs.can_compile("cpu"), reason="needs a C++ compiler")
@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_trains_stops_resumes_samples_and_exports(name, shards, tmp_path, request):
    packing, sizes, format = RECIPES[name]
    overrides = [f"DATA={shards(packing)}", *BATCH, *sizes, "Execution.compile=True"]
    if name == "zimage":
        overrides.append(f"INIT={request.getfixturevalue('tiny_pipeline')}")
    out = tmp_path / "out"
    ranks = start(
        [(f"gin/{name}.gin", overrides, out)],
        on_loopback(free_port()),
        FAULT="1 step 2 SIGTERM",
        RESUME="1",
        CAFM_TIMEOUT="900",
    )
    output = finish(ranks, timeout=1800)

    runs = [out]
    if name == "zimage":
        with (out / "results.csv").open() as file:
            assert [row["status"] for row in csv.DictReader(file)] == ["finished"] * 3
        runs = [out / run for run in ("fm", "fm_control", "cafm")]
    assert output.count("Resuming from step 3") == len(runs)
    for run in runs:
        rows = read_metrics(run / "metrics.jsonl")
        assert not any(value for row in rows for key, value in row.items() if key.endswith("/skipped"))
        assert rows[-1]["generator/gradient_norm"] > 0 and list((run / "samples").glob("step-*.png"))
        assert all(tensor.isfinite().all() for tensor in saved_state(run).values())
    assert main(["sample", str(runs[-1]), f"--out={tmp_path}/pictures", "--count=2"]) == 0
    assert format is None or main(["export", str(runs[-1]), f"--format={format}"]) == 0


@pytest.mark.parametrize(
    ("file", "rate", "betas"), [("sit_xl2_fm", 1e-4, (0.9, 0.999)), ("jit_h16_fm", 2e-4, (0.9, 0.95))]
)
def test_the_controls_have_the_authors_optimizers(file, rate, betas):
    experiment = experiment_for(f"gin/{file}.gin")
    (optimizer,) = experiment.optimizers.values()
    assert (optimizer.rate, optimizer.betas, optimizer.clip, experiment.run.ema) == (
        rate,
        betas,
        None,
        0.9999,
    )


def test_one_step_afm_has_the_authors_networks_and_refuses_more_steps():
    experiment = experiment_for("gin/sit_b2_afm.gin")
    (_, generator), (_, discriminator) = experiment.networks
    assert generator.prediction == "data" and isinstance(discriminator.blocks[0].norm1, torch.nn.LayerNorm)
    names = [*generator.state_dict(), *discriminator.state_dict()]
    assert not [name for name in names if name.startswith(("t_embedder", "span_embedder"))]
    assert [optimizer.clip for optimizer in experiment.optimizers.values()] == [50, 50]
    with pytest.raises(cafm.UsageError, match="sit_b2_afm_steps"):
        experiment_for("gin/sit_b2_afm.gin", "JUMPS=4")


@pytest.mark.parametrize(("name", "head"), [("SiT", "final_layer.1.weight"), ("JiT", "proj_out.1.weight")])
def test_a_fresh_head_has_the_spread_of_a_linear_layer(name, head):
    torch.manual_seed(0)
    sizes = {"JiT": {"context_start": 0}}.get(name, {})
    network = cafm.make(name, shape=(3, 16, 16), output="scalar", depth=1, **sizes)
    expected = torch.nn.Linear(768, 100).weight.std().item()
    assert network.state_dict()[head].std().item() == pytest.approx(expected, rel=0.1)
