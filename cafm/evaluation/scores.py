"""Scores with the settings under which they were measured, and tables that never mix those settings."""

import json
import math
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from cafm.evaluation.identity import differing
from cafm.evaluation.reports import Row, aligned, as_text, text_table
from cafm.utils.errors import UsageError, require, suggest
from cafm.utils.files import write_text

VERSION = 1


class DamagedScores(UsageError):
    """A file that should hold scores and does not."""


@dataclass(frozen=True)
class Scores:
    """The result of an `Evaluation`: named numbers, and a record of how they were measured.

    `scores["fid"]` gives one number. All are NaN if the model drew a sample that is not finite.

    values: the numbers by name.
    count: how many samples were scored; None for stored statistics.
    protocol: how the samples were drawn; None for real data, and for files that do not record it.
    extractor: its name, its settings and a digest of its weights.
    reference: its name, its number of samples and a digest of its content.
    metrics: for each value, the settings of the metric that gave it, and whether higher is better.
    seed: that of the samples, where it is known.
    real: whether the samples are held-out data, which shows what a perfect model would score.
    """

    values: dict[str, float]
    count: int | None
    protocol: dict[str, Any] | None
    extractor: dict[str, Any]
    reference: dict[str, Any]
    metrics: dict[str, Any] = field(default_factory=dict)
    seed: int | None = None
    real: bool = False

    def __getitem__(self, name: str) -> float:
        known = ", ".join(self.values)
        require(
            name in self.values, f"There is no score {name}.{suggest(name, self.values)} There are: {known}."
        )
        return self.values[name]

    def as_loss(self, name: str) -> float:
        """Return a score, negated if necessary so that lower is better. NaN becomes infinity."""
        if math.isnan(value := self[name]):
            return math.inf
        return -value if self.metrics[name]["higher_is_better"] else value

    def to_text(self) -> str:
        """Format the scores one a line, with the summary below them."""
        lines = [[name, as_text(value)] for name, value in self.values.items()]
        return f"{aligned(lines)}\n{self.summary()}"

    def to_json(self) -> dict[str, Any]:
        """Convert to JSON values. A score that is not finite becomes None."""
        values = {name: value if math.isfinite(value) else None for name, value in self.values.items()}
        return {"version": VERSION, **asdict(self), "values": values}

    def save(self, path: Path) -> None:
        """Write the scores and their record to a JSON file."""
        write_text(path, json.dumps(self.to_json(), indent=2) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Scores":
        """Read a file from `save`, such as a run's `scores.json`. A damaged one raises `UsageError`."""
        try:
            stored = json.loads(path.read_bytes())
            version = stored.pop("version")
            require(version <= VERSION, f"{path}: These scores have version {version}: update cafm.")
            values = {name: math.nan if x is None else float(x) for name, x in stored["values"].items()}
            scores = cls(**stored | {"values": values})
            # Using every entry once reveals any that is missing or of the wrong type.
            scores.settings()
            scores.summary()
            min(map(scores.as_loss, scores.values))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise DamagedScores(
                f"{path} does not hold cafm's scores. Delete it to measure them again."
            ) from error
        return scores

    def settings(self) -> dict[str, Any]:
        """Return all that must agree before two scores may be compared. The seed need not."""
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
        """Describe the main settings in one line, with or without the guidance scale."""
        parts = [f"{self.count:,} samples" if self.count else "stored statistics"]
        if self.protocol:
            parts.append(self.protocol.get("sampler", "unknown sampler"))
            if guidance:
                parts.append(f"guidance {self.protocol['guidance']:g}")
        return "; ".join([*parts, f"{self.extractor['name']} features against {self.reference['name']}"])


def table(rows: Mapping[str, Scores], vary: Collection[str] = ()) -> str:
    """Format scores as an aligned table, with a line for each row and a column for each score.

    rows: the scores by the name of their line.
    vary: the settings that the comparison is about, such as "guidance" or "sampler". Each gets a column.

    Raises `UsageError` if the rows differ in any other setting than these and the seed, for example in their
    reference, extractor or number of samples. A row of real data may have another number of samples.
    """
    require_comparable(rows, vary)
    varied = differences(rows)
    if len({scores.count for scores in rows.values()}) > 1:
        varied["samples"] = {name: scores.count for name, scores in rows.items()}
    labels = {name: {key: values.get(name, "") for key, values in varied.items()} for name in rows}
    return text_table([Row({"": name, **labels[name]}, [scores.values]) for name, scores in rows.items()])


def differences(rows: Mapping[str, Scores], vary: Collection[str] = ()) -> dict[str, dict[str, Any]]:
    """Find the settings, other than those in `vary`, in which rows differ. Each has its value by row."""
    return differing({name: scores.settings() for name, scores in rows.items()}, vary)


def first_difference(found: Mapping[str, Mapping[str, Any]]) -> tuple[str, str] | None:
    """Word the first of some `differences` for a message, as "ROW and ROW" and "SETTING: X against Y"."""
    if not found:
        return None
    key, values = next(iter(found.items()))
    first = next(iter(values))
    second = next(row for row in values if values[row] != values[first])
    return f"{first} and {second}", f"{key}: {values[first]} against {values[second]}"


def require_comparable(rows: Mapping[str, Scores], vary: Collection[str] = ()) -> None:
    """Raise `UsageError` if the rows differ in any setting but those in `vary`."""
    if found := first_difference(differences(rows, vary)):
        names, setting = found
        raise UsageError(
            f"The scores of {names} cannot share a table, because they differ in {setting}. "
            "Score both in the same way."
        )
