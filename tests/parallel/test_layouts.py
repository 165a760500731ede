"""Real ranks give the single process's numbers."""

import re
import shutil
import sys

import pytest
import torch
from safetensors.torch import save_file

import cafm
from cafm.training.costs import can_compile, parameter_count
from cafm.training.logs import read_metrics
from cafm.training.memory import estimate_storage
from tests.helpers import ON_DIGITS, SHORT, SHORT_CAFM, experiment_for, randomized
from tests.parallel.launch import assert_close, finish, free_port, on_loopback, start

CAFM = "gin/small/cafm.gin"
# With β₁ above 0 the first moments hold every step's gradients. Clipping acts at some steps.
EXACT = ["PRECISION=float64", "Optimizer.betas=(0.5, 0.9)", "Optimizer.clip=3"]
RECIPES = {
    "reverse": (CAFM, "JiT", SHORT_CAFM),
    "sit": (CAFM, "SiT", [*SHORT_CAFM, "DISCRIMINATOR_NORM=layer", "CAFM.regularizers=[@R1()]"]),
    "forward": (CAFM, "JiT", [*SHORT_CAFM, "JVP.mode=forward"]),
    "separate": (CAFM, "SiT", [*SHORT_CAFM, "CAFM.formulation=@Separate"]),
    "naive": (CAFM, "SiT", [*SHORT_CAFM, "CAFM.formulation=@Naive"]),
    "afm": ("gin/small/afm.gin", "SiT", [*SHORT, "JUMPS=2"]),
    "fm": ("gin/small/fm.gin", "JiT", SHORT),
    "mlp": (CAFM, "MLP", SHORT_CAFM),
}
LAYOUTS = ["ddp", "fsdp"]
# (recipe, layout, activation checkpointing, micro-batch); a rank's share is 4
QUICK = [("reverse", layout, on, size) for layout in LAYOUTS for on in (False, True) for size in (4, 2)]
OTHERS = [
    (name, layout, on, 2)
    for name in list(RECIPES)[1:]
    for layout, on in (("ddp", True), ("fsdp", False), ("fsdp", True))
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """(recipe, overrides) → (gin file, all overrides, folder), starting from random weights."""
    root = tmp_path_factory.mktemp("layouts")
    for network in ON_DIGITS:
        generator = cafm.make(
            network, **experiment_for(CAFM, *ON_DIGITS[network]).networks[0][1]._spec.arguments
        )
        save_file(randomized(generator).state_dict(), root / f"{network}.safetensors")

    def describe(recipe, *overrides, exact=EXACT):
        file, network, own = RECIPES[recipe]
        folder = root / "-".join([recipe, *overrides]).replace("/", "_")
        return (
            file,
            [*own, *ON_DIGITS[network], *exact, f"INIT={root}/{network}.safetensors", *overrides],
            folder,
        )

    return describe


def on_two_ranks(run, recipe, layout, recompute, size):
    return run(recipe, f"PARALLEL={layout}", f"Execution.recompute={recompute}", f"MICRO_BATCH={size}")


@pytest.fixture(scope="module")
def quick(run):
    finish(start([on_two_ranks(run, *case) for case in QUICK], on_loopback(free_port())))


@pytest.fixture(scope="module")
def others(run):
    finish(start([on_two_ranks(run, *case) for case in OTHERS], on_loopback(free_port())))


@pytest.mark.parametrize(
    "case", [*QUICK, *(pytest.param(case, marks=pytest.mark.slow) for case in OTHERS)], ids=str
)
def test_two_ranks_give_the_gradients_of_one(run, case, request):
    request.getfixturevalue("quick" if case in QUICK else "others")
    assert_close(on_two_ranks(run, *case)[2], cafm.train(*run(case[0], f"MICRO_BATCH={case[3]}")))


@pytest.mark.slow
@pytest.mark.skipif(not can_compile("cpu"), reason="needs a C++ compiler")
def test_compiled_blocks_under_both_layouts(run):
    compiled = [run("mlp", f"PARALLEL={layout}", "Execution.compile=True") for layout in LAYOUTS]
    finish(start(compiled, on_loopback(free_port())))
    for *_, folder in compiled:
        assert_close(folder, cafm.train(*run("mlp", "MICRO_BATCH=4")))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_rank_holds_a_whole_discriminator_or_its_gradient(tmp_path):
    """Each of two ranks keeps half of the gradient, and a few blocks pass through it."""
    overrides = [
        *SHORT_CAFM,
        "STEPS=5",
        "MLP.depth=16",
        "MLP.width=512",
        "PARALLEL=fsdp",
        "Execution.recompute=True",
    ]
    environment = {"REPORT_MEMORY": "0", "MALLOC_MMAP_THRESHOLD_": "65536"}  # so that freed memory leaves
    output = finish(start([(CAFM, overrides, tmp_path)], on_loopback(free_port()), **environment))
    whole = 4 * parameter_count(experiment_for(CAFM, *overrides).models["discriminator"])
    assert max(map(int, re.findall(r"extra bytes (\d+)", output)[1:])) < whole


@pytest.mark.slow
def test_hybrid_sharding_on_four_ranks(run):
    hybrid = run("reverse", "PARALLEL=fsdp", "Execution.shard_ranks=2")
    output = finish(start([hybrid], on_loopback(free_port(), ranks=4), REPORT_LEFTOVERS="1"))
    assert re.findall(r"timeout: (\d+)", output) == ["120"] * 8  # CAFM_TIMEOUT, in both groups of each rank
    assert_close(hybrid[2], cafm.train(*run("reverse", "MICRO_BATCH=2")))


@pytest.mark.slow
def test_resuming_under_other_layouts_and_sharded_outputs(run):
    file, overrides, folder = run("reverse", "MICRO_BATCH=4", "SEED=0")
    outputs = [
        "Execution.preview_every=12",
        "Execution.previews=4",
        "Sampling.sampler=@Euler()",
        "Euler.steps=2",
    ]
    outputs += [
        "REFERENCE=digits-test",
        "Evaluation.extractor=@Identity()",
        "Evaluation.samples=9",
        "Evaluation.every=6",
    ]
    sharded = run("reverse", "MICRO_BATCH=4", "PARALLEL=fsdp", *outputs)[:2]
    halves = [
        run("reverse", f"PARALLEL={layout}", "PRECISION=bf16", "Execution.recompute=True", exact=())
        for layout in LAYOUTS
    ]
    legs = [
        (file, [*overrides, f"STEPS={steps}", f"PARALLEL={layout}"], folder)
        for steps, layout in ((6, "fsdp"), (9, "ddp"))
    ]
    finish(start([*legs, (*sharded, folder.with_name("sharded")), *halves], on_loopback(free_port())))

    assert_close(cafm.train(file, overrides, folder), cafm.train(*run("reverse", "MICRO_BATCH=4")))
    shutil.rmtree(folder)
    alone = cafm.train(sharded[0], sharded[1], folder)
    for name in ("model.safetensors", "best.safetensors"):
        torch.testing.assert_close(
            *(cafm.load(f / name).generator.state_dict() for f in (alone, folder.with_name("sharded")))
        )
    assert_close(folder.with_name("sharded"), alone)
    assert (alone / "samples/step-000000012.png").read_bytes() == (
        folder.with_name("sharded") / "samples/step-000000012.png"
    ).read_bytes()
    losses = [read_metrics(half[2] / "metrics.jsonl")[-1]["discriminator/loss"] for half in halves]
    assert losses[0] == pytest.approx(losses[1], rel=0.05)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_each_ddp_rank_stages_only_its_share_of_a_checkpoint(tmp_path):
    overrides = [*SHORT_CAFM, "STEPS=5", "MLP.depth=32", "MLP.width=256"]
    environment = {"REPORT_SAVING": "1", "MALLOC_MMAP_THRESHOLD_": "65536"}
    output = finish(start([(CAFM, overrides, tmp_path)], on_loopback(free_port()), **environment))
    whole = sum(file.stat().st_size for file in tmp_path.glob("checkpoints/*/*.safetensors"))
    taken = [int(size) / whole for size in re.findall(r"saving took (\d+)", output)]
    assert len(taken) == 2 and max(taken) < 0.65
    storage = estimate_storage(experiment_for(CAFM, *overrides), ranks=2)
    assert storage.checkpoint == pytest.approx(whole, rel=0.01)
    assert storage.disk == pytest.approx(
        3 * whole + (tmp_path / "model.safetensors").stat().st_size, rel=0.01
    )


@pytest.mark.slow
def test_a_sharded_study_frees_each_run_before_the_next(tmp_path):
    overrides = [*SHORT_CAFM, "PARALLEL=fsdp", "REFERENCE=None"]
    study = ("gin/ablations/fm_control.gin", overrides, tmp_path)
    output = finish(start([study], on_loopback(free_port()), REPORT_LEFTOVERS="1"))
    assert re.findall(r"left over: (\d+)", output) == ["0"] * 6
