import shutil

import numpy as np
import pytest
import torch
import webdataset
from PIL import Image

import cafm
from cafm.data.locate import BUILT_IN
from cafm.evaluation.stored import open_samples
from cafm.parallel.share import Share
from cafm.utils.urls import shown


def everything(what, size=None):
    samples = open_samples(str(what), size, None, 0)
    return samples.subset(samples.count, lambda x: x)


def against(reference):
    metrics = [cafm.make("Frechet")]
    return cafm.make("Evaluation", reference=str(reference), extractor=cafm.make("Identity"), metrics=metrics)


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, "PNG")


def test_shards_folders_and_archives_of_the_same_images_agree(tmp_path):
    x, labels = everything("digits-test")
    for i, (image, label) in enumerate(zip(x, labels.tolist(), strict=True)):
        save(tmp_path / "folder" / str(label) / f"a.b {i}.PNG", image[0, :, :, None].repeat(1, 1, 3).numpy())
    (tmp_path / "folder" / "0" / "._litter.png").write_bytes(b"x")
    (tmp_path / "folder" / "notes.txt").write_text("x")
    np.savez(tmp_path / "adm.npz", x.permute(0, 2, 3, 1).contiguous().numpy())
    np.savez_compressed(tmp_path / "plain.npz", x[:, 0].numpy())
    for name in ("folder", "adm.npz", "plain.npz"):
        assert against("digits-test").score_data(str(tmp_path / name))["fd"] < 1e-8
        assert against(tmp_path / name).score_data("digits-test")["fd"] < 1e-8
    assert everything(tmp_path / "folder").labels.tolist() == sorted(labels.tolist())
    assert against("digits").score_data("digits-test")["fd"] > 0.1


def test_ranks_read_disjoint_parts_of_a_source():
    samples = open_samples("digits-test", None, None, 0)
    shares = [Share(1000, 300, rank, 3) for rank in range(3)]
    found = torch.zeros(1000, 1, 14, 14, dtype=torch.uint8)
    for share in shares:
        for span, part in zip(share.spans(), samples.read(share), strict=True):
            found[span.start : span.stop] = part.x[: len(span)]
    assert torch.equal(found, everything("digits-test").x)


def test_references_are_cropped_to_the_samples_but_samples_only_on_request(tmp_path):
    for i, shape in enumerate([(8, 12, 3), (20, 16, 3), (9, 9, 3)]):
        save(tmp_path / "mixed" / f"{i}.png", np.full(shape, 50 * i, np.uint8))
        save(tmp_path / "small" / f"{i}.png", np.full((4, 4, 3), 50 * i, np.uint8))
    assert against(tmp_path / "mixed").score_data(str(tmp_path / "small"))["fd"] < 1e-9
    assert against(tmp_path / "small").score_data(str(tmp_path / "mixed"), size=4)["fd"] < 1e-9
    with pytest.raises(cafm.UsageError, match="--size"):
        everything(tmp_path / "mixed")


def test_colour_is_not_dropped_to_fit_a_grey_reference(tmp_path):
    for i in range(3):
        save(tmp_path / "red" / f"{i}.png", red := np.full((4, 4, 3), (200 + i, 0, 0), np.uint8))
        save(tmp_path / "grey" / f"{i}.png", np.asarray(Image.fromarray(red).convert("L")))
    assert against(tmp_path / "grey").score_data(str(tmp_path / "red"))["fd"] > 10
    assert against(tmp_path / "red").score_data(str(tmp_path / "grey"))["fd"] < 1e-9  # as for a grey model


def test_pictures_beside_packed_shards_are_not_scored_in_their_place(tmp_path):
    shutil.copytree(BUILT_IN["digits-test"], tmp_path / "shards")
    save(tmp_path / "shards" / "previews" / "a.png", np.zeros((14, 14), np.uint8))
    assert open_samples(str(tmp_path / "shards"), 14, None, 0).count == 1000


@pytest.mark.parametrize("marker", ["sampling.json", "config.gin"])
def test_a_models_samples_are_not_counted_among_the_images_around_them(tmp_path, marker):
    for name in ("a.png", "out/images/a.png"):
        save(tmp_path / "photos" / name, np.zeros((4, 4), np.uint8))
    assert len(everything(tmp_path / "photos").x) == 2
    (tmp_path / "photos" / "out" / marker).touch()
    with pytest.raises(cafm.UsageError, match="contains out, which holds a model's samples"):
        everything(tmp_path / "photos")


def test_foreign_shards_are_scored_whatever_their_labels(tmp_path):
    for name, labels in {"numbers": [0, 1, 1], "names": ["cat", "dog", "dog"]}.items():
        with webdataset.TarWriter(str(tmp_path / f"{name}.tar")) as writer:
            for i, label in enumerate(labels):
                writer.write({"__key__": str(i), "png": Image.new("L", (4, 4), i), "json": {"label": label}})
    assert everything(tmp_path / "numbers.tar").labels.sum() == 2
    assert everything(tmp_path / "names.tar").labels is None


def test_names_hold_no_signature():
    assert shown("a?.tar::http://127.0.0.1/b.tar?key=secret") == "a?.tar::http://127.0.0.1/b.tar"


def test_bad_input_gets_a_message_naming_the_file(tmp_path):
    np.savez(tmp_path / "whole.npz", np.zeros((9, 4, 4, 3), np.uint8))
    (tmp_path / "cut.npz").write_bytes((tmp_path / "whole.npz").read_bytes()[:300])
    np.savez(tmp_path / "objects.npz", np.array([[{}], [{}]]))
    np.savez(tmp_path / "pickled.npz", mu=np.array([{}]))
    np.savez(tmp_path / "other.npz", images=np.zeros(3))
    np.savez(tmp_path / "half.npz", mu=np.zeros(3))
    np.savez(tmp_path / "nan.npz", np.full((9, 2), np.nan))
    np.savez(tmp_path / "none.npz", np.zeros((0, 2)))
    for folder, name in {"empty": "notes.txt", "broken": "a.png", "run": "config.gin"}.items():
        (tmp_path / folder).mkdir()
        (tmp_path / folder / name).write_text("x")
    messages = {
        "cut.npz": "cut, damaged",
        "objects.npz": "not uint8 images",
        "pickled.npz": "not an .npz file of numbers",
        "other.npz": "holds no images",
        "half.npz": "square covariance",
        "nan.npz": "not all finite",
        "none.npz": "no samples",
        "empty": "no images",
        "broken": "cannot be scored",
        "run": "folder of a run",
    }
    for name, message in messages.items():
        with pytest.raises(cafm.UsageError, match=f"{name}.*{message}"):
            against(tmp_path / name).score_data(str(tmp_path / name))


def test_compressed_shards_are_read_exactly_once_by_all_ranks_together(tmp_path):
    shutil.copy(BUILT_IN["digits-test"] / "shard-000000.tar.xz", tmp_path / "foreign.tar.xz")
    samples = open_samples(str(tmp_path / "foreign.tar.xz"), None, None, 0)
    shares = [Share(samples.count, 300, rank, 3) for rank in range(3)]
    parts = [x[: len(span)] for s in shares for span, (x, _) in zip(s.spans(), samples.read(s), strict=True)]
    assert torch.equal(torch.cat(parts).unique(dim=0), everything("digits-test").x.unique(dim=0))
    assert sum(map(len, parts)) == 1000
