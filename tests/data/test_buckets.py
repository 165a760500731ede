import json
from collections import Counter
from contextlib import closing

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from cafm import UsageError
from cafm.core.contracts.data import Cursor
from cafm.data import images
from cafm.data.buckets import BucketOrder, bucket_sizes, nearest
from tests.data.helpers import encoded, flat, numbered_png, numbers_in, pack, read, shards, write_tar
from tests.helpers import FIXTURES, experiment_for

SIZES = [(90, 40), (40, 90), (50, 50), (61, 60)]  # width and height
BUCKETS = [(32, 64), (64, 32), (48, 48), (48, 48)]  # height and width


def foreign(folder, suffix=".tar", stated=False):
    for shard in range(2):
        members = []
        for n in range(16 * shard, 16 * shard + 16):
            width, height = SIZES[n % 4]
            members += [(f"{n}.png", numbered_png(n, (width, height)))]
            members += [(f"{n}.json", json.dumps({"width": width, "height": height}).encode())] * stated
        write_tar(folder / f"{shard}{suffix}", members)
    return folder


def test_the_papers_buckets_share_one_area_and_one_padded_length():
    sizes = bucket_sizes(512)
    assert len(sizes) == 9
    assert all(h % 16 == w % 16 == 0 and 992 < h * w / 16**2 <= 1024 for h, w in sizes)
    assert [sizes[nearest(sizes, *size)] for size in [(1080, 1920), (4000, 3000), (1, 99)]] == [
        *((384, 672), (576, 448), (368, 704))
    ]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 4), min_size=1, max_size=40), st.integers(0, 99), st.integers(1, 5))
def test_every_sample_comes_equally_often(buckets, seed, batch):
    buckets = np.array(buckets)
    order = BucketOrder(buckets, np.array([len(buckets)]), seed, batch)
    drawn = [order.take(step, range(batch)) for step in range(len(buckets))]
    assert all((buckets[numbers] == bucket).all() for bucket, numbers in drawn)
    assert Counter(np.concatenate([n for _, n in drawn]).tolist()) == dict.fromkeys(
        range(len(buckets)), batch
    )


def test_alternating_players_both_see_two_equal_buckets():
    order = BucketOrder(np.arange(8) % 2, np.array([8]), 0, 2)
    assert 30 < sum(order.take(step, range(2))[0] for step in range(0, 200, 2)) < 70


@pytest.mark.parametrize("way", ["measured", "stated", "packed"])
def test_ranks_share_each_batch_and_resume_anywhere(way, tmp_path):
    folder = foreign(tmp_path / "foreign", stated=way == "stated")
    if way == "packed":
        assert pack(folder, tmp_path / "packed", "--size=48", "--buckets", "--shard-size=5") == 0
        folder = tmp_path / "packed"
    source = shards(folder, size=48, buckets=way != "packed")
    assert source.info.shape == (3, 48, 48)
    with closing(source.batches(Cursor(0, 4))) as batches:
        for batch in (next(batches) for _ in range(8)):
            assert {BUCKETS[n % 4] for n in numbers_in(batch)} == {batch["x"].shape[2:]}
    whole, _ = read(source, 32)
    assert Counter(flat(whole)) == dict.fromkeys(range(32), 4)
    halves = [read(source, 9, step=11, rank=rank, ranks=2)[0] for rank in range(2)]
    assert [a + b for a, b in zip(*halves, strict=True)] == whole[11:20]
    assert read(shards(folder, size=48, buckets=True, workers=1), 4)[0] == whole[:4]
    assert sorted(flat(map(numbers_in, source.once(5)))) == list(range(32))


def test_a_corrupt_image_is_replaced_within_a_bucket(tmp_path):
    write_tar(
        tmp_path / "0.tar", [("0.png", b"no"), *((f"{n}.png", numbered_png(n, (90, 40))) for n in (1, 2))]
    )
    assert set(flat(read(shards(tmp_path, size=48, buckets=True, max_corrupt=1), 6)[0])) == {1, 2}


def test_a_bucket_without_a_sound_image_borrows_from_the_others(tmp_path):
    cut = numbered_png(0, (90, 40))[:60]  # which still tells its size
    write_tar(tmp_path / "0.tar", [("0.png", cut), ("1.png", numbered_png(1, (50, 50)))])
    with closing(shards(tmp_path, size=48, buckets=True, max_corrupt=0.5).batches(Cursor(0, 2))) as batches:
        drawn = {batch["x"].shape[2:]: numbers_in(batch) for batch in (next(batches), next(batches))}
    assert drawn == {(32, 64): [1, 1], (48, 48): [1, 1]}


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_headers_give_the_upright_size(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(Image.new("RGB", (9, 4)), format, exif=exif)
    assert images.upright_size(data) == images.decode_image(data).size[::-1]


def test_what_cannot_use_buckets_says_so(tmp_path):
    with pytest.raises(UsageError, match="Buckets need uncompressed shards"):
        assert shards(foreign(tmp_path / "a", ".tar.gz"), size=48, buckets=True).info
    with pytest.raises(UsageError, match="the network takes one size"):
        experiment_for(
            "gin/small/fm.gin", f"DATA={foreign(tmp_path / 'b')}", "Shards.size=48", "Shards.buckets=True"
        )
    assert pack(tmp_path / "b", tmp_path / "c", "--size=50", "--buckets") == 2


def test_stored_shards_with_buckets_latents_and_features_stay_readable():
    batches = list(shards(FIXTURES / "shards-v1-text").once())
    assert [tuple(batch["x"].shape) for batch in batches] == [(1, 1, 2, 4, 6, 6), (1, 1, 2, 4, 4, 8)]
    assert [batch["text"][0] for batch in batches] == ["square", "wide"]
    assert [batch["features"].shape for batch in batches] == [(1, 25, 12), (1, 23, 12)]
    assert torch.cat([batch["tokens"] for batch in batches]).tolist() == [25, 23]
