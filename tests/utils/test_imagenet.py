import pytest
import torch
from safetensors.torch import save_file

import cafm
from tests.helpers import parity


def test_a_public_imagenet_checkpoint_knows_its_classes_by_name(tmp_path):
    tensors = parity("SiT", "generator")
    tensors["y_embedder.embedding_table.weight"] = torch.zeros(1001, 24)
    save_file(tensors, tmp_path / "public.safetensors")
    model = cafm.load(tmp_path / "public.safetensors", heads=2)
    names = ["tench", "Golden_Retriever", "giant panda", "panda bear", "n01443537", "980"]
    assert model.condition(names)["label"].tolist() == [0, 207, 388, 388, 1, 980]
    with pytest.raises(cafm.UsageError, match=r"one of \[134, 517\]"):
        model.condition("crane")
    with pytest.raises(cafm.UsageError, match="Did you mean volcano"):
        model.condition("vulcano")


def test_names_follow_a_models_own_numbering():
    labels = cafm.make("Labels", classes=2, class_names=["n02099601", "n01440764"])
    assert labels.parse(["tench", "golden retriever"])["label"].tolist() == [1, 0]
