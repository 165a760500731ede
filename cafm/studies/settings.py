"""The settings that a study's file binds."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real

from cafm.core.contracts.training import DISCRIMINATOR, GENERATOR
from cafm.core.registry import settings
from cafm.utils.errors import require


@settings
@dataclass
class Study:
    """Named runs, in order. A binding in the scope of a name is for that run; one without is for all.

    seeds: each run is repeated with these, and the table gives means and standard deviations.
    held_out: real data to score as a row of its own. As {'REFERENCE': 'data'} it is for that reference only.
    scored_like: the name of a run whose evaluation scores every run's model for the table. The others may then
        stop early by scores that the table does not use.
    curves: the logged names to plot, where runs have them.
    note: printed under the table.
    workers: how many runs a CPU trains at once; by default as many as its cores hold, up to four.
    """

    runs: Sequence[str]
    seeds: Sequence[int] | None = None
    held_out: str | dict | None = None
    curves: Sequence[str] = ("generator/loss", "discriminator/adversarial", "discriminator/gradient_norm")
    note: str = ""
    workers: int | None = None
    scored_like: str | None = None

    def __post_init__(self) -> None:
        require(self.runs and len({*self.runs}) == len(self.runs), "Study.runs needs names, each only once.")
        require(self.workers is None or self.workers >= 1, "Study.workers must be at least 1, or None.")
        require(self.scored_like in (None, *self.runs), "Study.scored_like must be one of Study.runs.")
        for name in self.runs:
            require(
                name.isidentifier() and name not in (GENERATOR, DISCRIMINATOR),
                f"{name!r} cannot name a run, because it must serve as a gin scope of its own.",
            )

    def held_out_for(self, reference: object) -> str | None:
        """Return the held-out data that goes with a run's reference, if there is any."""
        return self.held_out.get(str(reference)) if isinstance(self.held_out, dict) else self.held_out


@settings
@dataclass
class Trial:
    """One named run of a study, bound as `name/Trial`.

    file: its gin file, or several, relative to the study's.
    init: an earlier run whose weights it starts from.
    branch: an earlier run whose whole state it continues. This replaces `init`.
    grid: {'NAME': [values]}; the run is repeated for every combination.
    scale: {'NAME': factor}; multiplies numbers of its file, whatever those are.
    seeds: in place of the study's. Runs that start from it share it if it has only one.
    pretraining: left out when the study is given an INIT, from which its successors then start.
    """

    file: str | Sequence[str]
    init: str | None = None
    grid: dict | None = None
    scale: dict | None = None
    seeds: Sequence[int] | None = None
    pretraining: bool = False
    branch: str | None = None

    def __post_init__(self) -> None:
        lists = isinstance(self.grid, dict) and all(isinstance(v, list) and v for v in self.grid.values())
        require(self.grid is None or lists, "Trial.grid must look like {'NAME': [value, ...], ...}.")
        numbers = isinstance(self.scale, dict) and all(isinstance(v, Real) for v in self.scale.values())
        require(self.scale is None or numbers, "Trial.scale must look like {'NAME': factor, ...}.")
