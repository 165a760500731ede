"""Parquet files and remote data as the reference of scores."""

import numpy as np
import pytest
import torch

import cafm
from cafm.core.contracts.data import ArrayInfo
from cafm.evaluation.items import ItemSamples, reading_options
from cafm.evaluation.stored import open_samples, stated_arrays
from cafm.parallel.share import Share
from tests.data.helpers import numbered_png, pack, write_files, write_shards
from tests.data.packing.test_parquet import FIXTURE, stored, write


def content(what):
    samples = open_samples(str(what), 8, None, 0)
    (batch,) = samples.read(Share(samples.count, samples.count))
    labels = None if batch.labels is None else batch.labels.tolist()
    return batch.x.tolist(), labels, list(samples.class_names)


def test_parquet_files_are_a_reference(tmp_path):
    x, labels, names = content(FIXTURE)
    assert [image[0][0][0] for image in x] == [0, 1, 2, 3]
    assert (labels, names) == ([2, 0, 2, 0], ["odd", "unused", "even"])
    write(tmp_path / "data/a.parquet", {"p": ["x"], "q": ["y"]}, image=stored(range(4)), p=[0] * 4, q=[0] * 4)
    assert content(tmp_path) == content(tmp_path / "data/*.parquet") == (x, None, [])


def test_each_kind_of_reference_in_a_store_is_the_local_one(s3, tmp_path):
    folder = tmp_path / "all"
    write_shards(folder / "shards", [5, 4])
    write_files(folder / "photos", {f"{'ab'[n % 2]}/{n}.png": numbered_png(n) for n in range(4)})
    write(folder / "table/train.parquet", image=stored(range(4)), label=[1, 0, 1, 1])
    np.savez(folder / "adm.npz", np.arange(768, dtype=np.uint8).reshape(4, 8, 8, 3))
    address = s3.upload(folder)
    for name in ("shards", "photos", "table", "table/train.parquet", "adm.npz"):
        assert content(f"{address}/{name}") == content(folder / name)
        assert open_samples(f"{address}/{name}", 8, None, 0).name == f"{address}/{name}"


def test_a_remote_reference_is_known_by_its_content(server):
    def digest(count, query=""):
        write_shards(server.folder, [count])
        return open_samples(f"{server.url}/000.tar{query}", 8, None, 0).digest()

    assert digest(4) == digest(4, "?sig=1") != digest(5)


def test_statistics_and_packed_arrays_on_a_server(server, tmp_path):
    np.savez(tmp_path / "stats.npz", mu=np.zeros(3), sigma=np.eye(3))
    samples = open_samples(f"{server.url}/stats.npz?key=SECRET", None, None, 0)
    assert (
        samples.statistics["moments.covariance"].equal(torch.eye(3).double()) and "SECRET" not in samples.name
    )
    with pytest.raises(cafm.UsageError, match=r"missing\.npz cannot be fetched: HTTP Error 404"):
        open_samples(f"{server.url}/missing.npz", None, None, 0)
    np.save(tmp_path / "x.npy", np.random.default_rng(0).normal(size=(9, 2, 5)))
    assert pack(tmp_path / "x.npy", tmp_path / "p", "--raw") == 0
    assert stated_arrays(f"{server.url}/p") == stated_arrays(tmp_path / "p") is not None
    with pytest.raises(cafm.UsageError, match="images are scored against images"):
        open_samples(tmp_path / "p", 8, 3, 0)


def test_a_remote_table_is_read_by_the_models_columns(server):
    (server.folder / "a.csv").write_text("b,kind,a\n1,x,2\n3,y,4\n")
    source, arrays = f"{server.url}/a.csv?key=1", ArrayInfo(columns=("a", "b"), label_column="kind")
    samples = ItemSamples(source, reading_options(source, arrays))
    assert samples.values(0)[0].tolist() == [2, 1] and samples.labels.tolist() == [0, 1]
