import shlex
import shutil

import pytest
import torch
from safetensors.torch import load_file

import cafm
from cafm.cli import main
from cafm.models.files import read_weights
from tests.disk import file_size_limit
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
    assert not read_weights(tmp_path / "one.pt").arguments["unused_channels"]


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


def export_sit(out, *options, source=PARITY / "sit_generator.safetensors"):
    return main(["export", str(source), "--format=sit", f"--out={out}", *options])


def test_overwrite_replaces_only_an_earlier_export(tmp_path):
    (tmp_path / "notes.pt").write_text("mine")
    torch.save(load_file(PARITY / "sit_generator.safetensors"), tmp_path / "release.pt")
    assert export_sit(tmp_path / "ours.pt") == export_sit(tmp_path / "ours.pt", "--overwrite") == 0
    torch.save(torch.load(tmp_path / "ours.pt"), tmp_path / "edited.pt")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for name in ("notes.pt", "release.pt", "edited.pt"):
        assert export_sit(tmp_path / name, "--overwrite", "--unused-channels") == 2
    assert export_sit(tmp_path / "ours.pt", "--overwrite", source=tmp_path / "ours.pt") == 2
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_an_unmarked_export_in_the_default_place_is_replaced(tmp_path):
    source = shutil.copy(PARITY / "sit_generator.safetensors", tmp_path)
    (tmp_path / "export").mkdir()
    with (tmp_path / "export" / "sit.pt").open("wb") as file:
        torch.save(load_file(source), file)
    assert main(["export", source, "--format=sit", "--overwrite"]) == 0
    with (tmp_path / "export" / "sit.pt").open("wb") as file:
        torch.save({"notes": [1, 2]}, file)
    assert main(["export", source, "--format=sit", "--overwrite"]) == 2


@pytest.mark.parametrize("format", ["jit", "repa"])
def test_only_sit_has_unused_channels(capsys, tmp_path, format):
    source = str(PARITY / "sit_generator.safetensors")
    assert main(["export", source, f"--format={format}", f"--out={tmp_path}", "--unused-channels"]) == 2
    assert "--unused-channels is for --format sit." in capsys.readouterr().err


def test_a_pipeline_export_spares_the_users_files(tiny_pipeline, tmp_path):
    def export(out):
        return main(["export", str(tiny_pipeline), "--format=diffusers", f"--out={out}", "--overwrite"])

    assert export(shutil.copytree(tiny_pipeline, tmp_path / "theirs")) == 2
    out = tmp_path / "ours"
    assert export(out) == 0
    (out / "vae" / "notes.txt").write_text("mine")
    private = [out / "model_index.json", out / "vae" / "config.json"]
    for path in private:
        path.chmod(0o600)
    assert export(out) == 0
    assert (out / "vae" / "notes.txt").read_text() == "mine"
    assert [path.stat().st_mode & 0o777 for path in private] == [0o600, 0o600]
    (out / "vae" / "config.json").write_text("edited")
    assert export(out) == 2 and (out / "vae" / "config.json").read_text() == "edited"


def test_an_export_of_private_weights_is_private(tiny_pipeline, tmp_path):
    source = shutil.copytree(tiny_pipeline, tmp_path / "private")
    shutil.copy(PARITY / "sit_generator.safetensors", source)
    for path in source.rglob("*.safetensors"):
        path.chmod(0o600)
    assert main(["export", str(source), "--format=diffusers", f"--out={tmp_path}/out"]) == 0
    assert export_sit(tmp_path / "sit.pt", source=source / "sit_generator.safetensors") == 0
    copies = [tmp_path / "sit.pt", *(tmp_path / "out").rglob("*.safetensors")]
    assert [path.stat().st_mode & 0o777 for path in copies] == [0o600] * 4


@pytest.mark.parametrize("format", ["jit", "diffusers"])
@pytest.mark.parametrize("room", [0, 20_000])
def test_a_full_disk_is_a_message(tiny_pipeline, tmp_path, capsys, format, room):
    source = PARITY / "jit_generator.safetensors" if format == "jit" else tiny_pipeline
    with file_size_limit(room):
        status = main(["export", str(source), f"--format={format}", f"--out={tmp_path}/out"])
    assert status == 2 and f"{tmp_path}/out" in capsys.readouterr().err
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_the_printed_options_survive_a_shell(tmp_path, capsys):
    network = cafm.make("SiT", shape=(4, 32, 32), classes=2, size="S", patch=8).half()
    torch.save({"ema": network.state_dict(), "args": {"path_type": "GVP"}}, tmp_path / "a.pt")
    out = tmp_path / "my $HOME; it's.pt"
    assert export_sit(out, source=tmp_path / "a.pt") == 0
    words = shlex.split(capsys.readouterr().out.rpartition(": ")[2])
    assert (words[:2], words[-2:]) == (["--ckpt", str(out)], ["--path-type", "GVP"])
