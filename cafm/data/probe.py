"""Works out how to decode shards, from their manifest or else from their first samples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from cafm.core.contracts.data import Field, LatentForm
from cafm.data import images
from cafm.data.fields import Request, packed_field
from cafm.data.index import Index
from cafm.data.locate import Location
from cafm.data.records import Record
from cafm.data.samples import Decoder, describe_field, has_caption, payload_of, raw_label, unless_corrupt
from cafm.utils.errors import Unreadable, require


class Wishes(NamedTuple):
    """The settings of `Shards` that bear on decoding. None leaves the choice to the data."""

    size: int | None
    channels: int | None
    classes: int | None
    captions: bool | None
    latents: LatentForm | None
    requests: Sequence[Request]


@dataclass(frozen=True)
class Probe:
    """A look at the shards called `name`."""

    name: str
    location: Location
    records: Sequence[Record]  # the first ones
    wishes: Wishes
    indexed: bool  # whether the shards are read by index
    index: Callable[[], Index]  # builds it, which may take a pass over all shards

    def decoder(self) -> Decoder:
        """Settle the form of the samples, and refuse wishes that the shards cannot meet."""
        manifest = self.location.manifest
        classes = self._count_classes()
        captioned = self._has_captions()
        require(
            captioned or not self.wishes.captions, f"{self.name} has no captions. Add them with `cafm pack`."
        )
        captions = captioned and not classes if self.wishes.captions is None else self.wishes.captions
        shape, dtype = self._stored_form()
        raw = bool(self.wishes.latents or (manifest and manifest.arrays))
        if raw:
            require(
                self.wishes.latents or not (self.wishes.size or self.wishes.channels),
                f"{self.name} holds arrays, not images, so Shards.size and Shards.channels must be None. "
                "If they are a VAE's latents, give their form as Shards.latents.",
            )
        elif manifest and self.wishes.size:
            require(
                len(set(manifest.shape[1:])) < 2,
                f"{self.name} holds oblong images, but the run's size is {self.wishes.size}. "
                f"Pack them again with --size {self.wishes.size}, or set Shards.size=None.",
            )
            require(
                manifest.shape[1:] == (self.wishes.size, self.wishes.size),
                f"{self.name} was packed at size {manifest.shape[-1]}, but the run's size is {self.wishes.size}. "
                f"Pack the images again with --size {self.wishes.size}, or set Shards.size={manifest.shape[-1]}.",
            )
        if dtype == "uint8" and len(shape) == 3:
            shape = (
                self.wishes.channels or shape[0],
                self.wishes.size or shape[1],
                self.wishes.size or shape[2],
            )
        require(
            len(shape) in (1, 3) or raw or (manifest and manifest.codec),
            f"{self.name} holds arrays of shape {shape}. Latents need their manifest.json, or Shards.latents "
            "if another program computed them. Read other arrays with `cafm pack --raw`.",
        )
        features = bool(captions and manifest and manifest.conditioner)
        presumed = not (manifest or self.indexed or classes)
        return Decoder(
            shape,
            dtype,
            classes,
            captions,
            crop=bool(self.wishes.size),
            to_grey=self.wishes.channels == 1,
            features=features,
            presumed_unlabelled=presumed and self.wishes.classes is None and self.location.remote,
            presumed_uncaptioned=presumed and self.wishes.captions is None and not captioned,
            raw=raw,
            fields=[(request, self._field(request, shape, dtype)) for request in self.wishes.requests],
        )

    def _field(self, request: Request, shape: tuple[int, ...], dtype: str) -> Field:
        """Take a field's kind, shape and type from the manifest, or else from the first samples."""
        if manifest := self.location.manifest:
            return packed_field(request, manifest.fields, self.name)
        target = (shape[1], shape[2]) if dtype == "uint8" and len(shape) == 3 else None
        return describe_field(request, self.records, target, self.name)

    def _has_captions(self) -> bool:
        if manifest := self.location.manifest:
            return manifest.captions
        return self.index().captioned if self.indexed else any(map(has_caption, self.records))

    def _count_classes(self) -> int:
        if self.location.manifest and self.wishes.classes != 0:
            return len(self.location.manifest.class_names)
        if self.wishes.classes is not None:
            return self.wishes.classes
        labelled = any(unless_corrupt(raw_label, record) is not None for record in self.records)
        if self.location.remote and not self.indexed:
            require(
                not labelled,
                f"{self.name} has labels, but no manifest says how many classes there are. "
                "Set Shards.classes to their number, or to 0 to ignore them.",
            )
            return 0
        require(
            self.index().labels or not labelled,
            f"The labels in {self.name} are not class numbers. Have `cafm pack` number them, "
            "or set Shards.classes=0 to ignore them.",
        )
        return max(self.index().labels, default=-1) + 1

    def _stored_form(self) -> tuple[tuple[int, ...], str]:
        """Find the shape and type of the first readable sample, in colour if any of the others is."""
        manifest = self.location.manifest
        if manifest and manifest.arrays:
            return manifest.shape, manifest.arrays.dtype
        forms, reason = [], ""
        for record in self.records:
            try:
                x = payload_of(record)
            except Unreadable as error:
                reason = f"{record.name}: {error}"
                continue
            if self.wishes.latents:
                require(
                    isinstance(x, np.ndarray) and x.dtype.kind == "f" and not (manifest and manifest.codec),
                    f"Shards.latents is for arrays of floats from another program, unlike {self.name}.",
                )
                return np.asarray(x).shape, "float32"
            x = images.from_array(x) if isinstance(x, np.ndarray) and images.is_picture(x) else x
            x = images.to_array(x, len(x.getbands())) if isinstance(x, Image.Image) else x
            forms.append((x.shape, x.dtype.name))
            if manifest or x.shape[:1] != (1,):
                return forms[-1]
        require(forms, f"None of the first samples in {self.name} can be read. {reason}.")
        return forms[0]
