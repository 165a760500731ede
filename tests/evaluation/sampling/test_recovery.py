"""A sampling job after damage, after a change of the model's parts, and beside the user's files."""

import json
import shutil
import sys
from dataclasses import replace
from importlib import import_module

import pytest
import torch

import cafm
from cafm import UsageError
from cafm.evaluation.identity import has_digest, model_digest
from cafm.evaluation.sampling.job import write_samples
from cafm.evaluation.sampling.record import SamplingRecord
from cafm.evaluation.stored import open_samples
from tests.disk import file_size_limit
from tests.evaluation.sampling.test_job import ALONE, LABELS, stored
from tests.gaussians import quick_image_model
from tests.helpers import FIXTURES
from tests.zimage import save_pipeline

SAMPLER = """
import cafm
import drift
@cafm.register("sampler")
class Drifting:
    def __call__(self, field, noise, draw):
        return noise * drift.RATE
"""


def interrupted(folder, format):
    """A job that has drawn eight of its samples."""
    model = quick_image_model()

    def interrupt(*_):
        if len(model.generator.network.calls) == 4:
            raise KeyboardInterrupt

    with model.generator.register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        write_samples(model, folder, LABELS, ALONE, format, batch=4)
    return model


def assert_right(folder, model):
    assert torch.equal(stored(folder).x, model.sampling.to_bytes(model.sample(LABELS)))


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-30], lambda data: data[:-60] + bytes(60), lambda _: b""]
)
@pytest.mark.parametrize("format", ["png", "npz", "npz of version 1"])
def test_damaged_samples_are_drawn_again(tmp_path, format, damage):
    model = interrupted(tmp_path, format[:3])
    if "version" in format:
        for part in (tmp_path / "parts").iterdir():
            part.rename(part.with_name(f"{part.name.rpartition('-')[0]}.npy"))
        record = json.loads((tmp_path / "sampling.json").read_text()) | {"version": 1}
        del record["parts"]
        (tmp_path / "sampling.json").write_text(json.dumps(record))
    first = min(tmp_path.glob("*/0*"))
    first.write_bytes(damage(first.read_bytes()))
    (leftover := first.with_name(f".77.partial.{first.name}")).touch()
    write_samples(model, tmp_path, LABELS, ALONE, format[:3], batch=9)
    assert model.generator.network.calls[-1][1] == (4 if format == "png" else 7) and not leftover.exists()
    assert_right(tmp_path, model)


@pytest.mark.parametrize("format", ["npz", "grid"])
def test_a_cut_result_is_not_called_complete(tmp_path, format):
    result = write_samples(quick_image_model(), tmp_path, LABELS, ALONE, format)
    result.write_bytes(result.read_bytes()[:100])
    with pytest.raises(UsageError, match="is damaged"):
        write_samples(quick_image_model(), tmp_path, LABELS, ALONE, format)


def test_the_users_files_in_a_jobs_folder_stay(tmp_path):
    model = interrupted(tmp_path, "npz")
    mine = [tmp_path / name for name in ("grid.png", "parts/notes.txt", "samples.npz")]
    for path in mine:
        path.write_text("mine")
    with pytest.raises(UsageError, match=r"samples\.npz is not from this job"):
        write_samples(model, tmp_path, LABELS, ALONE, "npz")
    mine[2] = mine[2].rename(tmp_path / "mine.npz")
    write_samples(model, tmp_path, LABELS, ALONE, "npz")
    assert [path.read_text() for path in mine] == ["mine"] * 3
    assert_right(tmp_path, model)


def test_a_full_disk_names_the_file_and_loses_nothing(tmp_path):
    model = interrupted(tmp_path, "npz")
    with file_size_limit(1000), pytest.raises(OSError, match=str(tmp_path)):
        write_samples(model, tmp_path, LABELS, ALONE, "npz")
    write_samples(model, tmp_path, LABELS, ALONE, "npz")
    assert_right(tmp_path, model)


@pytest.mark.parametrize(("part", "named"), [("vae", "decoder weights"), ("text_encoder", "conditioner")])
def test_a_job_knows_its_vae_and_text_encoder_by_content(tiny_pipeline, tmp_path, part, named):
    def sample(pipeline):
        model = cafm.load(pipeline).with_size(16, 16).with_sampling(sampler=cafm.make("Euler", steps=1))
        return write_samples(model, tmp_path / "out", ["a cat"], ALONE)

    moved = shutil.copytree(tiny_pipeline, tmp_path / "moved")
    assert sample(tiny_pipeline) == sample(moved)
    shutil.copytree(save_pipeline(tmp_path / "other", seed=1) / part, moved / part, dirs_exist_ok=True)
    with pytest.raises(UsageError, match=f"differ in: {named}"):
        sample(moved)


def test_a_job_knows_its_interpolant(tmp_path):
    write_samples(model := quick_image_model(), tmp_path, LABELS, ALONE)
    model.generator.interpolant = cafm.make("GVP")
    with pytest.raises(UsageError, match="differ in: interpolant"):
        write_samples(model, tmp_path, LABELS, ALONE)


def test_a_job_knows_the_code_of_a_users_components(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(cafm.core.registry, "_COMPONENTS", dict(cafm.core.registry.components()))
    (tmp_path / "drifting.py").write_text(SAMPLER)

    def sample(helper):
        (tmp_path / "drift.py").write_text(helper)
        for name in ("drift", "drifting"):
            sys.modules.pop(name, None)
        import_module("drifting")
        model = quick_image_model().with_sampling(sampler=cafm.make("Drifting"))
        return write_samples(model, tmp_path / "out", LABELS, ALONE)

    assert sample("RATE = 1") == sample("RATE = 1  # a comment changes nothing")
    with pytest.raises(UsageError, match="differ in: your components' code"):
        sample("RATE = 2")


def test_a_network_that_has_gained_a_parameter_is_the_same_model():
    model = quick_image_model()
    model.generator.network = cafm.make("MLP", shape=(2,), width=4)
    network, now = model.generator.network, model_digest(model)
    spec = network._spec
    network._spec = replace(spec, arguments=dict(list(spec.arguments.items())[:-1]))
    earlier, network._spec = model_digest(model), spec
    assert earlier != now and has_digest(model, earlier) and not has_digest(model, "0" * 64)


@pytest.mark.parametrize("wrong", [None, "text", [[]], {"a": 1}, 0.5])
def test_any_damage_to_the_record_is_a_message(tmp_path, wrong):
    record = json.loads((FIXTURES / "samples-v2" / "sampling.json").read_text())
    for key in ("version", "format", "count", "seed", "protocol", "finished", "class_names"):
        (tmp_path / "sampling.json").write_text(json.dumps(record | {key: wrong}))
        with pytest.raises(UsageError, match=r"sampling\.json is damaged"):
            SamplingRecord.read(tmp_path)


def test_a_stored_folder_of_version_2_opens():
    samples = open_samples(str(FIXTURES / "samples-v2"), None, None, 0)
    assert (samples.count, samples.shape, samples.labels.tolist()) == (2, (3, 4, 4), [0, 1])
