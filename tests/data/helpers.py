"""Small shards as other tools write them."""

import io
import tarfile
from unittest import mock

import numpy as np
import torch
from PIL import Image

import cafm
from cafm.cli import main
from cafm.core.contracts.data import Cursor
from cafm.data.packing.pack import Packer


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def numbered_png(number, size=(8, 8)):
    """A plain image whose colour is its number."""
    return encoded(Image.new("RGB", size, (number % 256, number // 256, 0)))


def numbers_in(batch):
    return (batch["x"][:, 0, 0, 0].long() + 256 * batch["x"][:, 1, 0, 0].long()).tolist()


def write_tar(path, members, format=tarfile.PAX_FORMAT):
    path.parent.mkdir(parents=True, exist_ok=True)
    compression = {".gz": "gz", ".xz": "xz", ".bz2": "bz2"}.get(path.suffix, "")
    with tarfile.open(path, f"w:{compression}", format=format) as tar:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return path


def write_shards(folder, counts, suffix=".tar", corrupt=()):
    """Sample n has the colour n and the label n % 5."""
    for shard, numbers in enumerate(np.split(np.arange(sum(counts)), np.cumsum(counts)[:-1])):
        members = []
        for n in numbers.tolist():
            members += [
                (f"{n}.png", b"no" if n in corrupt else numbered_png(n)),
                (f"{n}.cls", b"%d" % (n % 5)),
            ]
        write_tar(folder / f"{shard:03}{suffix}", members)
    return folder


def shards(path, **settings):
    return cafm.make("Shards", path=str(path), **{"workers": 0, **settings})


def read(source, steps, **cursor):
    """The samples' numbers, one list for each step, and the state afterwards."""
    batches = source.batches(Cursor(**{"seed": 0, "batch": 4, **cursor}))
    try:
        return [numbers_in(next(batches)) for _ in range(steps)], batches.state()
    finally:
        batches.close()


def flat(batches):
    return [number for batch in batches for number in batch]


def everything(path, **settings):
    return torch.cat(list(shards(path, **settings).once()))


def pack(source, out, *options):
    return main(["pack", str(source), str(out), "--workers=1", *map(str, options)])


def pack_two_shards(source, out, *options):
    """A pack that is interrupted when it begins its third shard."""
    write_shard = Packer._write_shard

    def interrupted(self, number, *rest):
        if number == 2:
            raise KeyboardInterrupt
        return write_shard(self, number, *rest)

    with mock.patch.object(Packer, "_write_shard", interrupted):
        assert pack(source, out, *options) == 130


def write_files(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return folder
