"""Files of prompts, and the folder layouts that the scorers of GenEval and DPG-Bench read."""

import json
from pathlib import Path
from typing import Any

from PIL import Image

from cafm.data.packing.tables import cell, read_cells
from cafm.data.samples import TEXT_NAMES
from cafm.data.text import plain_text
from cafm.utils.errors import UsageError, require
from cafm.utils.files import copy_file, read_text, replacing, write_text

PER_PROMPT = 4  # in both benchmarks


def read_prompts(path: Path) -> list[str]:
    """Read prompts from lines of text, JSON lines with a "prompt" each, a JSON list, or a table's column."""
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        prompts = _prompts_in_table(path)
    elif suffix == ".json" and read_text(path).lstrip().startswith("["):
        prompts = _prompts_in_list(path)
    elif suffix in (".jsonl", ".ndjson", ".json") or read_text(path).lstrip().startswith('{"'):
        prompts = [row["prompt"] for row in read_json_lines(path, {"prompt": str})]
    else:
        prompts = [line for line in read_text(path).split("\n") if plain_text(line)]
    require(prompts, f"{path} holds no prompts.")
    return [plain_text(prompt) for prompt in prompts]


def _prompts_in_table(path: Path) -> list[str]:
    no_header = "has no column named prompt. Add that header, or give a .txt file with one prompt a line."
    names = ("prompt", "prompts", *TEXT_NAMES)
    return [cell(cells, names) or "" for _, cells in read_cells(path, names, no_header, columns=1)]


def _prompts_in_list(path: Path) -> list[str]:
    try:
        entries = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}.") from None
    prompts: list[Any] = [entry.get("prompt") if isinstance(entry, dict) else entry for entry in entries]
    require(
        all(isinstance(prompt, str) for prompt in prompts),
        f'{path} must list texts, or objects with a "prompt" each.',
    )
    return prompts


class GenEval:
    """GenEval's prompts. Its scorer reads `00000/metadata.jsonl` and `00000/samples/0000.png` and so on."""

    name = "geneval"

    def __init__(self, path: Path) -> None:
        self.rows = read_json_lines(path, {"prompt": str, "tag": str, "include": list})
        self.prompts = [row["prompt"] for row in self.rows]

    def write(self, folder: Path, number: int, images: list[Path]) -> None:
        """Write the folder of the prompt with this number."""
        write_text(folder / f"{number:05}" / "metadata.jsonl", json.dumps(self.rows[number]))
        for turn, image in enumerate(images):
            copy_file(image, folder / f"{number:05}" / "samples" / f"{turn:04}.png")


class DPG:
    """DPG-Bench's prompts. For each `ID.txt`, its scorer reads `ID.png` with four samples in a square."""

    name = "dpg"

    def __init__(self, folder: Path) -> None:
        self.files = sorted(folder.glob("[!.]*.txt"))
        remedy = "Give the folder dpg_bench/prompts of ELLA's repository."
        require(self.files, f"{folder} holds no .txt files. {remedy}")
        self.prompts = [read_text(file).strip() for file in self.files]

    def write(self, folder: Path, number: int, images: list[Path]) -> None:
        """Write the picture of the prompt with this number."""
        tiles = [Image.open(image).convert("RGB") for image in images]
        side = tiles[0].width
        sheet = Image.new("RGB", (2 * side, 2 * side))
        for turn, tile in enumerate(tiles):
            sheet.paste(tile, (turn % 2 * side, turn // 2 * side))
        with replacing(folder / f"{self.files[number].stem}.png") as partial:
            sheet.save(partial, compress_level=1)


def arrange(benchmark: GenEval | DPG, images: Path) -> Path:
    """Copy a finished job's images into the benchmark's layout, in a folder beside them, and return that."""
    folder, files = images.with_name(benchmark.name), sorted(images.glob("[0-9]*.png"))
    for number in range(len(benchmark.prompts)):
        benchmark.write(folder, number, files[number * PER_PROMPT : (number + 1) * PER_PROMPT])
    return folder


def read_json_lines(path: Path, keys: dict[str, type]) -> list[dict[str, Any]]:
    """Read one JSON object a line, each of which must have these keys with values of these types."""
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
