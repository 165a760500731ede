"""Optimizers, frozen models and components with state: what they compute, and that they resume exactly."""

import json
import shutil
from collections import deque

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict

import cafm
from cafm import UsageError
from cafm.core.state_dicts import tensors_of
from cafm.training.logs import read_metrics
from cafm.training.optimization import Optimization
from cafm.utils import nested
from tests.helpers import (
    CPU,
    FIXTURES,
    SHORT,
    assert_identical,
    experiment_for,
    final_state,
    relative_error,
    trainer_for,
)
from tests.parallel.launch import finish, free_port, on_loopback, saved_state, start

RUN = [*SHORT, "DATA=@Ring()"]
TORCH = ["SGD", "Adam", "NAdam", "Adagrad", "Adafactor", "ASGD", "Rprop", "Unusual"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    (folder / "fm.gin").write_text("import tests.training.own_parts\ninclude 'gin/toy/fm.gin'")
    (folder / "cafm.gin").write_text(
        "import tests.training.own_parts\ninclude 'gin/toy/cafm.gin'\nAlternating.ratio=1"
    )
    cafm.train(folder / "fm.gin", [*RUN, "MLP.width=12"], folder / "large")
    cafm.train(folder / "fm.gin", [*RUN, "MLP.width=8"], folder / "small")
    return folder


def resumed_and_unbroken(file, overrides, folder):
    cafm.train(file, [*RUN, *overrides, "STEPS=6"], folder / "resumed")
    runs = [cafm.train(file, [*RUN, *overrides], folder / name) for name in ("resumed", "unbroken")]
    assert_identical(*map(final_state, runs))
    return runs[0]


def component_state(run, rank=0):
    *_, last = sorted((run / "checkpoints").glob("step-*"))
    saved = nested.read(last / "state" / f"rank-{rank:05d}.safetensors", CPU)["components"]
    return {name: entry["state"] for name, entry in saved.items()}


@pytest.mark.parametrize("name", TORCH)
def test_torchs_optimizers_resume_exactly(files, tmp_path, name):
    resumed_and_unbroken(
        files / "fm.gin", ["Optimizer.method=@AnyTorch()", f"AnyTorch.name={name}"], tmp_path
    )
    cafm.check("AnyTorch", name=name)


def test_an_optimizer_gets_the_rate_and_skips_what_is_not_finite(files):
    weights = {name: torch.nn.Parameter(torch.zeros(1)) for name in "ab"}
    rate = cafm.make("Ramp", start=1, end=0, length=4)
    optimization = Optimization(
        cafm.make("Optimizer", rate=rate, method=cafm.make("AnyTorch", name="SGD")), weights
    )
    for step, skip in ((1, 0), (2, 1)):
        for weight in weights.values():
            weight.grad = torch.ones(1)
        optimization.step(step, torch.tensor(skip))
    assert [weight.item() for weight in weights.values()] == [-0.375, -0.75]
    with pytest.raises(UsageError, match="weight_decay has no effect: AnyTorch does not take it"):
        experiment_for(files / "fm.gin", "Optimizer.method=@AnyTorch()", "Optimizer.weight_decay=0.1")


def test_muon_takes_torchs_steps_on_matrices_and_adamws_on_the_rest():
    torch.manual_seed(0)
    shapes = {"hidden": (12, 5, 2, 2), "bias": (12,), "label_embedding": (3, 4)}
    ours = {name: torch.nn.Parameter(torch.randn(shape)) for name, shape in shapes.items()}
    before = {name: weight.detach().clone().view(len(weight), -1) for name, weight in ours.items()}
    theirs = {name: torch.nn.Parameter(weight.clone()) for name, weight in before.items()}
    muon = Optimization(cafm.make("Optimizer", rate=0.1, weight_decay=0.1, method=cafm.make("Muon")), ours)
    references = [
        torch.optim.Muon([theirs["hidden"]], 0.1, 0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([theirs["bias"], theirs["label_embedding"]], 0.1, weight_decay=0.1),
    ]
    for step in range(4):
        for name, weight in ours.items():
            weight.grad = torch.randn_like(weight)
            theirs[name].grad = weight.grad.clone().view_as(theirs[name])
        muon.step(step, torch.zeros(()))
        for reference in references:
            reference.step()
    for name, limit in {
        "hidden": 0.03,
        "bias": 1e-5,
        "label_embedding": 1e-5,
    }.items():  # torch's Muon is in bf16
        moved = ours[name].view_as(theirs[name]) - before[name]
        assert relative_error(moved, theirs[name].detach() - before[name]) < limit


def test_a_teacher_has_its_own_size_and_weights_and_stays_out_of_checkpoints(files, tmp_path):
    teacher = shutil.copytree(files / "large", tmp_path / "teacher")
    overrides = ["Run.objective=@Distill()", f"INIT={files / 'small'}", f"teacher/FrozenModel.init={teacher}"]
    trainer = trainer_for(files / "fm.gin", *RUN, *overrides)
    assert_identical(tensors_of(trainer.frozen["teacher"]), tensors_of(cafm.load(teacher).generator))
    run = resumed_and_unbroken(files / "fm.gin", overrides, tmp_path)
    assert final_state(run).keys() == final_state(files / "small").keys()

    moved = [*RUN, *overrides, f"teacher/FrozenModel.init={teacher.rename(tmp_path / 'moved')}", "STEPS=13"]
    cafm.train(files / "fm.gin", moved, run)
    with pytest.raises(UsageError, match=r"content of teacher/FrozenModel\.init has changed"):
        cafm.train(files / "fm.gin", [*moved, f"teacher/FrozenModel.init={files / 'small'}"], run)
    with pytest.raises(UsageError, match="trained on the interpolant Linear"):
        experiment_for(files / "fm.gin", *moved, "INIT=None", "Run.interpolant=@GVP()")


@pytest.mark.parametrize("declared", [True, False])
def test_a_teacher_with_inits_weights_gets_them_again_on_resuming(files, tmp_path, declared):
    init = shutil.copytree(files / "small", tmp_path / "init")
    overrides = ["Run.objective=@Distill()", f"Distill.declared={declared}", f"INIT={init}"]
    run = resumed_and_unbroken(files / "fm.gin", overrides, tmp_path)
    shutil.rmtree(init)
    with pytest.raises(UsageError, match="still needs INIT"):
        cafm.train(files / "fm.gin", [*RUN, *overrides, "STEPS=13"], run)


BACKBONE = ["CAFM.formulation=@OnBackbone", "backbone/FrozenModel.network=@MLP", "backbone/MLP.width=6"]


def test_a_backbone_inside_d_is_neither_trained_nor_saved(files, tmp_path):
    state = final_state(resumed_and_unbroken(files / "cafm.gin", BACKBONE, tmp_path))
    assert [name for name in state if name.startswith("discriminator/weights")] == [
        "discriminator/weights/scale"
    ]
    assert (state["discriminator/weights/scale"] != 1).all()


def test_a_component_sees_every_step_once_and_keeps_its_state(files, tmp_path):
    overrides = ["CAFM.regularizers=[@Recent()]", "Execution.log_every=1", "MICRO_BATCH=4"]
    run = resumed_and_unbroken(files / "cafm.gin", overrides, tmp_path)
    (state,) = component_state(run).values()
    rows = read_metrics(run / "metrics.jsonl")
    assert [(step, loss) for step, _, loss in state["seen"]] == [
        (row["step"] - 1, row.get("generator/loss", row.get("discriminator/loss"))) for row in rows
    ]
    assert [row["generator/updates"] for row in rows] == [step // 2 for step in range(1, 13)]


def test_saved_state_never_undoes_the_new_settings_of_a_branch(files, tmp_path):
    file, settings = files / "cafm.gin", [*RUN, "WARMUP=4", "generator/Optimizer.rate=@Decaying()"]
    warm = cafm.train(file, [*settings, "STEPS=4"], tmp_path / "warm")
    branch = cafm.train(file, [*settings, "Decaying.start=0.01", f"BRANCH={warm}"], tmp_path / "branch")
    unbroken = cafm.train(file, [*settings, "Decaying.start=0.01"], tmp_path / "unbroken")
    assert_identical(final_state(branch), final_state(unbroken))
    with pytest.raises(UsageError, match="settings of Decaying would be lost: they set rate"):
        cafm.train(file, [*settings, "STEPS=20", f"BRANCH={branch}"], tmp_path / "late")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (["Optimizer.method=@AnyTorch()", "AnyTorch.name=RMSprop"], "AnyTorch.options={'centered': True}"),
        (["Optimizer.method=@Muon()"], "Muon.exclude=['*readout*']"),
    ],
)
def test_an_optimizer_that_needs_other_state_starts_afresh_in_a_branch(
    files, tmp_path, caplog, before, after
):
    first = cafm.train(files / "fm.gin", [*RUN, *before, "STEPS=6"], tmp_path / "first")
    branch = cafm.train(files / "fm.gin", [*RUN, *before, after, f"BRANCH={first}"], tmp_path / "branch")
    assert "optimizer starts afresh" in caplog.text
    state = final_state(branch)
    assert state["generator/updates"] == 12
    assert {float(t.max()) for name, t in state.items() if "/step" in name} == {6}


@pytest.fixture
def with_modules(tmp_path):
    file = tmp_path / "modules.gin"
    file.write_text("import tests.training.module_parts\ninclude 'gin/toy/cafm.gin'\nAlternating.ratio=1")
    return file


@pytest.mark.parametrize(("name", "parameter"), [("Projected", "head.weight"), ("Listed", "heads.weight")])
def test_parameters_that_no_optimizer_would_train_are_refused(with_modules, name, parameter):
    with pytest.raises(UsageError, match=f"No optimizer would train the parameter {parameter} of {name}"):
        experiment_for(with_modules, *RUN, f"CAFM.regularizers=[@{name}()]")


def test_a_frozen_module_in_a_regularizer_resumes_exactly(with_modules, tmp_path):
    frozen = ["CAFM.regularizers=[@Projected()]", "Projected.frozen=True"]
    cafm.train(with_modules, [*RUN, *frozen], tmp_path / "run")
    before = component_state(tmp_path / "run")
    cafm.train(with_modules, [*RUN, *frozen, "STEPS=14"], tmp_path / "run")
    torch.testing.assert_close(component_state(tmp_path / "run"), before, rtol=0, atol=0)
    assert [list(state) for state in before.values()] == [["head.weight", "head.bias"]]


def test_the_buffers_of_an_objective_inside_another_are_saved(with_modules, tmp_path):
    with_modules.write_text(
        with_modules.read_text() + "\nRun.objective=@Replay()\nReplay.objective=@CountingCAFM()"
    )
    run = resumed_and_unbroken(with_modules, [], tmp_path)
    assert component_state(run)["Run.objective.objective:CountingCAFM"]["calls"] == 12


def test_a_checkpoint_of_version_2_still_resumes(tmp_path):
    run = shutil.copytree(FIXTURES / "run_v2", tmp_path / "run")
    before = component_state(run)
    cafm.train(run / "config.gin", ["STEPS=6"], run, accept=["own_parts.py"])
    assert json.loads((run / "summary.json").read_text())["updates"] == {"generator": 3, "discriminator": 3}
    ((earlier,), (later,)) = before.values(), component_state(run).values()
    assert later["seen"][:4] == earlier["seen"] and len(later["seen"]) == 6


LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
NESTS = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(LEAVES, inner),
    max_leaves=8,
)


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(NESTS)
def test_nested_state_comes_back_as_it_was(tmp_path_factory, state):
    path = tmp_path_factory.getbasetemp() / "state"
    path.write_bytes(nested.to_bytes(state))
    assert repr(nested.read(path, CPU)) == repr(state)


def test_nested_state_holds_tensors_and_refuses_objects(tmp_path):
    rows = TensorDict(x=torch.rand(3, 2).T.bfloat16(), batch_size=[2])
    state = deque([rows, np.arange(3), np.float32(0.5), {1, 2}, torch.tensor(1)], maxlen=7)
    (tmp_path / "state").write_bytes(nested.to_bytes(state))
    restored = nested.read(tmp_path / "state", CPU)
    assert repr(restored) == repr(state) and restored[0]["x"].equal(rows["x"])
    with pytest.raises(UsageError, match="cannot hold a Generator"):
        nested.to_bytes({"random": torch.Generator()})


@pytest.mark.slow
def test_two_sharded_ranks_resume_exactly_and_match_one_process(files, tmp_path):
    cases = {
        "muon": ("fm.gin", ["Optimizer.method=@Muon()"]),
        "adam": ("fm.gin", ["Optimizer.method=@AnyTorch()"]),
        "teacher": ("fm.gin", ["Run.objective=@Distill()", f"teacher/FrozenModel.init={files / 'large'}"]),
        "backbone": ("cafm.gin", BACKBONE),
        "state": ("cafm.gin", ["CAFM.regularizers=[@Recent()]"]),
    }
    stages = {"resumed": ["STEPS=6", "STEPS=12"], "unbroken": ["STEPS=12"]}
    runs = [
        (files / file, [*RUN, *more, "PARALLEL=fsdp", steps], tmp_path / name / kind)
        for name, (file, more) in cases.items()
        for kind, lengths in stages.items()
        for steps in lengths
    ]
    finish(start(runs, on_loopback(free_port())))
    for name, (file, more) in cases.items():
        resumed = saved_state(tmp_path / name / "resumed")
        assert_identical(resumed, saved_state(tmp_path / name / "unbroken"))
        if name != "state":  # whose loss depends on how the batch is shared
            alone = cafm.train(files / file, [*RUN, *more, "MICRO_BATCH=4"], tmp_path / name / "alone")
            torch.testing.assert_close(resumed, saved_state(alone), rtol=1e-3, atol=1e-5)
    (first,), (second,) = (component_state(tmp_path / "state" / "resumed", rank).values() for rank in (0, 1))
    assert first["seen"] == second["seen"] and not first["means"][0].equal(second["means"][0])
