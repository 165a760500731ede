import pytest
import torch
from safetensors.torch import load_file

import cafm
from cafm.cli import main
from cafm.weights.files import read_weights
from tests.helpers import FIXTURES

PARITY = FIXTURES / "parity"
TINY = {
    "sit": ["Run.network=@SiT", "SiT.depth=1", "SiT.width=16", "SiT.heads=2", "SiT.patch=7"],
    "jit": [
        "Run.network=@JiT",
        "JiT.depth=1",
        "JiT.width=16",
        "JiT.heads=2",
        "JiT.patch=7",
        "JiT.context_start=0",
    ],
}
UNSEEN = {"sit": {"heads": 2}, "jit": {"context_start": 0}}


def train(folder, *overrides):
    overrides = ["DATA=digits-test", "STEPS=5", "BATCH=8", "Execution.preview_every=None", *overrides]
    assert (
        main(["train", "--gin=gin/small/fm.gin", f"--out={folder}", *(f"--set={o}" for o in overrides)]) == 0
    )
    return str(folder)


@pytest.mark.parametrize(
    ("format", "extra"), [("sit", []), ("sit", ["SiT.unused_channels=True"]), ("jit", [])]
)
def test_an_exported_run_gives_the_same_velocities(tmp_path, format, extra):
    run = train(tmp_path / "run", *TINY[format], *extra)
    assert main(["export", run, "--format", format]) == 0
    (file,) = (tmp_path / "run/export").iterdir()
    x = torch.randn(3, 1, 14, 14, generator=torch.Generator().manual_seed(0))
    expected = cafm.load(run).velocity(x, 0.4, [1, 2, None])
    assert expected.any() and torch.equal(
        cafm.load(file, **UNSEEN[format]).velocity(x, 0.4, [1, 2, None]), expected
    )
    assert main(["export", run, "--format", format]) == 2
    assert main(["export", run, "--format", format, "--overwrite"]) == 0


def test_jits_layout(tmp_path):
    source = PARITY / "jit_generator.safetensors"
    assert main(["export", str(source), "--format=jit", f"--out={tmp_path}"]) == 0
    content = torch.load(tmp_path / "checkpoint-last.pth", weights_only=True)
    expected = {f"net.{name}": tensor for name, tensor in read_weights(source).tensors.items()}
    for entry in ("model", "model_ema1", "model_ema2"):
        torch.testing.assert_close(content[entry], expected, rtol=0, atol=0)


def test_sits_layout_with_and_without_its_unused_channels(tmp_path):
    source = PARITY / "sit_generator.safetensors"
    assert main(["export", str(source), "--format=sit", f"--out={tmp_path}/two.pt", "--unused-channels"]) == 0
    assert main(["export", str(source), "--format=sit", f"--out={tmp_path}/one.pt"]) == 0
    torch.testing.assert_close(torch.load(tmp_path / "two.pt"), load_file(source), rtol=0, atol=0)
    assert not read_weights(tmp_path / "one.pt").network["arguments"]["unused_channels"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([], "is MLP, not SiT"),
        (TINY["jit"], "Use --format jit"),
        ([*TINY["sit"], "SiT.norm='rms'", "SiT.prediction='data'"], "norm rms and it predicts data"),
    ],
)
def test_a_model_that_would_run_wrongly_is_refused(tmp_path, capsys, overrides, message):
    assert main(["export", train(tmp_path, *overrides), "--format=sit"]) == 2
    assert message in capsys.readouterr().err
