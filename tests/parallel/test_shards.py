"""Awkward shards on two real ranks with two workers each."""

import json
import re

import pytest

from tests.data.helpers import write_shards
from tests.helpers import SHORT
from tests.parallel.launch import finish, free_port, on_loopback, start

EPOCH = [*SHORT, "STEPS=6", "MLP.width=4", "Shards.workers=2", "Shards.classes=5"]


@pytest.mark.slow
def test_one_shard_or_uneven_shards_give_every_sample_once(tmp_path):
    kinds = [([48], ".tar"), ([31, 2, 15], ".tar"), ([48], ".tar.gz")]
    folders = [write_shards(tmp_path / f"data{index}", *kind) for index, kind in enumerate(kinds)]
    runs = [("gin/small/fm.gin", [*EPOCH, f"DATA={folder}"], f"{folder}-run") for folder in folders]
    output = finish(start(runs, on_loopback(free_port()), REPORT_SAMPLES="1"))
    for folder in folders:
        batches = re.findall(rf"samples of {re.escape(str(folder))}: (.*)", output)
        assert sorted(number for batch in batches for number in json.loads(batch)) == list(range(48)), folder
