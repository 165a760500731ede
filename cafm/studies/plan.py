"""Expands a study's bindings into one configuration for each of its runs."""

import glob
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from cafm.config.config import Config
from cafm.config.syntax import Binding, Key, Reference, find_file, links, read_key, unsigned
from cafm.core.registry import make
from cafm.core.stored import StoredModel
from cafm.studies.settings import Study, Trial
from cafm.training.branch import check_settings, continuing
from cafm.training.experiment import Experiment, assemble
from cafm.training.folder import CONFIG_FILE, read_config
from cafm.utils.errors import UsageError, require, suggest
from cafm.utils.files import read_text, write_text

INIT, BRANCH, SEED = Key("", "INIT"), Key("", "BRANCH"), Key("", "SEED")
OWN = ("Study", "Trial")


@dataclass
class Job:
    """One run of a study: a trial at one point of its grid, with one seed."""

    trial: str
    group: str  # the trial and its grid point, which its seeds share
    seed: int | None
    config: Config
    parent: "Job | None" = None
    point: dict[Key, Any] = field(default_factory=dict)  # its values of the grid
    link: Key = INIT  # the macro that names its parent: INIT or BRANCH

    @property
    def name(self) -> str:
        """The name of its folder."""
        return self.group if self.seed is None else f"{self.group}-seed={self.seed}"

    def starting_from(self, parent: str | None) -> Config:
        """Return a copy of its configuration. If it has a parent, INIT or BRANCH is set to that folder."""
        config = self.config.copy()
        if self.parent:
            origin = f"{self.trial}/Trial.{self.link.name.lower()}"
            config.update([Binding(self.link, parent, origin, included=True)])
            if self.link == BRANCH:  # the parent's applies
                config.update([Binding(INIT, None, origin, included=True)])
        return config


class _Rehearsed(NamedTuple):
    """What later runs need to know of a run that has been built, but perhaps not trained."""

    model: StoredModel
    start: StoredModel | None
    config: Config
    steps: int


def is_study(config: Config) -> bool:
    """Whether a configuration describes a study, and not a single run."""
    return any(key.name in OWN and key.parameter for key in config.bindings)


class Plan:
    """A study's runs as `jobs`, each after the one that it starts from."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.scopes: set[str] = set()  # the names of the runs, which are gin scopes
        self.study: Study = self._build("Study", "")
        # Shortening Study.runs on the command line leaves the other runs' bindings behind.
        earlier = [config.resolve(old) for old, _ in config.replaced if old.key == Key("", "Study", "runs")]
        self.scopes = {*self.study.runs, *(name for names in earlier for name in names)}
        for key, binding in config.bindings.items():
            for_a_run = key.scope and (key.name in OWN or (not key.parameter and binding.from_command_line))
            require(
                not for_a_run or (key.name != "Study" and key.scope.partition("/")[0] in self.scopes),
                f"{binding.origin}: Study.runs has no {key.scope}.{suggest(key.scope, self.scopes)}",
            )
        self.jobs: list[Job] = []
        self._replaced_by_init: set[str] = set()
        for name in self.study.runs:
            self.jobs += list(self._jobs(name))
        names = [job.name for job in self.jobs]
        for name in names:
            require(names.count(name) == 1, f"The study has the run {name} twice. Remove the repeated value.")

    def rename_signed_folders(self, folder: Path) -> None:
        """Give their present names to the runs in `folder` that cafm 0.1.0 named after URLs with signatures."""
        renamed: dict[str, str] = {}
        for job in self.jobs:
            if not (folder / job.name).exists() and (old := _signed_folder(job, folder, self.jobs)):
                renamed[old.name] = old.rename(folder / job.name).name
        for path in (folder / job.name / CONFIG_FILE for job in self.jobs if job.parent):
            for old_name, name in renamed.items():
                if path.is_file() and old_name in (text := read_text(path)):  # as its INIT
                    write_text(path, text.replace(old_name, name))

    def rehearse(self, resumed: Mapping[str, Config] = {}) -> Iterator[tuple[Job, Experiment]]:
        """Build every run, so that a mistake in the last one does not wait for the first to finish.

        `resumed` has the saved configurations of the runs that continue without their INIT.
        A binding is refused only if no run uses it, or if it loses to a more specific one.
        """
        complaints: dict[str, str] = {}
        used = {binding.origin for binding in self._own_macros()}
        shadowed: set[str] = set()
        built: dict[str, _Rehearsed] = {}
        for job in self.jobs:
            parent = job.parent.name if job.parent else None
            config, earlier, start = job.starting_from(parent), resumed.get(job.name), None
            try:
                if parent and job.link == BRANCH:
                    _, start, earlier, step = built[parent]
                    experiment = assemble(continuing(config, earlier), earlier, strict=False, start=start)
                    check_settings(earlier, step, experiment, parent)
                else:
                    start = built[parent].model if parent else None
                    experiment = assemble(config, earlier, strict=False, start=start)
            except UsageError as error:
                raise UsageError(f"In the run {job.name}: {error.message}") from None
            model, effective = experiment.untrained_model(job.name), experiment.usage.effective()
            steps = 0 if experiment.run.stopping else experiment.run.steps  # the least that it will take
            built[job.name] = _Rehearsed(model, start, effective, steps)
            found = experiment.usage.complaints()
            complaints |= {origin: f"{message} (in the run {job.name})" for origin, message in found.items()}
            used |= {binding.origin for binding in job.config.bindings.values()} - found.keys()
            shadowed |= experiment.usage.shadowed()
            yield job, experiment
        unused = [message for origin, message in complaints.items() if origin not in used - shadowed]
        require(not unused, "\n".join(unused))

    def _own_macros(self) -> list[Binding]:
        """Return the macros that the bindings of Study and Trial refer to."""
        values = [binding.value for key, binding in self.config.bindings.items() if key.name in OWN]
        names = {link.name for link in links(values)}
        return [binding for name, binding in self.config.macros.items() if name in names]

    def _own_bindings(self, component: str, scope: str) -> dict[str, Binding]:
        """Return the binding that wins for each parameter of Study or Trial in `scope`."""
        ordered = sorted(self.config.bindings.values(), key=self._precedence)
        return {b.key.parameter: b for b in ordered if b.key.name == component and b.key.scope in ("", scope)}

    def _build(self, component: str, scope: str) -> Any:
        bindings = self._own_bindings(component, scope)
        try:
            return make(component, **{name: self.config.resolve(b) for name, b in bindings.items()})
        except UsageError as error:
            place = f"study run {scope}" if scope else "study"
            raise UsageError(f"In the {place}: {error.message}") from None

    def _jobs(self, name: str) -> Iterator[Job]:
        """Yield a trial's runs, one for each point of its grid and each seed."""
        trial: Trial = self._build("Trial", name)
        bindings = self._own_bindings("Trial", name)
        if trial.pretraining and self.config.get(INIT):
            self._replaced_by_init.add(name)
            return
        base = self._base_config(name, trial, bindings["file"])
        for text, factor in (trial.scale or {}).items():
            base.update([_scaled(base, text, factor, f"{bindings['scale'].origin} ({name})")])
        seeds: Any = trial.seeds or self.study.seeds
        grid, origin = trial.grid or {}, bindings["grid"].origin if trial.grid else ""
        keys = [read_key(text, origin) for text in grid]
        for key in [*keys, SEED] if seeds else keys:
            given = base.bindings.get(key)
            require(not (given and given.from_command_line), f"{name} varies {key}, so --set cannot fix it.")
        for values, seed in product(product(*grid.values()), seeds or [None]):
            point = dict(zip(keys, values, strict=True))
            config = base.copy()
            config.update(Binding(key, value, f"{origin} ({name}, {key})") for key, value in point.items())
            if seed is not None:
                config.update([Binding(SEED, seed, f"Study.seeds ({name})")])
            group = "-".join([name, *(_label(key, keys, value) for key, value in point.items())])
            link = BRANCH if trial.branch else INIT
            yield Job(name, group, seed, config, self._parent(name, trial, group, seed), point, link)

    def _base_config(self, name: str, trial: Trial, written: Binding) -> Config:
        """Combine a trial's files with the study's bindings for all runs and for this one."""
        files = [trial.file] if isinstance(trial.file, str) else trial.file
        config = Config.load(find_file(file, written.file, written.origin) for file in files)
        config.update(self.config.imports.values())
        for binding in sorted(self.config.bindings.values(), key=self._precedence):
            head, _, rest = binding.key.scope.partition("/")
            if binding.key.name not in OWN and head == name:
                config.update([replace(binding, key=binding.key._replace(scope=rest))])
            elif binding.key.name not in OWN and head not in self.scopes:
                config.update([binding])
        return config

    def _precedence(self, binding: Binding) -> tuple[bool, bool]:
        """Rank a binding: the command line outranks files, and then a run's own binding outranks one for all."""
        return binding.from_command_line, binding.key.scope.partition("/")[0] in self.scopes

    def _parent(self, name: str, trial: Trial, group: str, seed: int | None) -> Job | None:
        """Find the run that this one starts from."""
        origin = trial.branch or trial.init
        if origin is None or (origin in self._replaced_by_init and not trial.branch):
            return None
        setting = "branch" if trial.branch else "init"
        require(
            Key(name, "INIT") not in self.config.bindings, f"{name}/INIT needs {name}/Trial.{setting} = None."
        )
        candidates = [job for job in self.jobs if job.trial == origin]
        require(candidates, f"{name} starts from {origin}, which is not before it in Study.runs.")
        if len({job.seed for job in candidates}) > 1:
            candidates = [job for job in candidates if job.seed == seed]
        if len(candidates) > 1:  # a grid over both: each point continues its own
            point = f"{group.removeprefix(name)}-"
            candidates = [
                job for job in candidates if point.startswith(f"{job.group.removeprefix(job.trial)}-")
            ]
        require(
            len(candidates) == 1,
            f"{group} has no single run of {origin} to start from. Give both the same seeds and grid.",
        )
        return candidates[0]


def _signed_folder(job: Job, folder: Path, jobs: list[Job]) -> Path | None:
    """Find the newest folder of this job whose name has a signature, perhaps an expired one, after each URL."""
    wanted, pattern = unsigned(job.point), job.trial
    if wanted == job.point:
        return None
    for key, value in job.point.items():
        if wanted[key] == value:
            pattern += f"-{glob.escape(_label(key, list(wanted), value))}"
        else:
            pattern += f"-{glob.escape(_label(key, list(wanted), ''))}*"
    pattern += job.name.removeprefix(job.group)
    for path in sorted(folder.glob(pattern), key=lambda path: -path.stat().st_mtime):
        saved = None if any(other.name == path.name for other in jobs) else read_config(path)
        if saved and wanted == {key: b.value for key, b in saved.bindings.items() if key in wanted}:
            return path
    return None


def _scaled(config: Config, name: str, factor: float, origin: str) -> Binding:
    """Return a binding of `name` to its present value times `factor`. A whole number stays whole."""
    key = read_key(name, origin)
    value = config.get(key)
    if not isinstance(value, int | float):
        raise UsageError(f"{origin}: {key} cannot be scaled, since it is not set to a number.")
    scaled = round(value * factor) if isinstance(value, int) else value * factor
    return Binding(key, scaled, f"{origin} ({key})")


def _label(key: Key, keys: list[Key], value: Any) -> str:
    """Write one value of a grid for a folder's name, such as "rate=0.001"."""
    short = key.parameter or key.name
    name = str(key) if sum((other.parameter or other.name) == short for other in keys) > 1 else short
    text = value.name if isinstance(value, Reference) and not value.scope else str(unsigned(value))
    return re.sub(r"[^\w.=+-]+", "_", f"{name}={text}").strip("_")
