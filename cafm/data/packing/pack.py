"""Writing the shards. Each finished one leaves a receipt, so an interrupted pack continues."""

import json
import logging
import math
import shutil
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from tqdm import tqdm

from cafm.contracts.data import Codec, Conditioner
from cafm.data.buckets import bucket_sizes
from cafm.data.images import MAX_PIXELS, Unreadable
from cafm.data.locate import locate
from cafm.data.manifest import NAME, UNFINISHED, Manifest, Shard
from cafm.data.packing.classes import number_classes
from cafm.data.packing.convert import Converted, Converter, convert_all
from cafm.data.packing.encode import caption_bytes, encoded
from cafm.data.packing.items import Collection, Item, Plan
from cafm.data.packing.sources import open_source
from cafm.data.samples import array_bytes
from cafm.data.signatures import signature_of
from cafm.data.tars import END, write_record
from cafm.data.workers import available_cores
from cafm.errors import UsageError, require
from cafm.files import flush_to_disk, replacing, write_text

LEFT_OUT = "unreadable.txt"
SHARD_BYTES, SHARD_SAMPLES = 256 << 20, 10_000  # by default, a shard holds no more raw pixels or samples

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    """As `cafm pack --help` describes them."""

    size: int | None = None
    channels: int | None = None
    format: str = "png"
    codec: Codec | None = None
    table: Path | None = None
    labels: Path | None = None
    classes: str | None = None
    class_depth: int | None = None
    shard_size: int | None = None
    seed: int = 0
    workers: int | None = None
    buckets: bool = False
    conditioner: Conditioner | None = None


def pack(source: str, out: Path, options: Options) -> Manifest:
    with _workspace(out) as scratch:
        collection = open_source(source, out, scratch, options.table, options.labels, options.class_depth)
        shape = _shape(collection, options, source)
        with closing(Plan(collection.items, options.seed, scratch / "plan")) as plan:
            require(plan.count, f"{source} holds no images.")
            return Packer(collection, plan, shape, out, options).run()


class Packer:
    def __init__(
        self, collection: Collection, plan: Plan, shape: tuple[int, ...], out: Path, options: Options
    ) -> None:
        self.plan, self.out, self.options, self.work = plan, out, options, out / UNFINISHED
        labels = [label for label in plan.labels if label is not None]
        names, self.numbers = number_classes(
            labels, options.classes, collection.numbered, collection.class_names
        )
        require(
            not names or plan.labels[None] <= plan.labels.total() / 2,
            f"Most images ({plan.labels[None]}) have no class. To pack without labels: --classes none",
        )
        require(
            plan.captioned or not options.conditioner, "--encode-captions needs captions, and found none."
        )
        buckets = bucket_sizes(shape[-1]) if options.buckets else []
        self.converter = Converter(
            collection.decode, shape, "npy" if options.codec or len(shape) == 1 else options.format, buckets
        )
        self.per_shard = options.shard_size or max(1, min(SHARD_SAMPLES, SHARD_BYTES // math.prod(shape)))
        preprocessing = {
            "crop": "nearest bucket" if buckets else "ADM centre crop" if len(shape) == 3 else None,
            "format": self.converter.format,
            "seed": options.seed,
            "shard_size": self.per_shard,
            "source_checksum": f"{plan.checksum:032x}",
            **({} if getattr(options.codec, "flip", True) else {"mirrored": False}),
        }
        codec = signature_of(options.codec) if options.codec else None
        self.manifest = Manifest(shape, names, [], plan.captioned > 0, preprocessing, codec)
        self.manifest.buckets = [list(size) for size in buckets]
        self.manifest.conditioner = signature_of(options.conditioner) if options.conditioner else None

    def run(self) -> Manifest:
        if earlier := self._earlier(self.out / NAME):
            locate(str(self.out))  # refuses missing and cut shards
            log.info("%s is already packed.", self.out)
            return earlier
        self._earlier(self.work / NAME)
        shards = range(-(-self.plan.count // self.per_shard))
        missing = {number for number in shards if not self._is_done(number)}
        if len(missing) < len(shards):
            log.info("Continuing: %d of %d shards are finished.", len(shards) - len(missing), len(shards))
        items = (self._checked(item) for i, item in enumerate(self.plan) if i // self.per_shard in missing)
        converted = convert_all(items, self.converter, self.options.workers or available_cores())
        done = sum(len(self._keys(number)) for number in shards if number not in missing)
        with closing(converted), tqdm(None, "packing", self.plan.count, unit=" images", initial=done) as bar:
            for number in sorted(missing):
                self._write_shard(number, converted, bar)
        return self._finish(shards)

    def _earlier(self, path: Path) -> Manifest | None:
        """What an earlier command wrote there, which must have been the same command."""
        if not path.exists():
            return None
        earlier = Manifest.parse(path.read_bytes(), str(path))
        require(
            earlier and replace(earlier, class_counts=[], count=0, unreadable=0, shards=[]) == self.manifest,
            f"{self.out} was packed from other images or options. Choose a new folder, or delete it.",
        )
        return earlier

    def _checked(self, item: Item) -> Item:
        unlabelled = self.numbers and item.label is None and not item.problem
        return item._replace(problem="it has no class, unlike the others") if unlabelled else item

    def _keys(self, number: int) -> range:
        return range(self.plan.count)[number * self.per_shard :][: self.per_shard]

    def _shard(self, number: int) -> Path:
        return self.out / f"shard-{number:06}.tar"

    def _receipt(self, number: int) -> dict[str, Any]:
        return json.loads((self.work / f"{number}.json").read_bytes())

    def _is_done(self, number: int) -> bool:
        try:
            return bool(self._receipt(number)["bytes"] == self._shard(number).stat().st_size)
        except FileNotFoundError:
            return False

    def _write_shard(self, number: int, converted: Iterator[tuple[Item, Converted]], bar: tqdm) -> None:
        keys, partial = self._keys(number), self.work / "scratch" / "shard"
        labels: Counter[int] = Counter()
        left_out = []
        with partial.open("wb") as file:
            results = encoded(islice(converted, len(keys)), self.options.codec, self.options.conditioner)
            for key, (item, x, features) in zip(keys, results, strict=True):
                bar.update()
                if isinstance(x, Unreadable):
                    left_out.append(f"{item.name}: {x}")
                    continue
                payload, size = x
                members = {
                    self.converter.format: payload if isinstance(payload, bytes) else array_bytes(payload)
                }
                if size:
                    members["json"] = json.dumps({"height": size[0], "width": size[1]}).encode()
                if features:
                    members["features"] = features
                if self.numbers:
                    labels[label := self.numbers[item.label or ""]] += 1
                    members["cls"] = b"%d" % label
                if self.manifest.captions:
                    members["txt"] = caption_bytes(item)
                write_record(file, f"{key:09}", members)
            file.write(END)
        flush_to_disk(partial)
        self.manifest.write(self.work / NAME)
        length = partial.replace(self._shard(number)).stat().st_size
        receipt = {
            "count": len(keys) - len(left_out),
            "bytes": length,
            "labels": labels,
            "left_out": left_out,
        }
        write_text(self.work / f"{number}.json", json.dumps(receipt))

    def _finish(self, shards: Iterable[int]) -> Manifest:
        manifest = replace(self.manifest, class_counts=[0] * len(self.manifest.class_names), shards=[])
        left_out = []
        for number in shards:
            receipt = self._receipt(number)
            left_out += receipt["left_out"]
            manifest.count += receipt["count"]
            for label, count in receipt["labels"].items():
                manifest.class_counts[int(label)] += count
            if receipt["count"]:
                manifest.shards.append(Shard(self._shard(number).name, receipt["count"], receipt["bytes"]))
            else:
                self._shard(number).unlink()
        if not manifest.count:
            (self.work / NAME).unlink()
            raise UsageError(f"None of the {len(left_out)} images can be read. For example, {left_out[0]}.")
        manifest.unreadable = len(left_out)
        if left_out:
            with replacing(self.out / LEFT_OUT) as partial:
                lines = (line.replace("\n", "\\n") + "\n" for line in sorted(left_out))
                partial.write_text("".join(lines), encoding="utf-8", errors="backslashreplace")
        manifest.write(self.out / NAME)
        return manifest


def _shape(collection: Collection, options: Options, source: str) -> tuple[int, ...]:
    own = collection.shape
    if own and len(own) == 1:
        require(
            not (options.size or options.codec or options.buckets),
            f"{source} holds vectors, which have no --size. Images need (N, H, W) or (N, H, W, C).",
        )
        return own
    size = options.size or (min(own[1:]) if own else 0)
    require(size, "Give the side of the packed images, as in --size 256.")
    require(size * size <= MAX_PIXELS, f"--size {size} exceeds the limit of {MAX_PIXELS:,} pixels.")
    shape = (options.channels or (own[0] if own and not options.codec else 3), size, size)
    if options.codec:
        options.codec.shape(shape)  # refuses a size that it cannot encode
    return shape


@contextmanager
def _workspace(out: Path) -> Iterator[Path]:
    """Lock `out` and yield an empty scratch folder. Only a pack that can be continued leaves traces."""
    work, created = out / UNFINISHED, not out.exists()
    ours = (work / NAME).exists() or (out / NAME).exists()
    require(
        created or ours or (out.is_dir() and all(path.name.startswith(".") for path in out.iterdir())),
        f"{out} exists and is not an empty folder. Choose a new folder for the shards.",
    )
    work.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(work / "lock").acquire(blocking=False)
    except Timeout:
        raise UsageError(f"Another command is packing into {out}.") from None
    with lock:
        try:
            shutil.rmtree(work / "scratch", ignore_errors=True)
            (work / "scratch").mkdir()
            yield work / "scratch"
        except sqlite3.OperationalError as error:
            raise UsageError(f"The list of images cannot be written to {out}: {error}.") from error
        finally:
            resumable = (work / NAME).exists() and not (out / NAME).exists()
            shutil.rmtree(work / "scratch" if resumable else work, ignore_errors=True)
            if created and not any(out.iterdir()):
                out.rmdir()
