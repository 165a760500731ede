import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from PIL import Image

import cafm
from cafm.evaluation.sampling.job import write_samples
from cafm.evaluation.stored import open_samples
from cafm.parallel.world import World
from tests.gaussians import gaussian_model, quick_image_model

ALONE = World(torch.device("cpu"))
LABELS = [i % 4 for i in range(11)]


def stored(folder):
    samples = open_samples(str(folder), None, None, 0)
    return samples.subset(samples.count, lambda x: x)


@pytest.mark.parametrize("format", ["png", "npz"])
def test_an_interrupted_job_resumes_with_another_batch(tmp_path, format):
    model = quick_image_model()
    calls = model.generator.network.calls

    def interrupt(*_):
        if len(calls) == 2:
            raise KeyboardInterrupt

    with model.generator.register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        write_samples(model, tmp_path, LABELS, ALONE, format, seed=5, batch=4)
    with pytest.raises(cafm.UsageError, match="unfinished"):
        stored(tmp_path)
    write_samples(model, tmp_path, LABELS, ALONE, format, seed=5, batch=9)
    write_samples(model, tmp_path, LABELS, ALONE, format, seed=5)
    assert [batch for _, batch in calls] == [4, 4, 7, 7]
    x, labels = stored(tmp_path)
    assert torch.equal(x, model.sampling.to_bytes(model.sample(LABELS, seed=5)))
    assert labels.tolist() == LABELS
    assert Image.open(tmp_path / "grid.png").width == 4 * 58 - 2
    assert not (tmp_path / "parts").exists()


def test_gaps_that_other_ranks_left_are_filled(tmp_path, monkeypatch):
    model = quick_image_model()
    with monkeypatch.context() as patch:
        patch.setattr(
            "cafm.evaluation.sampling.job.Share.of",
            lambda count, _: cafm.parallel.share.Share(count, 2, 1, 2),
        )
        with pytest.raises(cafm.UsageError, match="lacks 6 samples"):
            write_samples(model, tmp_path, LABELS, ALONE, "npz")
    write_samples(model, tmp_path, LABELS, ALONE, "npz")
    assert torch.equal(stored(tmp_path).x, model.sampling.to_bytes(model.sample(LABELS)))


def test_the_archive_is_adms_and_never_sorted_by_class(tmp_path):
    model = quick_image_model(labels="sorted")
    labels = model.sampling.conditions(model.conditioner, 40, 0)
    arrays = np.load(write_samples(model, tmp_path, labels, ALONE, "npz", batch=16))
    expected = model.sampling.to_bytes(model.sample(labels)).permute(0, 2, 3, 1).numpy()
    assert arrays["arr_0"].dtype == np.uint8
    assert np.array_equal(arrays["arr_0"], expected[arrays["index"]])
    assert sorted(arrays["index"]) == list(range(40))
    assert arrays["arr_1"].tolist() == [labels[i] for i in arrays["index"]] != labels


def test_packing_holds_far_less_than_the_archive(tmp_path):
    model = gaussian_model((3, 64, 64), sampler=cafm.make("Euler", steps=1))
    model.sample(0)
    tracemalloc.start()
    archive = write_samples(model, tmp_path, [0] * 1500, ALONE, "npz", batch=16)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < archive.stat().st_size / 3


def test_vectors_go_to_an_archive(tmp_path):
    model = gaussian_model(classes=0)
    assert np.array_equal(
        np.load(write_samples(model, tmp_path, [None] * 5, ALONE))["arr_0"], model.sample([None] * 5)
    )
    with pytest.raises(cafm.UsageError, match="not images"):
        write_samples(model, tmp_path / "other", [None], ALONE, "png")


def test_a_folder_never_mixes_jobs(tmp_path):
    model = quick_image_model()
    write_samples(model, tmp_path, LABELS, ALONE)
    with pytest.raises(cafm.UsageError, match="differ in: seed, guidance"):
        write_samples(model.with_sampling(guidance=2), tmp_path, LABELS, ALONE, seed=1)
    with FileLock(tmp_path / ".lock"), pytest.raises(cafm.UsageError, match="Another job"):
        write_samples(model, tmp_path, LABELS, ALONE)
    with pytest.raises(cafm.UsageError, match="not empty"):
        write_samples(model, tmp_path / "images", LABELS, ALONE)
    model.generator.network.means.data += 1
    with pytest.raises(cafm.UsageError, match="differ in: model"):
        write_samples(model, tmp_path, LABELS, ALONE)


def test_samples_that_are_not_finite_are_never_saved(tmp_path):
    model = quick_image_model()
    model.generator.network.means.data[2] = torch.nan
    with pytest.raises(cafm.UsageError, match="not all finite"):
        write_samples(model, tmp_path, LABELS, ALONE)
    assert not list(tmp_path.rglob("*.png"))


def test_a_stored_folder_of_version_1_opens(tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "fixtures" / "samples-v1", tmp_path / "samples")
    samples = open_samples(str(tmp_path / "samples"), None, None, 0)
    assert (samples.count, samples.shape, samples.labels.tolist()) == (2, (3, 4, 4), [0, 1])
    assert samples.protocol["sampler"] == "Euler(steps=2, shift=1)"
