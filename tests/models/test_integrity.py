import copy
import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

import cafm
from cafm import UsageError
from cafm.models import files
from cafm.models.files import digest_of, is_whole, read_weights, write_model, write_tensors
from tests.helpers import FIXTURES, ON_DIGITS, experiment_for, trainer_for

VERSION_1 = FIXTURES / "run_v1" / "model.safetensors"
WITH_CHECKSUM = FIXTURES / "model-with-checksum.safetensors"
DAMAGE = {
    "empty": lambda content: b"",
    "cut": lambda content: content[:-4],
    "zeroed": lambda content: bytes(len(content)),
    "zeroed tensors": lambda content: content[:-932] + bytes(932),
    "zeroed end": lambda content: content[:-300] + bytes(300),
    "zeroed middle": lambda content: content[:-920] + bytes(260) + content[-660:],
    "broken card": lambda content: content.replace(b'{\\"format', b'[\\"format'),
    "incomplete card": lambda content: content.replace(b'\\"codec', b'\\"cadec'),
}


def without_checksum(path, tensors, card):
    write_tensors(path, tensors, {"cafm": json.dumps(card)})


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("original", [VERSION_1, WITH_CHECKSUM])
def test_damage_is_noticed(tmp_path, original, damage):
    path = tmp_path / "model.safetensors"
    assert is_whole(original) and not is_whole(path)
    path.write_bytes(DAMAGE[damage](original.read_bytes()))
    assert not is_whole(path)
    with pytest.raises(UsageError, match=r"model\.safetensors is damaged"):
        cafm.load(tmp_path)


def test_one_changed_bit_fails_the_checksum(tmp_path):
    content = bytearray(WITH_CHECKSUM.read_bytes())
    content[-500] ^= 1
    (path := tmp_path / "model.safetensors").write_bytes(content)
    assert not is_whole(path)


@pytest.mark.parametrize("network", ["SiT", "JiT"])
def test_the_zeros_of_an_untrained_model_are_no_damage(tmp_path, network):
    card = experiment_for("gin/small/fm.gin", *ON_DIGITS[network]).untrained_model("run").card
    tensors = trainer_for("gin/small/fm.gin", *ON_DIGITS[network]).model.generator.network.state_dict()
    without_checksum(path := tmp_path / "model.safetensors", tensors, card)
    assert is_whole(path) and not all(tensor.any() for tensor in tensors.values())


def test_a_zeroed_public_checkpoint_is_noticed(tmp_path):
    with torch.device("meta"):
        shapes = cafm.make("SiT", shape=(4, 8, 8), classes=3, size="S", depth=1).state_dict()
    tensors = {name: torch.ones(like.shape) for name, like in shapes.items()}
    tensors["y_embedder.embedding_table.weight"].zero_()
    save_file(tensors, tmp_path / "sit.safetensors")
    with pytest.raises(UsageError, match=r"y_embedder\S+ has been overwritten with zeros"):
        cafm.load(tmp_path / "sit.safetensors")


def test_the_digest_follows_the_content_and_not_the_file(tmp_path):
    stored = read_weights(VERSION_1)
    write_model(tmp_path / "rewritten.safetensors", stored.tensors, files.card_of(cafm.load(VERSION_1)))
    same = [
        VERSION_1.parent,
        WITH_CHECKSUM,
        tmp_path / "rewritten.safetensors",
        shutil.copy(VERSION_1, tmp_path),
    ]
    assert {digest_of(read_weights(path)) for path in same} == {digest_of(stored)}
    assert digest_of(stored).startswith("40c93d430154cd7d")  # run folders store it


@pytest.mark.parametrize(
    ("part", "change", "differs"),
    [
        ("network", {"prediction": "data"}, True),
        ("sampling", {"noise_scale": 2}, True),
        ("conditioner", {"class_names": ["cat"]}, True),
        ("sampling", {"guidance": 2, "noise_scale": 1}, False),
        ("codec", {"flip": True}, False),
    ],
)
def test_the_digest_covers_what_decides_how_weights_compute(tmp_path, part, change, differs):
    stored = read_weights(VERSION_1)
    card = copy.deepcopy(stored.card)
    card[part]["arguments"] |= change
    write_model(tmp_path / "model.safetensors", stored.tensors, card)
    assert (digest_of(read_weights(tmp_path)) != digest_of(stored)) == differs


def test_the_cached_digest_of_a_large_file_follows_a_single_weight(tmp_path, monkeypatch):
    stored = read_weights(VERSION_1)
    expected, tensors = digest_of(stored), {name: t.clone() for name, t in stored.tensors.items()}
    monkeypatch.setattr(files, "LARGE", 0)
    without_checksum(tmp_path / "model.safetensors", tensors, stored.card)
    assert digest_of(read_weights(tmp_path)) == digest_of(read_weights(tmp_path)) == expected
    tensors["input_layer.bias"][2] += 1e-3
    without_checksum(tmp_path / "model.safetensors", tensors, stored.card)
    assert digest_of(read_weights(tmp_path)) != expected


def test_a_moved_pipeline_keeps_its_digest(tiny_pipeline, tmp_path):
    moved = shutil.copytree(tiny_pipeline, tmp_path / "moved")
    assert digest_of(read_weights(moved)) == digest_of(read_weights(tiny_pipeline))


@pytest.mark.parametrize(("name", "expected"), [("sit", "5682749116cd66a8"), ("jit", "604da93732929f19")])
def test_the_digest_of_a_public_checkpoint_is_the_one_that_run_folders_store(name, expected):
    assert digest_of(read_weights(FIXTURES / "parity" / f"{name}_generator.safetensors")).startswith(expected)
