import pickle
import urllib.error

import matplotlib.cbook
import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter

import cafm
from cafm.evaluation import table
from cafm.evaluation.stored import open_samples


def noise_images(count, seed, side=32):
    return torch.randint(
        256, (count, 3, side, side), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed)
    )


def test_the_classifier_is_good_repeatable_and_cached(tmp_path, monkeypatch):
    def fitted(cache):
        monkeypatch.setenv("CAFM_CACHE", str(tmp_path / cache))
        torch.manual_seed(len(cache))
        before, classifier = torch.get_rng_state(), cafm.make("Classifier", steps=200)
        with torch.no_grad():
            classifier.fit(open_samples("digits", None, None, 0))
        assert torch.equal(torch.get_rng_state(), before)
        return classifier

    first = fitted("a")
    x, labels = open_samples("digits-test", None, None, 0).subset(1000, lambda x: x)
    assert first(x)["vectors"].shape == (1000, 64)
    assert (first(x)["predictions"] == labels).float().mean() > 0.93
    assert fitted("bb").digest == first.digest
    monkeypatch.delattr(type(first), "_train")
    assert fitted("a").digest == first.digest


def test_inceptions_spatial_features_are_adms(inception_weights):
    extractor, images, seen = cafm.make("Inception", weights=inception_weights), noise_images(1, 0), []
    block = extractor.network.Mixed_6d
    block.register_forward_hook(lambda _block, _inputs, output: seen.append(output))
    spatial = extractor(images[:, :1])["spatial"]
    assert spatial.shape == (1, 2023)
    assert spatial.std() > 0
    assert torch.equal(spatial.view(17, 17, 7).permute(2, 0, 1), seen[0][0, :7])  # the block's first branch


@pytest.mark.slow
def test_inception_scores_match_torch_fidelity_from_image_files(inception_weights, tmp_path, monkeypatch):
    monkeypatch.setenv("CAFM_CACHE", str(tmp_path / "cache"))
    for name, images in {"fake": noise_images(8, 0) // 2, "real": noise_images(8, 1)}.items():
        (tmp_path / name).mkdir()
        for i, image in enumerate(images):
            Image.fromarray(image.permute(1, 2, 0).numpy()).save(tmp_path / name / f"{i}.png")
    fake, real = str(tmp_path / "fake"), str(tmp_path / "real")
    theirs = pytest.importorskip("torch_fidelity").calculate_metrics(
        input1=fake, input2=real, cuda=False, fid=True, isc=True, kid=True, isc_splits=1, kid_subset_size=8,
        feature_extractor_weights_path=inception_weights, cache=False, verbose=False, save_cpu_ram=True,
    )  # fmt: skip
    metrics = [cafm.make("Frechet"), cafm.make("InceptionScore", splits=1), cafm.make("KernelDistance")]
    extractor = cafm.make("Inception", weights=inception_weights)
    ours = cafm.make("Evaluation", reference=real, extractor=extractor, metrics=metrics).score_data(fake)
    assert ours["fid"] == pytest.approx(theirs["frechet_inception_distance"], rel=1e-5)
    assert ours["is"] - 1 == pytest.approx(theirs["inception_score_mean"] - 1, rel=1e-3)
    assert ours["kid"] == pytest.approx(theirs["kernel_inception_distance_mean"], rel=1e-4)


def test_missing_or_foreign_inception_weights_are_an_error_that_says_where_to_get_them(
    tmp_path, monkeypatch, capsys
):
    pytest.importorskip("torch_fidelity")

    def offline(*_, **__):
        print("Downloading")
        raise urllib.error.URLError("no network")

    class Code:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    monkeypatch.setattr(torch.hub, "load_state_dict_from_url", offline)
    torch.save({"fc.weight": torch.zeros(1000, 2048)}, tmp_path / "torchvision.pth")
    (tmp_path / "code.pth").write_bytes(pickle.dumps(Code(), protocol=2))
    for weights in (None, *(str(tmp_path / name) for name in ("absent.pth", "torchvision.pth", "code.pth"))):
        with pytest.raises(cafm.UsageError, match=r"Fetch https://github.com/toshas/torch-fidelity/\S+\.pth"):
            cafm.make("Inception", weights=weights)(noise_images(1, 0))
    assert not (tmp_path / "ran").exists()
    assert not capsys.readouterr().out


@pytest.mark.slow
def test_dinov2_follows_dgm_eval_and_refuses_partial_weights(tiny_dinov2, tmp_path):
    transformers = pytest.importorskip("transformers")
    network = transformers.Dinov2Model.from_pretrained(tiny_dinov2)
    images = noise_images(2, 0)
    transforms = pytest.importorskip("torchvision.transforms.functional")
    usual, small = (cafm.make("DINOv2", weights=str(tiny_dinov2), **given) for given in ({}, {"size": 56}))
    for extractor, size in ((usual, (224, 224)), (small, (56, 56))):
        resized = (transforms.to_pil_image(image).resize(size, Image.Resampling.BICUBIC) for image in images)
        x = torch.stack([transforms.to_tensor(picture) for picture in resized])
        expected = network(transforms.normalize(x, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
        torch.testing.assert_close(extractor(images)["vectors"], expected.last_hidden_state[:, 0])
    assert usual.digest != small.digest

    network.config.num_hidden_layers = 2
    network.save_pretrained(tmp_path / "partial")
    for name in ("partial", "absent"):
        with pytest.raises(cafm.UsageError, match=r"Fetch https://huggingface\.co/facebook/dinov2-large"):
            cafm.make("DINOv2", weights=str(tmp_path / name))(images)


@pytest.mark.slow
def test_real_dinov2_tells_real_crops_from_blurred_and_noised_ones(tmp_path, monkeypatch):
    """The crops come from the public-domain portrait of Grace Hopper that Matplotlib ships."""
    pytest.importorskip("transformers")
    monkeypatch.setenv("CAFM_CACHE", str(tmp_path / "cache"))
    photograph = Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    random = np.random.default_rng(0)
    corners = random.integers(190, size=(48, 2)).tolist()
    crops = [photograph.crop((x, y, x + 320, y + 320)) for x, y in corners]
    sets = {
        "reference": np.stack(crops[:24]),
        "real": np.stack(crops[24:]),
        "blurred": np.stack([crop.filter(ImageFilter.GaussianBlur(6)) for crop in crops[24:]]),
        "noised": (np.stack(crops[24:]) + random.normal(0, 80, (24, 320, 320, 3)))
        .clip(0, 255)
        .astype(np.uint8),
    }
    for name, images in sets.items():
        np.savez(tmp_path / f"{name}.npz", images)
    extractor = cafm.make("DINOv2", weights="facebook/dinov2-small")
    evaluation = cafm.make("Evaluation", reference=str(tmp_path / "reference.npz"), extractor=extractor)
    scores = {name: evaluation.score_data(str(tmp_path / f"{name}.npz")) for name in list(sets)[1:]}
    print(table(scores))
    real = scores.pop("real")
    for damaged in scores.values():
        # With 24 images the real set's Fréchet distance is all small-sample bias. KID has none.
        assert damaged["fd_dinov2"] > 2 * real["fd_dinov2"]
        assert damaged["kid"] > 10 * abs(real["kid"])
