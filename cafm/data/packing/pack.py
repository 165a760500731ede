"""Writing the shards. Each finished one leaves a receipt, so an interrupted pack continues."""

import logging
import math
from collections import Counter, deque
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from tqdm import tqdm

from cafm.core.contracts.options import CodecOptions
from cafm.data.checksums import Checksum, checksum_header
from cafm.data.locate import locate
from cafm.data.manifest import NAME, Manifest, Shard
from cafm.data.packing.classes import number_classes
from cafm.data.packing.convert import Converted, Converter
from cafm.data.packing.encode import caption_bytes, encode
from cafm.data.packing.items import Item, ItemSource, PackingOrder, read_and_hash
from cafm.data.packing.options import Options
from cafm.data.packing.output import SKIPPED, UNREADABLE, Output, Receipt
from cafm.data.packing.raw import report_channels
from cafm.data.packing.settle import image_shape, settle
from cafm.data.packing.sources import open_source
from cafm.data.signatures import signature_of
from cafm.data.stored_index import write_index
from cafm.data.streams import stream_records
from cafm.data.tars import END, write_record
from cafm.data.workers import parallel_map
from cafm.utils.errors import UsageError, require
from cafm.utils.files import json_digest
from cafm.utils.threads import available_cores
from cafm.utils.urls import shown

SHARD_BYTES, SHARD_SAMPLES = 256 << 20, 10_000  # by default, a shard holds no more raw pixels or samples

log = logging.getLogger(__name__)


def pack(source: str, out: Path, options: Options) -> Manifest:
    """Pack a source into shards in `out`, or continue or verify an earlier pack there."""
    output = Output(out)
    with output.locked():
        opened = open_source(source, out, output.scratch, options)
        image_shape(opened, options, shown(source))  # wrong options are refused before the long listing
        with closing(PackingOrder(opened.items, options.seed, output.scratch / "plan")) as plan:
            require(plan.count, f"{shown(source)} holds no {'.npy files' if options.raw else 'images'}.")
            manifest = Packer(opened, plan, shown(source), output, options).run()
        write_index(out, manifest.shards)
        return manifest


class Packer:
    """Settles the classes, range and format of a pack, and then writes its shards."""

    def __init__(
        self, source: ItemSource, plan: PackingOrder, name: str, output: Output, options: Options
    ) -> None:
        self.plan, self.output, self.options, self.skipped = plan, output, options, source.skipped
        self.dated_checksum = source.dated_checksum or (lambda: plan.dated_checksum)
        self.workers = options.workers or available_cores()
        labels = [label for label in plan.labels if label is not None]
        names, self.numbers = number_classes(labels, options.classes, source.numbered, source.class_names)
        require(
            not names or plan.labels[None] <= plan.labels.total() / 2,
            f"Most images ({plan.labels[None]}) have no class. To pack without labels: --classes none",
        )
        require(
            plan.captioned or not options.conditioner, "--encode-captions needs captions, and found none."
        )
        self.converter = converter = settle(source, plan, options, self.workers, name)
        shape, buckets, scaling, format = (
            converter.shape,
            converter.buckets,
            converter.scaling,
            converter.format,
        )
        if converter.arrays and (options.raw or converter.arrays.columns):
            report_channels(converter.arrays)
        self.per_shard = options.shard_size or max(
            1, min(SHARD_SAMPLES, SHARD_BYTES // _sample_bytes(converter))
        )
        self.shards = range(math.ceil(plan.count / self.per_shard))
        crop = "nearest bucket" if buckets else "ADM centre crop"
        preprocessing: dict[str, Any] = {
            "crop": None if converter.arrays else crop,
            "format": format,
            "seed": options.seed,
            "shard_size": self.per_shard,
        }
        if scaling.ranges:
            preprocessing["ranges"] = {kind: list(bounds) for kind, bounds in sorted(scaling.ranges.items())}
        if not CodecOptions(options.codec).flip:
            preprocessing["mirrored"] = False
        codec = signature_of(options.codec) if options.codec else None
        self.manifest = Manifest(shape, names, [], plan.captioned, preprocessing, codec)
        self.manifest.arrays = converter.arrays
        self.manifest.fields = {request.name: field for request, field in converter.fields}
        self.manifest.buckets = [list(size) for size in buckets]
        self.manifest.conditioner = signature_of(options.conditioner) if options.conditioner else None

    def run(self) -> Manifest:
        """Write the shards that are missing, and then the manifest."""
        if earlier := self._earlier(self.output.folder / NAME):
            self._confirm(earlier)
            log.info("%s is already packed.", self.output.folder)
            return earlier
        receipts = self._finished() if self._earlier(self.output.work / NAME) else {}
        missing = [number for number in self.shards if number not in receipts]
        converted = parallel_map(self.converter, self._items(set(missing)), self.workers)
        done = sum(len(self._keys(number)) for number in receipts)
        with closing(converted), tqdm(None, "packing", self.plan.count, unit=" samples", initial=done) as bar:
            for number in missing:
                receipts[number] = self._write_shard(number, converted, bar)
        return self._finish([receipts[number] for number in self.shards])

    def _earlier(self, path: Path) -> Manifest | None:
        """Read the manifest that an earlier command wrote there, and require that it had the same options."""
        if not path.exists():
            return None
        try:
            earlier = Manifest.parse(path.read_bytes(), str(path))
        except UsageError as error:
            raise UsageError(f"{error.message} For that, choose a new folder or delete this one.") from error
        self._require_same(earlier is not None and _settings(earlier) == _settings(self.manifest))
        if earlier and earlier.arrays and self.manifest.arrays:
            self._require_same(earlier.arrays.axis == self.manifest.arrays.axis)
        return earlier

    def _confirm(self, earlier: Manifest) -> None:
        """Require that a finished pack's shards are undamaged, and were made of this source."""
        shards = locate(str(self.output.folder / NAME)).shards  # refuses missing and cut ones
        if earlier.version == 1:
            source = self.dated_checksum()
        else:
            for shard in tqdm(shards, "verifying", unit="shard", delay=2, leave=False):
                deque(stream_records(shard), maxlen=0)
            source = json_digest(list(self._sources(self.shards).values()))
        self._require_same(earlier.preprocessing.get("source_checksum") == source)

    def _finished(self) -> dict[int, Receipt]:
        """Return the receipts of an interrupted pack, whose shards must have been made of this source."""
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
        """Compute for each of these shards a checksum of its items as they are now, whatever their dates."""
        checksums = {number: Checksum() for number in sorted(numbers)}
        owners = [number for number in checksums for _ in self._keys(number)]
        with closing(parallel_map(_hashed, self._items(checksums), self.workers)) as items:
            bar = tqdm(items, "comparing", len(owners), unit=" samples", delay=2, leave=False)
            for number, item in zip(owners, bar, strict=True):
                checksums[number].add_values(item.identity)
        return {number: str(checksum) for number, checksum in checksums.items()}

    def _items(self, numbers: Container[int]) -> Iterator[Item]:
        """Yield the items of these shards."""
        for place, item in enumerate(self.plan):
            if place // self.per_shard in numbers:
                unlabelled = self.numbers and item.label is None and not item.problem
                yield item._replace(problem="it has no class, unlike the others") if unlabelled else item

    def _keys(self, number: int) -> range:
        """Return the places of a shard's items in the plan, which become their keys."""
        return range(self.plan.count)[number * self.per_shard :][: self.per_shard]

    def _write_shard(self, number: int, converted: Iterator[Converted], bar: tqdm) -> Receipt:
        keys, partial = self._keys(number), self.output.scratch / "shard"
        checksum, source = Checksum(), Checksum()
        labels: Counter[str] = Counter()
        unreadable, skipped = [], []
        with partial.open("wb") as file:
            file.write(checksum_header(checksum))  # keeps the place of the final one
            samples = encode(islice(converted, len(keys)), self.options.codec, self.options.conditioner)
            for key, (item, members, more_frames) in zip(keys, samples, strict=True):
                bar.update()
                source.add_values(item.identity)
                if item.problem:
                    unreadable.append(f"{item.name}: {item.problem}")
                    continue
                if more_frames:
                    skipped.append(f"{item.name}: only its first frame or page is packed")
                if self.numbers:
                    label = str(self.numbers[item.label or ""])
                    labels[label] += 1
                    members["cls"] = label.encode()
                if self.manifest.captions:
                    members["txt"] = caption_bytes(item)
                write_record(file, f"{key:09}", members)
                for extension, data in members.items():
                    checksum.add(f"{key:09}.{extension}", len(data), data)
            file.write(END)
            file.seek(0)
            file.write(checksum_header(checksum))
        count, size = len(keys) - len(unreadable), partial.stat().st_size
        receipt = Receipt(count, size, str(checksum), str(source), dict(labels), unreadable, skipped)
        self.manifest.write(self.output.work / NAME)
        self.output.add_shard(number, partial, receipt)
        return receipt

    def _finish(self, receipts: Sequence[Receipt]) -> Manifest:
        """Add up the receipts, remove empty shards, and write the lists and the manifest."""
        manifest = self.manifest
        manifest.class_counts = [0] * len(manifest.class_names)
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
            kind = "arrays" if manifest.arrays else "images"
            raise UsageError(
                f"None of the {len(unreadable)} {kind} can be read. For example, {unreadable[0]}."
            )
        if manifest.arrays and manifest.arrays.columns:
            manifest.arrays = replace(manifest.arrays, class_counts=tuple(manifest.class_counts))
        manifest.preprocessing["source_checksum"] = json_digest([receipt.source for receipt in receipts])
        manifest.unreadable, manifest.skipped = len(unreadable), len(skipped)
        self.output.add_list(UNREADABLE, unreadable)
        self.output.add_list(SKIPPED, skipped)
        self.output.add_manifest(manifest)
        return manifest


def _settings(manifest: Manifest) -> tuple[object, ...]:
    """Return the part of a manifest that is settled before any image is converted."""
    preprocessing = {key: value for key, value in manifest.preprocessing.items() if key != "source_checksum"}
    return manifest.sample_format, manifest.captions, preprocessing


def _hashed(item: Item) -> Item:
    return read_and_hash(item)[0]


def _sample_bytes(converter: Converter) -> int:
    """Estimate the size of a sample before any compression."""
    raw = converter.arrays and len(converter.shape) > 1
    return math.prod(converter.shape) * (4 if raw else 1) + sum(
        math.prod(f["shape"]) for _, f in converter.fields
    )
