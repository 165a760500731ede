"""Reading shards against a stock WebDataset pipeline, starting on a large index, and packing's growth."""

import logging
import math
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from importlib.util import find_spec
from io import BytesIO
from itertools import islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import numpy as np
import torch
import webdataset
from PIL import Image

from cafm.cli.bench import remote
from cafm.cli.bench.measure import in_turns, machine, seconds
from cafm.core.contracts.data import Cursor
from cafm.core.registry import make
from cafm.data import indexed
from cafm.data.checksums import Checksum, checksum_header
from cafm.data.manifest import NAME, Manifest, Shard
from cafm.data.npy import array_bytes
from cafm.data.stored_index import write_index
from cafm.data.tars import END, write_record
from cafm.utils.errors import import_extra
from cafm.utils.precision import CPU
from cafm.utils.threads import available_cores

BATCH = 64
# Runs a command, and prints its CPU time and peak memory. This small parent is needed, because a child's
# peak starts at that of the process that forked it.
TIMED = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, capture_output=True); "
    "used = resource.getrusage(resource.RUSAGE_CHILDREN); print(used.ru_utime + used.ru_stime, used.ru_maxrss)"
)

log = logging.getLogger(__name__)


def run(samples: int, rounds: int, index: int, pack: int) -> dict[str, Any]:
    """Measure reading, starting and packing, on data made in a temporary folder."""
    random = np.random.default_rng(0)
    photos = [{"jpg": photo(random, 256)} for _ in range(16)]
    latents = [{"npy": array_bytes(random.standard_normal((2, 2, 4, 32, 32), np.float32))}]
    with (
        TemporaryDirectory() as scratch,
        mock.patch.dict(os.environ, CAFM_CACHE=scratch),
        mock.patch.object(indexed, "MEMORY_BYTES", 0),  # every sample is decoded, as in a large data set
    ):
        folder = Path(scratch)
        return {
            **machine(CPU),
            "jpeg": _reading(folder / "jpeg", photos, samples, rounds),
            "latents": _reading(folder / "latents", latents, samples, rounds),
            "index": _starting(folder / "index", index),
            "pack": [
                _packing(folder / f"{kind}{n}", kind, photo(random, 96), n)
                for kind in (["a folder", "Parquet"] if find_spec("pyarrow") else ["a folder"])
                for n in (pack, 10 * pack)
            ],
        }


def describe(result: dict[str, Any]) -> str:
    """Format the results as a line each."""
    lines = [f"{result['device']}, one process, torch {result['torch']}"]
    for name, title in (("jpeg", "256 px JPEG"), ("latents", "latents")):
        found = result[name]
        lines.append(
            f"{title}: {found['cafm']:,.0f} samples/s, stock WebDataset {found['stock']:,.0f}, "
            f"speedup {found['speedup']:.2f}"
        )
        rates = found["remote"]
        ways = ", ".join(
            f"{way} {rates[way]:,.0f} ({rates[way] / rates['stock']:.2f})" for way in remote.WAYS
        )
        lines.append(f"  from a server: stock WebDataset {rates['stock']:,.0f}; {ways}")
    lines.append(
        "first batch of {samples:,} new samples: {packed_seconds:.1f} s if packed, else {first_seconds:.1f} s of CPU, "
        "or {parallel_seconds:.1f} s in {workers} processes; later {start_seconds:.2f} s, or {resume_seconds:.2f} s "
        "on resuming".format(**result["index"])
    )
    for found in result["pack"]:
        lines.append(
            "packing {images:,} images from {source}: {cpu_seconds:.1f} s of CPU, peak {peak_mb:.0f} MB".format(
                **found
            )
        )
    return "\n".join(lines)


def _reading(
    folder: Path, payloads: Sequence[Mapping[str, bytes]], count: int, rounds: int
) -> dict[str, Any]:
    """The samples per second of both readers, as shuffled batches, from the page cache and from a server."""
    steps, (field,) = math.ceil(count / BATCH), payloads[0]
    shard = write_shard(folder / "0.tar", payloads, steps * BATCH)
    codec = {"component": "VAE", "arguments": {}} if field == "npy" else None
    Manifest((3, 256, 256), list("0123456789"), codec=codec, shards=[Shard(shard.name)]).write(folder / NAME)
    source = make("Shards", path=str(folder), workers=0)

    def ours() -> Iterator[Any]:
        with closing(source.batches(Cursor(0, BATCH))) as batches:
            yield from islice(batches, steps)

    def stock(address: str = str(shard)) -> Iterator[Any]:
        pipeline = webdataset.WebDataset(address, shardshuffle=False).shuffle(1000).decode("torchrgb8")
        for batch in pipeline.to_tuple(field, "cls").batched(BATCH):
            yield [torch.as_tensor(column) for column in batch]

    def seconds_per_sample(reader: Callable[[], Iterable[Any]]) -> float:
        start = time.process_time()
        read = sum(BATCH for _ in reader())
        return (time.process_time() - start) / read

    timers = {"cafm": partial(seconds_per_sample, ours), "stock": partial(seconds_per_sample, stock)}
    times = in_turns(f"Reading {folder.name}", timers, rounds + 1)
    rates = {name: 1 / median(values[1:]) for name, values in times.items()}  # the first round warms up
    served = remote.compare(shard, steps, BATCH, rounds, stock)
    return {**rates, "speedup": rates["cafm"] / rates["stock"], "remote": served}


def _starting(folder: Path, count: int) -> dict[str, float]:
    """The seconds until the first batch: on shards that are new to the cache, and then again, also on resuming.

    The shards are hard links to one file, which saves disk space but none of the work.
    """
    log.info("Indexing")
    per_shard, checksum = min(count, 1000), Checksum()
    payloads = [{"npy": array_bytes(np.zeros((3, 4, 4), np.uint8))}]
    first = write_shard(folder / "0.tar", payloads, per_shard)
    first.write_bytes(checksum_header(checksum) + first.read_bytes())
    names = [f"{number}.tar" for number in range(math.ceil(count / per_shard))]
    for name in names[1:]:
        (folder / name).hardlink_to(first)

    def first_batch(cache: str, workers: int = 1, step: int = 0) -> float:
        def work() -> None:
            source = make("Shards", path=str(folder), workers=workers)
            with closing(source.batches(Cursor(0, 256, step))) as batches:
                next(batches)

        with mock.patch.dict(os.environ, CAFM_CACHE=str(folder / cache)):
            return seconds(work, CPU)

    start, workers = time.process_time(), min(8, available_cores())
    first_batch("alone")
    times = {"first_seconds": time.process_time() - start, "start_seconds": first_batch("alone")}
    times["resume_seconds"] = first_batch("alone", step=1_234_567)
    times["parallel_seconds"] = first_batch("parallel", workers)
    shards = [Shard(name, per_shard, first.stat().st_size, str(checksum)) for name in names]
    Manifest((3, 4, 4), list("0123456789"), shards=shards).write(folder / NAME)
    write_index(folder, shards)
    times["packed_seconds"] = first_batch("packed")
    return {"samples": len(names) * per_shard, "workers": workers, **times}


def _packing(folder: Path, kind: str, photo: bytes, count: int) -> dict[str, Any]:
    """The CPU time and peak memory of a whole `cafm pack` command, Python's start included."""
    log.info("Packing %d images from %s", count, kind)
    source = (_write_parquet if kind == "Parquet" else _write_folder)(folder / "images", photo, count)
    pack = ["pack", str(source), str(folder / "shards"), "--size=64", "--workers=1"]
    output = subprocess.check_output([sys.executable, "-c", TIMED, sys.executable, "-m", "cafm", *pack])
    cpu_seconds, peak = map(float, output.split())
    per_mb = 1e6 if sys.platform == "darwin" else 1e3  # macOS counts bytes, and Linux kilobytes
    return {"source": kind, "images": count, "cpu_seconds": cpu_seconds, "peak_mb": peak / per_mb}


def _write_folder(folder: Path, photo: bytes, count: int) -> Path:
    for number in range(count):
        file = folder / f"class{number % 10}" / f"{number}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(photo)
    return folder


def _write_parquet(folder: Path, photo: bytes, count: int) -> Path:
    """Write one file with a single row group, which is the worst case for memory."""
    arrow, parquet = import_extra("pyarrow", "parquet"), import_extra("pyarrow.parquet", "parquet")
    table = arrow.table({"image": [{"bytes": photo}] * count, "label": [n % 10 for n in range(count)]})
    folder.mkdir(parents=True)
    parquet.write_table(table, folder / "0.parquet", count, use_dictionary=False, compression="none")
    return folder


def write_shard(path: Path, payloads: Sequence[Mapping[str, bytes]], count: int) -> Path:
    """Write a shard of `count` samples in ten classes, which repeat the `payloads`."""
    path.parent.mkdir()
    with path.open("wb") as file:
        for n in range(count):
            write_record(file, f"{n:09}", {**payloads[n % len(payloads)], "cls": b"%d" % (n % 10)})
        file.write(END)
    return path


def photo(random: np.random.Generator, side: int) -> bytes:
    """Make a JPEG file of smooth noise, which has about a photograph's size."""
    coarse = Image.fromarray(random.integers(0, 256, (side // 6, side // 6, 3), dtype=np.uint8))
    file = BytesIO()
    coarse.resize((side, side), Image.Resampling.BICUBIC).save(file, "JPEG", quality=90)
    return file.getvalue()
