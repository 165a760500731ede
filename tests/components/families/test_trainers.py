"""Checkpoints are taken for what their trainers say they are, and other projects' never for SiT."""

import argparse

import pytest
import torch
from tensordict import TensorDict

import cafm
from cafm import UsageError
from cafm.cli import build_parser, main
from cafm.cli.options.model import load_model
from cafm.models.files import digest_of, read_weights
from tests.helpers import ON_DIGITS, experiment_for, labels, parity, randomized

SIT = {"model": "SiT-S/2", "path_type": "Linear", "prediction": "velocity"}
JIT = {"model": "JiT-B/16", "noise_scale": 1.0, "t_eps": 0.05}


def trainer_file(path, tensors, **arguments):
    torch.save({"ema": tensors, "args": argparse.Namespace(**arguments)}, path)
    return path


def on_digits(name):
    """The tensors of a random network that fits the built-in digits."""
    ((_, network),) = experiment_for("gin/small/fm.gin", *ON_DIGITS[name]).networks
    return randomized(cafm.make(name, **network._spec.arguments)).state_dict()


@pytest.mark.parametrize("path", ["Linear", "GVP", "VP"])
def test_sits_path_survives_loading_and_export(tmp_path, capsys, path):
    file = trainer_file(tmp_path / "a.pt", parity("SiT", "generator"), **SIT | {"path_type": path})
    assert main(["export", str(file), "--format=sit", "--unused-channels", f"--out={tmp_path}/b.pt"]) == 0
    assert (f"the path {path}" in capsys.readouterr().out) == (path != "Linear")
    for name in ("a.pt", "b.pt"):
        assert type(cafm.load(tmp_path / name, heads=2).generator.interpolant).__name__ == path
    with pytest.raises(UsageError, match=f"trained on the interpolant {path}"):
        cafm.load(file, interpolant=cafm.make("VP", beta_max=9), heads=2)


def test_sits_noise_prediction_gives_its_velocity_on_vp(tmp_path):
    tensors = parity("SiT", "generator")
    file = trainer_file(tmp_path / "a.pt", tensors, **SIT | {"path_type": "VP", "prediction": "noise"})
    x, t = parity("SiT", "expected")["noise"][:2], torch.tensor([0.2, 0.5])
    network = cafm.load(trainer_file(tmp_path / "b.pt", tensors, **SIT), heads=2).generator.network
    noise = -network(x, t, labels([1, 2]))  # the output of SiT's own network
    alpha, sigma, d_alpha, d_sigma = cafm.make("VP")(t[:, None, None, None])
    expected = d_alpha * (x - sigma * noise) / alpha + d_sigma * noise
    torch.testing.assert_close(
        cafm.load(file, heads=2).velocity(x, t, [1, 2]), expected, rtol=1e-4, atol=1e-4
    )
    assert digest_of(read_weights(file)) != digest_of(read_weights(tmp_path / "b.pt"))


def test_jits_noise_scale_survives_loading_another_protocol_and_export(tmp_path, capsys):
    file = trainer_file(tmp_path / "a.pth", parity("JiT", "generator"), **JIT | {"noise_scale": 3.0})
    words = ["sample", str(file), "--out=none", "--protocol=default", "--network=context_start=1"]
    assert load_model(str(file), build_parser().parse_args(words), "cpu").protocol()["noise_scale"] == 3
    assert main(["export", str(file), "--format=jit", f"--out={tmp_path}/b.pth"]) == 0
    assert "noise scale 3" in capsys.readouterr().out
    assert cafm.load(tmp_path / "b.pth", context_start=1).protocol()["noise_scale"] == 3


@pytest.mark.parametrize(
    ("name", "arguments", "message", "remedy"),
    [
        ("SiT", SIT | {"path_type": "GVP"}, "trained on the interpolant GVP", "Run.interpolant=@GVP()"),
        ("JiT", JIT | {"noise_scale": 2.0}, "noise_scale = 2", "Sampling.noise_scale=2"),
    ],
)
def test_a_run_must_agree_with_the_trainer_of_its_init(tmp_path, name, arguments, message, remedy):
    overrides = [f"INIT={trainer_file(tmp_path / 'a.pt', on_digits(name), **arguments)}", *ON_DIGITS[name]]
    with pytest.raises(UsageError, match=message):
        experiment_for("gin/small/cafm.gin", *overrides)
    assert experiment_for("gin/small/cafm.gin", *overrides, remedy).start


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("SiT", {"model": "DiT-XL/2"}, "a model of DiT"),
        ("SiT", {"path_type": "edm"}, "the path 'edm'"),
        ("SiT", SIT | {"prediction": "score"}, "the prediction 'score'"),
        ("SiT", SIT | {"prediction": "noise"}, "no velocity at t = 1"),
        ("SiT", {"model": "MDT-XL/2"}, "calls it MDT"),
        ("JiT", JIT | {"t_eps": 1e-5}, "t_eps"),
        ("JiT", JIT | {"pred_type": "eps"}, "predicts the clean image"),
        ("JiT", JIT | {"noise_scale": "two"}, "a positive number"),
    ],
)
def test_what_cafm_cannot_compute_is_refused(tmp_path, name, arguments, message):
    with pytest.raises(UsageError, match=message):
        read_weights(trainer_file(tmp_path / "a.pt", parity(name, "generator"), **arguments))


@pytest.mark.parametrize(
    ("name", "added", "removed", "project"),
    [
        ("DiT-XL-2-256x256.pt", [], (), "DiT"),
        ("xl2_2nfe_guided.pth", [], (), "AFM"),
        ("a.pt", ["t_tgt_embedder.mlp.0.weight"], (), "AFM"),
        ("a.pt", [], "t_embedder", "AFM"),
    ],
)
def test_other_projects_bare_files_are_known_even_when_renamed(tmp_path, name, added, removed, project):
    tensors = {
        key: tensor for key, tensor in parity("SiT", "generator").items() if not key.startswith(removed)
    }
    torch.save(tensors | dict.fromkeys(added, torch.ones(2)), tmp_path / name)
    with pytest.raises(UsageError, match=f"a model of {project}"):
        read_weights((tmp_path / name).rename(tmp_path / "weights.pt"))


def bare_sit(path, slope):
    """A SiT whose velocity is fitted to `slope` × x at t = 1."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        network = cafm.make("SiT", shape=(4, 8, 8), classes=2, width=64, depth=1, heads=2)
        optimizer = torch.optim.Adam(network.final_layer.linear.parameters(), 0.03)
        for x in torch.randn(40, 4, 4, 8, 8):
            optimizer.zero_grad()
            velocity = network(x, torch.ones(4), TensorDict(label=torch.zeros(4).long(), batch_size=[4]))
            (velocity - slope * x).square().mean().backward()
            optimizer.step()
    torch.save(network.state_dict(), path)
    return path


def test_a_file_that_says_nothing_is_judged_by_its_output_for_pure_noise(tmp_path, caplog):
    linear, curved, noise = (bare_sit(tmp_path / f"{slope}.pt", slope) for slope in (1, 0, -1))
    cafm.load(linear, heads=2)
    model = cafm.load(curved, interpolant=cafm.make("GVP"), heads=2)
    assert type(model.generator.interpolant).__name__ == "GVP" and not caplog.text
    cafm.load(curved, heads=2)
    assert "If its path is GVP or VP" in caplog.text
    with pytest.raises(UsageError, match="behaves like a model of the Linear path"):
        cafm.load(linear, interpolant=cafm.make("GVP"), heads=2)
    with pytest.raises(UsageError, match="may be a model of DiT"):
        cafm.load(noise, heads=2)
    cafm.load(noise, heads=2, prediction="noise")  # the test is only for velocities
