"""Pack images, a table of numbers or other arrays into shuffled WebDataset shards with a manifest.

SOURCE is a folder of images (flat, or one folder per class, with captions in .txt files or a table),
a CSV or JSONL table of images, a CSV of numbers, an .npy, .npz or IDX file, Parquet files of images,
or other shards. It may be remote, as in s3://bucket/photos or hf://datasets/OWNER/NAME. An interrupted pack continues.
"""

import argparse
import math
import re
from dataclasses import fields
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from cafm.utils.errors import abridged, counted, require

if TYPE_CHECKING:
    from cafm.data.manifest import Manifest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    add = parser.add_argument
    add("source", metavar="SOURCE")
    add("out", metavar="OUT", type=Path, help="a new folder for the shards")
    add("--size", type=int, metavar="N", help="crop to N×N pixels (arrays keep their size by default)")
    add(
        "--buckets",
        action="store_true",
        help="keep aspect ratios: crop to the nearest of nine shapes of area N²",
    )
    add("--channels", type=int, choices=(1, 3), help="default: 3 for image files, an array's own")
    add(
        "--range",
        type=float,
        nargs=2,
        metavar=("BLACK", "WHITE"),
        help="the values that are black and white in arrays and deep images (default: told from the values)",
    )
    add("--format", choices=("png", "jpg"), default="png", help="png is lossless (default), jpg smaller")
    add("--shard-size", type=int, metavar="N", help="samples per shard (default: up to 256 MB of pixels)")
    add("--seed", type=int, default=0, help="of the shuffle")
    add("--workers", type=int, metavar="N", help="processes (default: one per core)")

    add = parser.add_argument_group("classes and captions").add_argument
    add(
        "--table",
        type=Path,
        metavar="FILE",
        help="a CSV or JSONL table with file_name and caption or label, or none",
    )
    add("--labels", type=Path, metavar="FILE", help="the labels of an .npy or IDX file")
    add("--class-depth", type=int, metavar="N", help="the level of folders that are classes; 0 for none")
    add(
        "--classes",
        metavar="FILE|sorted|none",
        help="class names in order, one a line; or how to number them",
    )

    add = parser.add_argument_group("tables of numbers, and other arrays").add_argument
    add("--raw", action="store_true", help="the arrays are no images: keep their shape and their values")
    add(
        "--channel-axis",
        type=_axis,
        metavar="N|none",
        help="the axis of a raw sample whose entries are standardised apart (default: told from the data)",
    )
    add("--columns", nargs="+", metavar="NAME", help="the columns of numbers to learn (default: all)")
    add("--label-column", metavar="NAME|none", help="the column of classes (default: label or class)")
    add("--header", choices=("yes", "no"), help="whether the first row names the columns, if that is unclear")
    add("--decimal", choices=("point", "comma"), help="the decimal mark, if that is unclear")

    add = parser.add_argument_group("Parquet files, for which --label-column applies too").add_argument
    add("--image-column", metavar="NAME", help="the column of images (default: image, or the only one)")
    add("--caption-column", metavar="NAME|none", help="the column of captions (default: caption or text)")

    add = parser.add_argument_group("other conditions").add_argument
    add(
        "--fields",
        nargs="+",
        default=(),
        metavar="NAME[:KIND][=PATH]",
        help="further members of each sample to keep, such as a mask; KIND is image, mask or array",
    )

    add = parser.add_argument_group("latents").add_argument
    add("--vae", nargs="?", const=True, metavar="MODEL", help="store latents (default: sd-vae-ft-mse)")
    add("--vae-subfolder", metavar="NAME")
    add("--vae-scale", type=float, metavar="X", help="as the run's VAE.scale (default: the VAE's own)")
    add("--vae-shift", type=float, metavar="X", help="as the run's VAE.shift (default: the VAE's own)")
    add(
        "--pipeline",
        metavar="MODEL",
        help="store latents for this pipeline's folder or Hub name, instead of --vae",
    )
    add(
        "--encode-captions",
        action="store_true",
        help="also store the features of that pipeline's text encoder",
    )


def run(options: argparse.Namespace) -> None:
    """Check the options, pack, and print a summary."""
    for name, least in (("size", 1), ("shard_size", 1), ("workers", 1), ("class_depth", 0)):
        value = getattr(options, name)
        require(value is None or value >= least, f"--{name.replace('_', '-')} must be at least {least}.")
    if options.range:
        black, white = options.range = tuple(options.range)
        require(-math.inf < black < white < math.inf, "--range takes the value of black, then that of white.")
    vae = {name: getattr(options, f"vae_{name}") for name in ("subfolder", "scale", "shift")}
    vae = {name: value for name, value in vae.items() if value is not None}
    require(options.vae or not vae, "The --vae-… options need --vae.")
    require(not (options.vae and options.pipeline), "--pipeline brings its own VAE. Leave --vae out.")
    require(options.pipeline or not options.encode_captions, "--encode-captions needs --pipeline.")
    if isinstance(options.vae, str):
        vae["model"] = options.vae

    from cafm.core.contracts.options import EncoderOptions
    from cafm.core.registry import make, rebuild
    from cafm.data.packing.options import Options
    from cafm.data.packing.output import SKIPPED, UNREADABLE
    from cafm.data.packing.pack import pack
    from cafm.models.pipelines import describe

    settings = {f.name: getattr(options, f.name) for f in fields(Options) if hasattr(options, f.name)}
    codec = make("VAE", **vae) if options.vae else None
    if options.pipeline:
        _, card = describe(options.pipeline)
        codec = rebuild(card["codec"])
        require(
            EncoderOptions(codec).weights_name,
            f"{options.pipeline} works on pixels, so it has nothing to encode. Leave --pipeline out.",
        )
        settings["conditioner"] = rebuild(card["conditioner"]) if options.encode_captions else None
    manifest = pack(options.source, options.out, Options(codec=codec, **settings))
    print(summary(manifest, options.out))
    if manifest.unreadable:
        _print_list(f"Left out {manifest.unreadable:,} unreadable", options.out / UNREADABLE)
    if manifest.skipped:
        _print_list(f"Passed over {counted(manifest.skipped, 'file')}", options.out / SKIPPED)


def _axis(text: str) -> int | str:
    """Parse the value of --channel-axis."""
    if not re.fullmatch(r"none|-?\d+", text):
        raise argparse.ArgumentTypeError(f"must be the number of an axis or none, not {text}")
    return text if text == "none" else int(text)


def _print_list(heading: str, file: Path) -> None:
    """Print a heading, and the first lines of the file that lists what it counts."""
    if not file.is_file():  # deleted since an earlier command finished the pack
        print(f"{heading}.")
        return
    print(f"{heading}, all listed in {file}:")
    with file.open(encoding="utf-8", errors="replace") as lines:
        print("".join(f"  {line}" for line in islice(lines, 10)), end="")


def summary(manifest: "Manifest", out: Path) -> str:
    """Describe a finished pack in a few lines."""
    names, megabytes = manifest.class_names, sum(shard.bytes or 0 for shard in manifest.shards) / 1e6
    details = [
        (manifest.buckets, " or other shapes of that area"),
        (manifest.codec, " as latents"),
        (manifest.captions, ", with captions"),
        (manifest.conditioner, " and their features"),
    ]
    columns = manifest.arrays.columns if manifest.arrays else ()
    form = counted(len(columns), "column") if columns else "×".join(map(str, manifest.shape))
    form += "".join(words for present, words in details if present)
    lines = [
        f"{out}: {counted(manifest.count, 'sample')} of {form}, "
        f"in {counted(len(manifest.shards), 'shard')} ({megabytes:,.1f} MB)"
    ]
    if columns:
        lines.append(f"Columns: {abridged(columns, 10)}")
    for name, field in manifest.fields.items():
        shape = "×".join(map(str, field["shape"])) or "one number"
        lines.append(f"Field {name}: {field['kind']} of {shape}, {field['dtype']}")
    used = [f"{n} = {names[n]} ({count:,})" for n, count in enumerate(manifest.class_counts) if count]
    listed = ", ".join([*used[:10], "…"] if len(used) > 10 else used)
    lines.append(f"{counted(len(names), 'class')}: {listed}" if names else "No classes.")
    if len(used) < len(names):
        lines.append(f"{len(names) - len(used):,} classes have no sample, and keep their numbers.")
    return "\n".join(lines)
