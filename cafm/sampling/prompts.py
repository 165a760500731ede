"""Files of prompts, and the folder layouts that the scorers of GenEval and DPG-Bench read."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from cafm.errors import UsageError, require
from cafm.files import copy_file, read_text, replacing, write_text

PER_PROMPT = 4  # in both benchmarks


def read_prompts(path: Path) -> list[str]:
    """One prompt a line, or JSON lines with a "prompt" each."""
    if path.suffix.lower() == ".jsonl":
        return [row["prompt"] for row in read_json_lines(path, {"prompt": str})]
    prompts = [line.strip() for line in read_text(path).split("\n") if line.strip()]
    require(prompts, f"{path} holds no prompts.")
    return prompts


@dataclass
class GenEval:
    """`00000/metadata.jsonl` and `00000/samples/0000.png`, numbered by the lines of the prompt file."""

    rows: list[dict[str, Any]]
    name = "geneval"

    @classmethod
    def read(cls, path: Path) -> "GenEval":
        return cls(read_json_lines(path, {"prompt": str, "tag": str, "include": list}))

    @property
    def prompts(self) -> list[str]:
        return [row["prompt"] for row in self.rows]

    def write(self, folder: Path, number: int, images: list[Path]) -> None:
        write_text(folder / f"{number:05}" / "metadata.jsonl", json.dumps(self.rows[number]))
        for turn, image in enumerate(images):
            copy_file(image, folder / f"{number:05}" / "samples" / f"{turn:04}.png")


@dataclass
class DPG:
    """`ID.png` for each `ID.txt`, with four samples in a gapless square."""

    ids: list[str]
    prompts: list[str]
    name = "dpg"

    @classmethod
    def read(cls, folder: Path) -> "DPG":
        files = sorted(folder.glob("[!.]*.txt"))
        require(
            files, f"{folder} holds no .txt files. Give the folder dpg_bench/prompts of ELLA's repository."
        )
        return cls([file.stem for file in files], [read_text(file).strip() for file in files])

    def write(self, folder: Path, number: int, images: list[Path]) -> None:
        tiles = [Image.open(image).convert("RGB") for image in images]
        side = tiles[0].width
        sheet = Image.new("RGB", (2 * side, 2 * side))
        for turn, tile in enumerate(tiles):
            sheet.paste(tile, (turn % 2 * side, turn // 2 * side))
        with replacing(folder / f"{self.ids[number]}.png") as partial:
            sheet.save(partial, compress_level=1)


def arrange(benchmark: GenEval | DPG, images: Path) -> Path:
    """Lay a finished job's images out beside them."""
    folder, files = images.with_name(benchmark.name), sorted(images.glob("[0-9]*.png"))
    for number in range(len(benchmark.prompts)):
        benchmark.write(folder, number, files[number * PER_PROMPT : (number + 1) * PER_PROMPT])
    return folder


def read_json_lines(path: Path, keys: dict[str, type]) -> list[dict[str, Any]]:
    rows = []
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if not line.strip():
            continue
        try:
            rows.append(json.loads(line))
        except (ValueError, RecursionError):
            raise UsageError(f"{path}:{number} is not JSON. Each line must hold one object.") from None
        for key, kind in keys.items():
            require(
                isinstance(rows[-1], dict) and isinstance(rows[-1].get(key), kind),
                f'{path}:{number} has no "{key}". Each line needs {", ".join(keys)}.',
            )
    require(rows, f"{path} is empty.")
    return rows
