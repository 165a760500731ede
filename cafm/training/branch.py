"""BRANCH: a new run that continues the whole state of another, under its own settings."""

import logging
from dataclasses import dataclass
from pathlib import Path

from cafm.config.config import Config
from cafm.config.differences import Change, changes
from cafm.config.syntax import REQUIRED, Binding, Key
from cafm.core.contracts.options import CodecOptions
from cafm.core.contracts.training import DISCRIMINATOR, GENERATOR
from cafm.core.registry import components
from cafm.training import folder as files
from cafm.training.checkpoint_files import (
    Progress,
    checkpoint_digest,
    find_damage,
    read_manifest,
    stored_shapes,
)
from cafm.training.experiment import Experiment
from cafm.training.inheritance import has_default_data, keep_inferred, require_same_data
from cafm.training.inputs import DATA, INIT, REFERENCE, Inputs, require_same_classes
from cafm.training.logs import read_metrics, write_metrics
from cafm.training.standardizing import statistics_misfit
from cafm.utils.errors import UsageError, require

BRANCH = "BRANCH"
SETTING = Key("", "Run", "branch")
# These give the weights their meaning, as do the parameters of the players' networks and of the interpolant.
FIXED = (
    "Run.network",
    "Run.lora",
    "Run.interpolant",
    "Data.codec",
    "Data.conditioner",
    "Sampling.noise_scale",
)
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Branch:
    """The checkpoint that a run starts from, with the settings and the inputs of the run that saved it."""

    checkpoint: Path
    config: Config
    inputs: Inputs

    @classmethod
    def find(cls, location: str) -> "Branch":
        """Open a checkpoint, or the last one of a run."""
        checkpoint = files.find_checkpoint(location)
        if not checkpoint or checkpoint.parent.name != files.CHECKPOINTS:
            raise UsageError(
                f"BRANCH must be a run with a checkpoint, or one of its checkpoints, unlike {location}. "
                "To start from weights alone, set INIT."
            )
        damage = find_damage(checkpoint)
        require(
            not damage, f"The checkpoint {checkpoint} is damaged: {damage}. Name an earlier one as BRANCH."
        )
        run = checkpoint.parents[1]
        if not (config := files.read_config(run)):
            raise UsageError(f"BRANCH needs the {files.CONFIG_FILE} of the run that saved {checkpoint}.")
        return cls(checkpoint, config, Inputs.read(run, config))

    @property
    def progress(self) -> Progress:
        """How far its run had come."""
        return Progress(**read_manifest(self.checkpoint)["progress"])

    def check(self, experiment: Experiment, current: Inputs) -> list[Change]:
        """Refuse settings and inputs under which the state would mean something else. Return the other changes."""
        run = self.checkpoint.parents[1]
        saved = stored_shapes(self.checkpoint)
        for player in experiment.models:
            require(
                f"{player}/updates" in saved,
                f"{run} has no {player} to continue. To take only its weights, give it as INIT.",
            )
        require_same_classes(run, self.inputs, current)
        changed = self.inputs.changed_in(current)
        for name, setting in ((INIT, "init"), ("Run.discriminator_init", "discriminator_init")):
            began_alike = self.config.get(Key("", "Run", setting)) and name not in changed
            if getattr(experiment.run, setting) and not began_alike:
                require(
                    name != INIT or not _is_inherited(experiment),
                    f"A teacher needs the INIT that {run} began with. Restore it.",
                )
                raise UsageError(f"{name} has no effect, since {run} began with other weights. Leave it out.")
        for name in changed:
            is_encoder = name in components("codec") or name in components("conditioner")
            require(not is_encoder, f"{run} was trained with another {name}, which a branch must keep.")
        if DATA in changed:
            self._check_data(experiment)
        moved = self.inputs.location_keys(set(current.digests) - set(changed))
        found = check_settings(self.config, self.progress.step, experiment, str(run))
        return [change for change in found if change.key not in moved]

    def _check_data(self, experiment: Experiment) -> None:
        """Refuse other data that would not reach the networks in the space that they know."""
        data, run = experiment.data, self.checkpoint.parents[1]
        for_arrays = CodecOptions(data.codec).for_arrays
        require(
            not any(key.name == for_arrays for key in self.config.bindings),
            f"{run} was trained on standardised arrays, but DATA holds images. Pack it with --raw.",
        )
        if misfit := statistics_misfit(experiment.usage.config, data):
            raise UsageError(misfit)

    def begin(self, experiment: Experiment, current: Inputs) -> Progress:
        """Check the new run, note its origin in `current`, and return the progress that it starts with."""
        found, progress = self.check(experiment, current), self.progress
        inputs = [name for name in self.inputs.changed_in(current) if name != REFERENCE]
        described = [*map(str, found), *(f"the content of {name} has changed" for name in inputs)]
        run = str(self.checkpoint.parents[1])
        current.add(BRANCH, checkpoint_digest(self.checkpoint), str(SETTING))
        current.branch = {"run": run, "step": progress.step, "changes": described}
        lines = "".join(f"\n  {line}" for line in described)
        logger.info(
            f"Branching from step {progress.step:,} of {run}{':' if lines else ', unchanged.'}{lines}"
        )
        reads_alike = {"Data.batch", "Data.source", "Run.seed"}.isdisjoint(
            str(change.key) for change in found
        )
        if DATA in inputs or not reads_alike or any(c.key.name in components("source") for c in found):
            progress.data = []  # a position in another stream
        return progress

    def copy_logs(self, folder: Path, config: Config, current: Inputs) -> None:
        """Begin the new run's curves with those of its origin, without scores that were measured otherwise."""
        rows = read_metrics(self.checkpoint.parents[1] / files.METRICS_FILE)
        if changes(self.config, config, scoring=True) or REFERENCE in self.inputs.changed_in(current):
            rows = [
                {name: value for name, value in row.items() if not name.startswith("evaluation/")}
                for row in rows
            ]
        write_metrics(folder / files.METRICS_FILE, rows)


def branch_of(config: Config) -> str | None:
    """Return what a configuration names as BRANCH."""
    location = config.get(SETTING)
    return location if isinstance(location, str) else None


def continuing(config: Config, earlier: Config) -> Config:
    """Give a branch the INIT, unless it has one, and the inferred values of the configuration that it continues."""
    config = config.copy()
    keep_inferred(config, earlier)
    ours, theirs = config.macros.get(INIT), earlier.macros.get(INIT)
    if ours and ours.value in (None, REQUIRED):
        config.update([Binding(ours.key, theirs.value if theirs else None, BRANCH, included=True)])
    if has_default_data(config):
        require_same_data(config, earlier, BRANCH)
    return config


def check_settings(earlier: Config, step: int, experiment: Experiment, origin: str) -> list[Change]:
    """Refuse a branch from `step` that has no steps left, or that changes its networks. Return the other changes."""
    require(
        experiment.run.steps > step,
        f"{origin} has taken {step:,} steps, which count towards the branch's. Raise STEPS, or Run.steps, above that.",
    )
    found = [change for change in changes(earlier, experiment.usage.effective()) if change.key != SETTING]
    names = {key.name for key in earlier.bindings}
    for change in found:
        key, was_built = change.key, change.key.name in names
        is_part = key.name in components("network") or key.name in components("interpolant")
        is_part = is_part and was_built and key.scope in ("", GENERATOR, DISCRIMINATOR)
        is_part = is_part or str(key) == "Run.discriminator"
        # Without a discriminator, a branch no longer has its bindings.
        dropped = change.new in (None, "None") and DISCRIMINATOR not in experiment.models
        if str(key) in FIXED or (is_part and not dropped):
            raise UsageError(f"A branch must keep the networks of {origin}, and their path, but {change}.")
    return found


def pin_init(experiment: Experiment, recorded: Inputs, current: Inputs) -> None:
    """Keep the recorded identity of an INIT that a branch has inherited and does not read. Its file may change."""
    has_teacher = any(frozen.weights and not frozen.location for frozen in experiment.frozen.values())
    if _is_inherited(experiment) and not has_teacher:
        current.digests.pop(INIT, None)
        current.add(INIT, recorded.digests.get(INIT), "Run.init")


def _is_inherited(experiment: Experiment) -> bool:
    init = experiment.usage.config.macros.get(INIT)
    return bool(init and init.origin == BRANCH)


def origin_digest(location: str, recorded: Inputs) -> str | None:
    """Identify what BRANCH names now, for a branch that resumes. A run stands for its checkpoint at that step."""
    step = (recorded.branch or {}).get("step")
    checkpoint = files.find_checkpoint(location, step)
    return checkpoint_digest(checkpoint) if checkpoint else None
