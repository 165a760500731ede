"""Runs that train adapters on one frozen base."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors import safe_open

import cafm
from cafm.cli import main
from cafm.core import registry
from cafm.core.state_dicts import tensors_of
from cafm.derivatives import reverse_mode
from cafm.derivatives.structure import structure_of
from cafm.evaluation.identity import model_digest
from cafm.models.adapters import BASE_MARK, DOWN, UP, base_name
from cafm.models.files import read_weights, write_model
from cafm.models.lora import merged
from cafm.training.memory import estimate
from cafm.utils.base_weights import base_slots
from cafm.utils.errors import UsageError
from tests.helpers import (
    FIXTURES,
    ON_DIGITS,
    SHORT,
    assert_identical,
    experiment_for,
    final_state,
    labels,
    randomized,
    trainer_for,
)
from tests.parallel.launch import finish, free_port, on_loopback, saved_state, start
from tests.tangled import Unlisted
from tests.training.lora.helpers import CAFM, FM, settings, write_base


def velocities(model):
    x = torch.randn(3, *model.shape, generator=torch.Generator().manual_seed(0))
    return model.velocity(x, 0.4, [0, 1, None])


def test_one_base_in_bf16_serves_g_its_ema_and_d(base):
    trainer = trainer_for(CAFM, *settings(base, "PRECISION=bf16", "Execution.recompute=True"))
    models = [trainer.model.generator.network, *(player.model.network for player in trainer.players.values())]
    ema, g, d = ({base_name(slot): slot.tensor for slot in base_slots(model)} for model in models)
    assert ema.keys() == g.keys() and d.keys() == {name for name in g if not name.startswith("final_layer")}
    assert all(ema[name] is g[name] for name in g) and all(d[name] is g[name] for name in d)
    assert {tensor.dtype for name, tensor in g.items() if name.startswith("blocks")} == {torch.bfloat16}
    assert {p.dtype for model in models for p in model.parameters()} == {torch.float32}
    torch.testing.assert_close(velocities(trainer.model), velocities(cafm.load(base)), atol=0.05, rtol=0.05)
    assert len({structure_of(block.wrapped_stage) for block in models[1].blocks}) == 1  # compiled once


@pytest.mark.parametrize("network", ["SiT", "JiT"])
@pytest.mark.parametrize("recompute", [False, True])
def test_ds_gradients_are_those_of_its_merged_weights(network, recompute, tmp_path):
    """With W + B·A in a network without adapters, the chain rule gives theirs. D's last block takes a shortcut."""
    given = settings(write_base(tmp_path / "base.safetensors", network), "PRECISION=float64", network=network)
    ours = trainer_for(CAFM, *given, f"Execution.recompute={recompute}").players["discriminator"]
    theirs = trainer_for(CAFM, *given, "LORA=None").players["discriminator"]
    trained = tensors_of(randomized(ours.model))
    layers = [name.removesuffix(DOWN) for name in trained if name.endswith(DOWN)]
    with torch.no_grad():
        for name in trained.keys() & theirs.parameters.keys():
            theirs.parameters[name].copy_(trained[name])
        for layer in layers:
            theirs.parameters[f"{layer}.weight"] += trained[layer + UP] @ trained[layer + DOWN]
    x, w = torch.randn(2, 2, 1, 14, 14, dtype=torch.float64)
    for player in (ours, theirs):
        logits = reverse_mode(
            player.model.network, x, x[:, 0, 0, 0].sigmoid(), labels([0, 1]), w[None]
        ).logits
        logits.square().sum().backward()
    assert len(layers) == 10
    for layer in layers:
        whole = theirs.parameters[f"{layer}.weight"].grad
        torch.testing.assert_close(ours.parameters[layer + UP].grad, whole @ trained[layer + DOWN].T)
        torch.testing.assert_close(ours.parameters[layer + DOWN].grad, trained[layer + UP].T @ whole)


def test_files_hold_only_what_is_trained(run, base):
    stored, frozen = read_weights(run), read_weights(base).tensors
    assert stored.card["format"] == 2 and stored.lora["rank"] == 2 and stored.lora["base"] == str(base)
    assert stored.tensors.keys() & frozen.keys() == {"y_embedder.embedding_table.weight"}
    assert all(tensor.any() for tensor in stored.tensors.values())
    state = final_state(run)
    assert not [name for name in state if name.endswith(("qkv.weight", "pos_embed"))]
    assert (
        bytes(state[f"discriminator/weights/network.{BASE_MARK}"].tolist()).hex() == stored.lora["checksum"]
    )


def test_resuming_is_exact_also_after_the_base_has_moved(run, base, tmp_path):
    first = shutil.copy(base, tmp_path / "first.safetensors")
    folder = cafm.train(CAFM, settings(first, "STEPS=5"), tmp_path / "run")
    moved = first.rename(tmp_path / "moved.safetensors")
    with pytest.raises(UsageError, match="lora_base=PATH"):
        cafm.train(CAFM, settings(first), folder)
    cafm.train(CAFM, settings(first, f"Run.lora_base={moved}"), folder)
    assert_identical(final_state(folder), final_state(run))
    assert velocities(cafm.load(folder)).equal(velocities(cafm.load(run)))


def test_a_moved_base_can_be_named_and_a_changed_one_is_refused(tmp_path):
    base = write_base(tmp_path / "base.safetensors")
    run = cafm.train(CAFM, settings(base), tmp_path / "run")
    expected, moved = velocities(cafm.load(run)), base.rename(tmp_path / "moved.safetensors")
    with pytest.raises(UsageError, match="--base"):
        cafm.load(run)
    assert velocities(cafm.load(run, base=moved)).equal(expected)
    sample = ["sample", str(run), "--count=2", "--steps=1", f"--out={tmp_path / 'samples'}"]
    assert (main(sample), main([*sample, f"--base={moved}"])) == (2, 0)

    write_base(base, seed=1)
    with pytest.raises(UsageError, match="other weights"):
        cafm.load(run)
    with pytest.raises(UsageError, match="other weights"):
        cafm.train(CAFM, settings(run), tmp_path / "next")
    train = ["train", f"--gin={CAFM}", f"--out={run}", *(f"--set={s}" for s in settings(base, "STEPS=9"))]
    before = final_state(run)
    assert main([*train, "--accept=INIT"]) == 2
    assert_identical(final_state(run), before)
    with pytest.raises(UsageError, match="other weights"):
        cafm.train(CAFM, settings(base, f"Run.discriminator_init={run}"), tmp_path / "next")


def test_samples_and_scores_know_the_base(tmp_path, base):
    other = write_base(tmp_path / "other.safetensors", seed=1)
    models = [trainer_for(CAFM, *settings(path)).model for path in (base, other)]
    models[1].generator.network.y_embedder = models[0].generator.network.y_embedder
    assert model_digest(models[0]) != model_digest(models[1])


def test_it_serves_as_init_with_and_without_adapters(run, base, tmp_path):
    expected = velocities(cafm.load(run))
    assert not torch.allclose(expected, velocities(cafm.load(base)), atol=1e-3)
    for lora in ("LORA=2", "LORA=None"):
        torch.testing.assert_close(velocities(trainer_for(CAFM, *settings(run, lora)).model), expected)
    with pytest.raises(UsageError, match="adapters of rank 2"):
        experiment_for(CAFM, *settings(run, "LORA=4"))

    parent = shutil.copytree(run, tmp_path / "parent")
    child = cafm.train(CAFM, settings(parent), tmp_path / "child")
    shutil.rmtree(parent)
    for steps in (7, 8):
        cafm.train(CAFM, settings(parent, f"STEPS={steps}"), child)
    assert read_weights(child).lora["base"] == str(base)


def test_a_whole_export_has_the_adapters_added(run, tmp_path):
    whole = merged(read_weights(run))
    write_model(tmp_path / "whole.safetensors", whole.tensors, whole.card)
    assert whole.card["format"] == 1
    torch.testing.assert_close(
        velocities(cafm.load(tmp_path / "whole.safetensors")), velocities(cafm.load(run))
    )
    assert (
        main(["export", str(run), "--format=lora", f"--out={tmp_path / 'lora'}"]) == 2
    )  # SiT has no pipeline


def test_a_discriminator_of_its_own_is_trained_in_full(base):
    trainer = trainer_for(CAFM, *settings(base, "Run.discriminator=@ConvNet"))
    assert base_slots(trainer.players["generator"].model)
    assert not base_slots(trainer.players["discriminator"].model)


@pytest.mark.slow
def test_a_study_checks_and_trains_adapters_on_a_run_of_its_own(tmp_path):
    study = tmp_path / "study.gin"
    lines = ["Study.runs = ['a', 'b', 'c', 'd']", f"Trial.file = '{FM}'", "b/LORA = 2", "c/LORA = 2"]
    study.write_text("\n".join([*lines, *(f"{b}/Trial.init = '{a}'" for a, b in ("ab", "bc", "cd"))]))
    folder = cafm.train(study, [*SHORT, "STEPS=2", "REFERENCE=None", *ON_DIGITS["MLP"]], tmp_path / "study")
    ranks = {
        path.relative_to(folder).parts[0]: read_weights(path).lora
        for path in folder.rglob("model.safetensors")
    }
    assert {name: lora and lora["rank"] for name, lora in ranks.items()} == {
        "a": None,
        "b": 2,
        "c": 2,
        "d": None,
    }


@pytest.mark.slow
def test_a_branch_continues_the_adapters_and_a_teacher_has_them_added(run, base, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_COMPONENTS", registry.components())
    longer = cafm.train(CAFM, settings(base, "STEPS=9"), tmp_path / "longer")
    branch = cafm.train(CAFM, settings(base, "STEPS=9", f"BRANCH={run}"), tmp_path / "branch")
    assert velocities(cafm.load(branch)).equal(velocities(cafm.load(longer)))

    class Taught(registry.find("FM").cls):
        def models(self, build):
            return super().models(build) | {"teacher": build.teacher()}

    cafm.register("objective")(Taught)
    trainer = trainer_for(FM, *SHORT, *ON_DIGITS["SiT"], f"INIT={run}", "LORA=2", "Run.objective=@Taught()")
    teacher = replace(trainer.model, generator=trainer.frozen["teacher"])
    torch.testing.assert_close(velocities(teacher), velocities(cafm.load(run)))


@pytest.mark.slow
def test_two_ranks_give_the_numbers_of_one(base, tmp_path):
    exact = settings(base, "PRECISION=float64", "Optimizer.betas=(0.5, 0.9)", "MICRO_BATCH=2")
    cases = [["PARALLEL=ddp"], ["PARALLEL=fsdp"], ["PARALLEL=fsdp", "Execution.recompute=True"]]
    runs = [(CAFM, [*exact, *case], tmp_path / str(number)) for number, case in enumerate(cases)]
    finish(start(runs, on_loopback(free_port())))
    expected = saved_state(cafm.train(CAFM, exact, tmp_path / "alone"))
    for *_, folder in runs:
        torch.testing.assert_close(saved_state(folder), expected, rtol=1e-8, atol=1e-8)


def test_a_plain_module_that_lists_no_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_COMPONENTS", registry.components())
    cafm.register("network", "Adapted")(Unlisted)
    common = [*SHORT, "REFERENCE=None", "Run.network=@Adapted", "BATCH=2"]
    base = cafm.train(FM, [*common, "STEPS=1"], tmp_path / "base")
    more = ["STEPS=2", "WARMUP=0", "Alternating.ratio=1", "LORA=2", "Execution.recompute=True", "Run.ema=0"]
    run = cafm.train(CAFM, [*common, f"INIT={base}", *more], tmp_path / "run")
    found, whole = velocities(cafm.load(run)), trainer_for(FM, *common, f"INIT={run}").model
    torch.testing.assert_close(found, velocities(whole))
    assert not found.equal(velocities(cafm.load(base)))


def test_lora_without_init_is_refused():
    with pytest.raises(UsageError, match="Set INIT"):
        experiment_for(FM, "LORA=2")


def test_the_estimate_counts_the_base_once():
    small = ["SiT.size='S'", "SiT.depth=2", "MICRO_BATCH=1"]
    full, adapted = (experiment_for("gin/sit_xl2.gin", *small, f"LORA={rank}") for rank in (None, 2))
    base = adapted.lora.base_bytes
    assert base < estimate(adapted, 1).state < 0.35 * estimate(full, 1).state


def test_the_stored_format_still_opens():
    folder = FIXTURES / "lora-v2"
    with safe_open(folder / "model.safetensors", "pt") as file:
        assert json.loads(file.metadata()["cafm"])["format"] == 2
    model = cafm.load(folder, base=folder / "base.safetensors")
    found = model.velocity(torch.ones(1, *model.shape), 0.5, 3).flatten()[:4]
    torch.testing.assert_close(found, torch.tensor(json.loads((folder / "velocity.json").read_text())))
