"""Scores with the circumstances under which they were measured, and tables that never mix circumstances."""

import json
import math
import statistics
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from cafm.evaluation.identity import DECODER_WEIGHTS
from cafm.utils.errors import UsageError, require, suggest
from cafm.utils.files import write_text

VERSION = 1
MAX_BYTES = 1 << 20  # of a file of scores


class DamagedScores(UsageError):
    """A file that should hold scores and does not."""


@dataclass(frozen=True)
class Scores:
    """Named numbers. They are NaN if any sample was not finite."""

    values: dict[str, float]
    count: int | None  # of the scored samples; stored statistics do not tell
    protocol: dict[str, Any] | None  # how they were drawn; None for real data and for files that do not tell
    extractor: dict[str, Any]  # its name and a digest of its weights
    reference: dict[str, Any]  # its name, count and a digest of its content
    metrics: dict[str, Any] = field(default_factory=dict)  # for each value, the metric that gave it
    seed: int | None = None
    real: bool = False  # held-out data, which shows what a perfect model would score

    def __getitem__(self, name: str) -> float:
        known = ", ".join(self.values)
        require(
            name in self.values, f"There is no score {name}.{suggest(name, self.values)} There are: {known}."
        )
        return self.values[name]

    def as_loss(self, name: str) -> float:
        """The score turned so that lower is better, and NaN is worst."""
        if math.isnan(value := self[name]):
            return math.inf
        return -value if self.metrics[name]["higher_is_better"] else value

    def to_json(self) -> dict[str, Any]:
        values = {name: value if math.isfinite(value) else None for name, value in self.values.items()}
        return {"version": VERSION, **asdict(self), "values": values}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Scores":
        require(stored["version"] <= VERSION, f"These scores have version {stored['version']}: update cafm.")
        values = {
            name: math.nan if value is None else float(value) for name, value in stored["values"].items()
        }
        return cls(**{**{key: value for key, value in stored.items() if key != "version"}, "values": values})

    def save(self, path: Path) -> None:
        write_text(path, json.dumps(self.to_json(), indent=2) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Scores":
        try:
            scores = cls.from_json(json.loads(path.read_bytes()))
            # Using every entry once brings out any that is missing or of the wrong type.
            scores.circumstances()
            scores.summary()
            min(map(scores.as_loss, scores.values))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise DamagedScores(
                f"{path} does not hold cafm's scores. Delete it to measure them again."
            ) from error
        except UsageError as error:
            raise UsageError(f"{path}: {error.message}") from None
        return scores

    def circumstances(self) -> dict[str, Any]:
        """All that must agree before two scores may be compared. The seed need not."""
        shared = {
            "extractor": self.extractor["name"],
            "reference": f"{self.reference['digest'][:12]} ({self.reference['rows']} rows)",
            **{f"metric {name}": metric["settings"] for name, metric in self.metrics.items()},
        }
        digests = {
            "extractor weights": self.extractor["digest"],  # stored statistics need none
            "extractor code": self.extractor.get("code"),
            **{f"code of {name}": metric.get("code") for name, metric in self.metrics.items()},
        }
        shared |= {key: value[:12] for key, value in digests.items() if value}
        if self.real:
            return shared
        return {**shared, "samples": self.count, **(self.protocol or {"protocol": "unknown"})}

    def summary(self, guidance: bool = True) -> str:
        """The circumstances in one line."""
        protocol = self.protocol or {}
        drawn = (
            [protocol.get("sampler", "unknown sampler"), *[f"guidance {protocol['guidance']:g}"] * guidance]
            if protocol
            else []
        )
        samples = f"{self.count:,} samples" if self.count else "stored statistics"
        return "; ".join(
            [samples, *drawn, f"{self.extractor['name']} features against {self.reference['name']}"]
        )


def require_replaceable(path: Path) -> None:
    """Scores take the place of scores only, never of a reference or a model that was named by mistake."""
    require(not path.is_dir(), f"--out must be a file, such as {path}/scores.json.")
    if not path.exists():
        return
    with suppress(UsageError):
        if path.is_file() and (size := path.stat().st_size) <= MAX_BYTES and (not size or Scores.load(path)):
            return
    raise UsageError(f"{path} exists, and holds something other than scores. Choose another --out.")


def differences(rows: Mapping[str, Scores], vary: Collection[str] = ()) -> dict[str, dict[str, Any]]:
    """For each circumstance that differs between rows, other than those in `vary`: its value in each row."""
    found: dict[str, dict[str, Any]] = {}
    for row, scores in rows.items():
        for key, value in scores.circumstances().items():
            found.setdefault(key, {})[row] = value
    if DECODER_WEIGHTS in found and found[DECODER_WEIGHTS].keys() == found.get("decoder", {}).keys():
        weights = found.pop(DECODER_WEIGHTS)
        if len(set(weights.values())) == 1:  # one decoder, perhaps in several places
            del found["decoder"]
        else:
            found["decoder"] = {row: f"{name} {weights[row]}" for row, name in found["decoder"].items()}
    return {
        key: values
        for key, values in found.items()
        if key not in vary and any(value != next(iter(values.values())) for value in values.values())
    }


def require_comparable(rows: Mapping[str, Scores], vary: Collection[str] = ()) -> None:
    """`vary` names what the comparison is about, such as "guidance" or "sampler"."""
    for key, values in differences(rows, vary).items():
        (first, expected), *others = values.items()
        second, found = next((row, value) for row, value in others if value != expected)
        raise UsageError(
            f"The scores of {first} and {second} cannot share a table, because they differ in {key}: "
            f"{expected} against {found}. Score both in the same way."
        )


def table(rows: Mapping[str, Scores], vary: Collection[str] = ()) -> str:
    """Aligned text with one line for each row. Whatever varies gets a column of its own."""
    require_comparable(rows, vary)
    varied = differences(rows)
    if len({scores.count for scores in rows.values()}) > 1:
        varied["samples"] = {row: scores.count for row, scores in rows.items()}
    names = list(dict.fromkeys(name for scores in rows.values() for name in scores.values))
    lines = [["", *varied, *names]]
    for row, scores in rows.items():
        numbers = [as_text(scores.values[name]) if name in scores.values else "" for name in names]
        lines.append([row, *(str(values.get(row, "")) for values in varied.values()), *numbers])
    return aligned(lines)


def as_text(value: float) -> str:
    return f"{value:.2f}" if abs(value) >= 1 else f"{value:#.3g}"


def with_spread(values: Sequence[float]) -> str:
    """The mean over seeds, and their standard deviation."""
    if not all(map(math.isfinite, values)):
        return "nan"
    text = as_text(statistics.fmean(values))
    decimals = len(text.partition(".")[2])
    return f"{text} ± {statistics.stdev(values):.{decimals}f}" if len(values) > 1 else text


def aligned(lines: list[list[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip() for name, *cells in lines
    )
