import torch

import cafm
from cafm.core.contracts.data import Cursor


def test_the_digits_are_balanced_and_split():
    train, test = (torch.cat(list(cafm.make("Shards", path=p).once())) for p in ("digits", "digits-test"))
    assert train["x"].shape == (4000, 1, 14, 14) and train["x"].dtype == torch.uint8
    assert train["label"].bincount().tolist() == [400] * 10
    assert test["label"].bincount().tolist() == [100] * 10
    assert len(torch.cat([train["x"], test["x"]]).unique(dim=0)) == 5000


def test_captions_name_the_label():
    batch = next(cafm.make("Shards", path="digits-test", captions=True).batches(Cursor(seed=0, batch=64)))
    assert {t for t, label in zip(batch["text"], batch["label"], strict=True) if label == 7} == {
        "a handwritten seven"
    }
