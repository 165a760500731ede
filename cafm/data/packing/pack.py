"""Writing the shards. Each finished one leaves a receipt, so an interrupted pack continues."""

import json
import logging
import math
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from tqdm import tqdm

from cafm.core.contracts.data import Codec, Conditioner
from cafm.core.contracts.options import CodecOptions
from cafm.data.buckets import bucket_sizes
from cafm.data.checksums import Checksum, header_with
from cafm.data.images import MAX_PIXELS, Unreadable
from cafm.data.index import Index
from cafm.data.locate import locate
from cafm.data.manifest import NAME, Manifest, Shard
from cafm.data.packing.classes import number_classes
from cafm.data.packing.convert import Converted, Converter, Packed, in_parallel
from cafm.data.packing.encode import caption_bytes, encoded
from cafm.data.packing.items import Collection, Item, PackingOrder, with_content
from cafm.data.packing.output import SKIPPED, UNREADABLE, Output, Receipt
from cafm.data.packing.sources import Reading, open_source
from cafm.data.packing.survey import scaling_of_files
from cafm.data.samples import array_bytes
from cafm.data.signatures import signature_of
from cafm.data.tars import END, write_record
from cafm.utils.errors import UsageError, require
from cafm.utils.threads import available_cores
from cafm.utils.urls import shown

SHARD_BYTES, SHARD_SAMPLES = 256 << 20, 10_000  # by default, a shard holds no more raw pixels or samples

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options(Reading):
    """As `cafm pack --help` describes them."""

    channels: int | None = None
    format: str = "png"
    codec: Codec | None = None
    classes: str | None = None
    shard_size: int | None = None
    seed: int = 0
    workers: int | None = None
    buckets: bool = False
    conditioner: Conditioner | None = None


def pack(source: str, out: Path, options: Options) -> Manifest:
    output = Output(out)
    with output.locked():
        collection = open_source(source, out, output.scratch, options)
        shape = _shape(collection, options, shown(source))
        with closing(PackingOrder(collection.items, options.seed, output.scratch / "plan")) as plan:
            require(plan.count, f"{shown(source)} holds no images.")
            return Packer(collection, plan, shape, output, options).run()


class Packer:
    def __init__(
        self,
        collection: Collection,
        plan: PackingOrder,
        shape: tuple[int, ...],
        output: Output,
        options: Options,
    ) -> None:
        self.plan, self.output, self.options, self.skipped = plan, output, options, collection.skipped
        self.workers = options.workers or available_cores()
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
        scaling = collection.scaling or scaling_of_files(plan, collection.decode, options.range, self.workers)
        format = "npy" if options.codec or len(shape) == 1 else options.format
        self.converter = Converter(collection.decode, scaling, shape, format, buckets)
        self.per_shard = options.shard_size or max(1, min(SHARD_SAMPLES, SHARD_BYTES // math.prod(shape)))
        self.shards = range(-(-plan.count // self.per_shard))
        preprocessing: dict[str, Any] = {
            "crop": "nearest bucket" if buckets else "ADM centre crop" if len(shape) == 3 else None,
            "format": format,
            "seed": options.seed,
            "shard_size": self.per_shard,
        }
        if scaling.ranges:
            preprocessing["ranges"] = {kind: list(bounds) for kind, bounds in sorted(scaling.ranges.items())}
        if not CodecOptions(options.codec).flip:
            preprocessing["mirrored"] = False
        codec = signature_of(options.codec) if options.codec else None
        self.manifest = Manifest(shape, names, [], plan.captioned > 0, preprocessing, codec)
        self.manifest.buckets = [list(size) for size in buckets]
        self.manifest.conditioner = signature_of(options.conditioner) if options.conditioner else None

    def run(self) -> Manifest:
        if earlier := self._earlier(self.output.folder / NAME):
            self._confirm(earlier)
            log.info("%s is already packed.", self.output.folder)
            return earlier
        receipts = self._finished() if self._earlier(self.output.work / NAME) else {}
        missing = [number for number in self.shards if number not in receipts]
        converted = in_parallel(self.converter, self._items(set(missing)), self.workers)
        done = sum(len(self._keys(number)) for number in receipts)
        with closing(converted), tqdm(None, "packing", self.plan.count, unit=" images", initial=done) as bar:
            for number in missing:
                receipts[number] = self._write_shard(number, converted, bar)
        return self._finish([receipts[number] for number in self.shards])

    def _earlier(self, path: Path) -> Manifest | None:
        """What an earlier command wrote there, which must have had the same options."""
        if not path.exists():
            return None
        try:
            earlier = Manifest.parse(path.read_bytes(), str(path))
        except UsageError as error:
            raise UsageError(f"{error.message} For that, choose a new folder or delete this one.") from error
        self._require_same(earlier is not None and _settings(earlier) == _settings(self.manifest))
        return earlier

    def _confirm(self, earlier: Manifest) -> None:
        """Require that a finished pack's shards are sound, and were made of this source."""
        shards = locate(str(self.output.folder / NAME)).shards  # refuses missing and cut ones
        if earlier.version == 1:
            source = self.plan.dated_checksum
        else:
            Index(shards, verify=True)
            source = _joined(self._sources(self.shards).values())
        self._require_same(earlier.preprocessing.get("source_checksum") == source)

    def _finished(self) -> dict[int, Receipt]:
        """The receipts of an interrupted pack, whose shards must have been made of this source."""
        self._require_same(not self.output.has_shard_beyond(len(self.shards)))
        receipts = {number: receipt for number in self.shards if (receipt := self.output.finished(number))}
        self._require_same(self._sources(receipts) == {n: receipt.source for n, receipt in receipts.items()})
        log.info("Continuing: %d of %d shards are finished.", len(receipts), len(self.shards))
        return receipts

    def _require_same(self, same: bool) -> None:
        require(
            same,
            f"{self.output.folder} was packed from other images or options. Choose a new folder, or delete it.",
        )

    def _sources(self, numbers: Iterable[int]) -> dict[int, str]:
        """For each of these shards, a checksum of its items as they are now. Dates do not enter it."""
        checksums = {number: Checksum() for number in sorted(numbers)}
        owners = [number for number in checksums for _ in self._keys(number)]
        with closing(in_parallel(with_content, self._items(checksums), self.workers)) as items:
            bar = tqdm(items, "comparing", len(owners), unit=" images", delay=2, leave=False)
            for number, item in zip(owners, bar, strict=True):
                checksums[number].add_values(item.identity)
        return {number: str(checksum) for number, checksum in checksums.items()}

    def _items(self, numbers: Container[int]) -> Iterator[Item]:
        """The items of these shards."""
        for place, item in enumerate(self.plan):
            if place // self.per_shard in numbers:
                unlabelled = self.numbers and item.label is None and not item.problem
                yield item._replace(problem="it has no class, unlike the others") if unlabelled else item

    def _keys(self, number: int) -> range:
        return range(self.plan.count)[number * self.per_shard :][: self.per_shard]

    def _write_shard(self, number: int, converted: Iterator[tuple[Item, Converted]], bar: tqdm) -> Receipt:
        keys, partial = self._keys(number), self.output.scratch / "shard"
        checksum, source = Checksum(), Checksum()
        labels: Counter[str] = Counter()
        unreadable, skipped = [], []
        with partial.open("wb") as file:
            file.write(header_with(checksum))  # keeps the place of the final one
            results = encoded(islice(converted, len(keys)), self.options.codec, self.options.conditioner)
            for key, (item, x, features) in zip(keys, results, strict=True):
                bar.update()
                source.add_values(item.identity)
                if isinstance(x, Unreadable):
                    unreadable.append(f"{item.name}: {x}")
                    continue
                if x.more_frames:
                    skipped.append(f"{item.name}: only its first frame or page is packed")
                members = self._members(item, x, features)
                if self.numbers:
                    labels[members["cls"].decode()] += 1
                write_record(file, f"{key:09}", members)
                for extension, data in members.items():
                    checksum.add(f"{key:09}.{extension}", len(data), data)
            file.write(END)
            file.seek(0)
            file.write(header_with(checksum))
        count, size = len(keys) - len(unreadable), partial.stat().st_size
        receipt = Receipt(count, size, str(checksum), str(source), dict(labels), unreadable, skipped)
        self.manifest.write(self.output.work / NAME)
        self.output.add_shard(number, partial, receipt)
        return receipt

    def _members(self, item: Item, x: Packed, features: bytes | None) -> dict[str, bytes]:
        members = {
            self.converter.format: x.payload if isinstance(x.payload, bytes) else array_bytes(x.payload)
        }
        if x.size:
            members["json"] = json.dumps({"height": x.size[0], "width": x.size[1]}).encode()
        if features:
            members["features"] = features
        if self.numbers:
            members["cls"] = b"%d" % self.numbers[item.label or ""]
        if self.manifest.captions:
            members["txt"] = caption_bytes(item)
        return members

    def _finish(self, receipts: Sequence[Receipt]) -> Manifest:
        manifest = replace(self.manifest, class_counts=[0] * len(self.manifest.class_names), shards=[])
        unreadable, skipped = [], list(self.skipped)
        for number, receipt in enumerate(receipts):
            unreadable += receipt.unreadable
            skipped += receipt.skipped
            manifest.count += receipt.count
            for label, count in receipt.labels.items():
                manifest.class_counts[int(label)] += count
            shard = self.output.shard(number)
            if receipt.count:
                manifest.shards.append(Shard(shard.name, receipt.count, receipt.bytes, receipt.checksum))
            else:
                shard.unlink()
        if not manifest.count:
            (self.output.work / NAME).unlink()
            raise UsageError(
                f"None of the {len(unreadable)} images can be read. For example, {unreadable[0]}."
            )
        source = _joined(receipt.source for receipt in receipts)
        manifest.preprocessing = {**manifest.preprocessing, "source_checksum": source}
        manifest.unreadable, manifest.skipped = len(unreadable), len(skipped)
        self.output.add_list(UNREADABLE, unreadable)
        self.output.add_list(SKIPPED, skipped)
        self.output.add_manifest(manifest)
        return manifest


def _settings(manifest: Manifest) -> Manifest:
    """The part of a manifest that is settled before any image is converted."""
    preprocessing = {key: value for key, value in manifest.preprocessing.items() if key != "source_checksum"}
    results: dict[str, Any] = {"class_counts": [], "count": 0, "unreadable": 0, "skipped": 0, "shards": []}
    return replace(manifest, preprocessing=preprocessing, version=0, **results)


def _joined(checksums: Iterable[str]) -> str:
    joined = Checksum()
    joined.add_values(list(checksums))
    return str(joined)


def _shape(collection: Collection, options: Options, source: str) -> tuple[int, ...]:
    own = collection.shape
    if own and len(own) == 1:
        require(
            not (options.size or options.codec or options.buckets or options.range),
            f"{source} holds vectors, which have no --size or --range. Images need (N, H, W) or (N, H, W, C).",
        )
        return own
    sides = (options.size, options.size) if options.size else own[1:] if own else ()
    square = len(set(sides)) == 1
    require(
        square or (sides and not options.buckets), "Give the side of the packed images, as in --size 256."
    )
    require(math.prod(sides) <= MAX_PIXELS, f"Images of that size exceed the limit of {MAX_PIXELS:,} pixels.")
    shape = (options.channels or (own[0] if own and not options.codec else 3), *sides)
    if options.codec:
        options.codec.shape(shape)  # refuses a size that it cannot encode
    return shape
