"""What DATA names: built-in data, a folder, a file, a glob, a brace pattern or URLs."""

from dataclasses import dataclass
from pathlib import Path

from cafm.data import manifest as manifests
from cafm.data.manifest import Manifest, Shard
from cafm.data.tars import SUFFIXES
from cafm.errors import require

BUILT_IN = {name: Path(__file__).parents[1] / "assets" / name for name in ("digits", "digits-test")}


@dataclass(frozen=True)
class Location:
    shards: list[Shard]
    manifest: Manifest | None


def locate(data: str) -> Location:
    folder = BUILT_IN.get(data) or Path(data).expanduser()
    require(folder.is_dir(), f"There is no folder {data}.")
    file = folder / manifests.NAME
    manifest = Manifest.parse(file.read_bytes(), str(file)) if file.is_file() else None
    if manifest:
        return Location([Shard(str(folder / s.name), s.count, s.bytes) for s in manifest.shards], manifest)
    shards = [Shard(str(path)) for path in sorted(folder.iterdir()) if path.name.lower().endswith(SUFFIXES)]
    require(shards, f"{data} holds no shards. Make them with: cafm pack {data} OUT --size N")
    return Location(shards, None)
