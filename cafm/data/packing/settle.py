"""Settles what a source's samples become: their shape, their range or statistics, and their fields."""

import math
from collections.abc import Iterable

from cafm.data.buckets import bucket_sizes
from cafm.data.images import MAX_PIXELS
from cafm.data.packing.convert import Converter
from cafm.data.packing.fields import settle_fields
from cafm.data.packing.items import Item, ItemSource
from cafm.data.packing.measure import scaling_of_files
from cafm.data.packing.options import Options
from cafm.data.packing.raw import measure_arrays
from cafm.data.ranges import Scaling
from cafm.utils.errors import UsageError, require

MAX_COLUMNS = 4096  # a longer vector is standardised like a signal


def image_shape(source: ItemSource, options: Options, name: str) -> tuple[int, ...] | None:
    """Return the shape to which images are brought, or None for arrays. Refuse options that do not apply."""
    if source.arrays:
        require(
            not (options.codec and options.raw),
            "--vae encodes images. Pack latents with --raw alone, and give their form to the run as Shards.latents.",
        )
        require(
            not (options.size or options.codec or options.buckets or options.range or options.channels),
            f"{name} holds {'arrays' if options.raw else 'vectors'}, which have no --size, --channels or --range. "
            "Images need (N, H, W) or (N, H, W, C), and no --raw.",
        )
        return None
    require(options.channel_axis is None, "--channel-axis needs --raw.")
    own = source.shape
    sides = (options.size, options.size) if options.size else own[1:] if own else ()
    if not sides or (options.buckets and len(set(sides)) > 1):
        raise UsageError("Give the side of the packed images, as in --size 256. For .npy files, add --raw.")
    require(math.prod(sides) <= MAX_PIXELS, f"Images of that size exceed the limit of {MAX_PIXELS:,} pixels.")
    shape = (options.channels or (own[0] if own and not options.codec else 3), *sides)
    if options.codec:
        options.codec.shape(shape)  # refuses a size that it cannot encode
    return shape


def settle(source: ItemSource, items: Iterable[Item], options: Options, workers: int, name: str) -> Converter:
    """Build the converter of a source's items, which are iterated several times."""
    if shape := image_shape(source, options, name):
        scaling = source.scaling or scaling_of_files(items, source.decode, options.range, workers)
        stride = shape[-1] // options.codec.shape(shape)[-1] if options.codec else 1
        buckets = bucket_sizes(shape[-1], stride) if options.buckets else []
        fields = settle_fields(source, items, scaling, (shape[1], shape[2]), name)
        format = "npy" if options.codec else options.format
        return Converter(source.decode, scaling, shape, format, buckets, fields=fields)
    assert source.arrays
    axis, fields = options.channel_axis, settle_fields(source, items, Scaling(), None, name)
    vectors = not options.raw and source.shape and len(source.shape) == 1 and source.shape[0] <= MAX_COLUMNS
    if source.arrays.columns:
        require(axis is None, "Each column of a table is a channel. Leave --channel-axis out.")
    if axis is None and (source.arrays.columns or vectors):
        axis = 0
    shape, arrays = measure_arrays(source, items, axis, name)
    return Converter(source.decode, Scaling(), shape, "npy", arrays=arrays, fields=fields)
