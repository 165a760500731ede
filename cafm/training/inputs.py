"""`inputs.json`: identifies a run's data, starting weights, reference and code by content, wherever they lie."""

import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any

from cafm.config.config import Config
from cafm.config.syntax import Key, read_key
from cafm.core.contracts.options import ComponentOptions, EncoderOptions
from cafm.core.registry import spec_of
from cafm.evaluation.cache import digest
from cafm.models.files import MODEL_FILE, digest_of, read_weights
from cafm.parallel.world import World
from cafm.training.experiment import Experiment
from cafm.training.folder import ELSEWHERE, INPUTS_FILE, read_config
from cafm.training.modules import code_digest, code_digests, copied_modules
from cafm.training.start import discriminator_digest
from cafm.utils.errors import UsageError, require
from cafm.utils.files import write_text

FORMAT = 1
DATA, INIT, REFERENCE = "DATA", "INIT", "REFERENCE"


@dataclass
class Inputs:
    """Digests of a run's inputs, under the names that `--accept` takes: a macro, a setting or a Python file."""

    digests: dict[str, str] = field(default_factory=dict)
    locations: dict[str, list[str]] = field(default_factory=dict)  # the settings that say where each one lies
    class_names: list[str] | None = None
    accepted: list[dict[str, Any]] = field(default_factory=list)  # changes that the user went on with
    branch: dict[str, Any] | None = None  # the "run" and the "step" that it continues, and its "changes"

    def add(self, name: str, digest: str | None, *settings: str) -> None:
        """Record an input that has a digest, with the settings that say where it lies."""
        if digest:
            self.digests[name], self.locations[name] = digest, list(settings)

    def location_keys(self, names: Collection[str]) -> list[Key]:
        """Return the settings that may change freely, because the inputs `names` are known by their content."""
        return [read_key(text, INPUTS_FILE) for name in names for text in self.locations.get(name, ())]

    def changed_in(self, current: "Inputs") -> list[str]:
        """List the recorded inputs that have other content in `current`."""
        return [name for name, found in current.digests.items() if self.digests.get(name, found) != found]

    def continued(self, current: "Inputs", changed: Collection[str], step: int) -> "Inputs":
        """Return the record of a run that goes on from `step` with the `current` inputs."""
        accepted = [{"input": name, "step": step, "was": self.digests[name]} for name in changed]
        digests, locations = self.digests | current.digests, self.locations | current.locations
        return Inputs(digests, locations, current.class_names, self.accepted + accepted, self.branch)

    def write(self, folder: Path) -> None:
        """Write the folder's `inputs.json`."""
        content = {key: value for key, value in asdict(self).items() if value or key != "branch"}
        write_text(folder / INPUTS_FILE, json.dumps({"format": FORMAT, **content}, indent=1) + "\n")

    @classmethod
    def read(cls, folder: Path, config: Config) -> "Inputs":
        """Read what the folder knows of its inputs. `config` says which copies of modules to look for."""
        path = folder / INPUTS_FILE
        if not path.exists():
            return _from_other_files(folder, config)
        try:
            stored = json.loads(path.read_bytes())
            require(stored["format"] <= FORMAT, f"{path} was written by a newer cafm. Upgrade to use it.")
            locations = {name: list(map(str, texts)) for name, texts in stored["locations"].items()}
            branch = dict(stored["branch"]) if stored.get("branch") else None
            return cls(
                dict(stored["digests"]), locations, stored["class_names"], list(stored["accepted"]), branch
            )
        except (ValueError, KeyError, TypeError, AttributeError):
            raise UsageError(
                f"{path} is damaged. If the run's data and other inputs are unchanged, delete it and go on."
            ) from None


def identify(experiment: Experiment, config: Config, world: World) -> Inputs:
    """Compute the digests of the inputs as they are now. Starting weights may be gone, since resuming needs none."""
    data, run, inputs = experiment.data, experiment.run, Inputs()
    inputs.add(DATA, data.info.digest, *_locations(data.source))
    inputs.class_names = list(data.info.class_names) if data.conditioner.classes else None
    if evaluation := experiment.evaluation:
        found = evaluation.reference_digest(tuple(data.info.shape), data.arrays)
        inputs.add(REFERENCE, found, "Evaluation.reference")

    def add_files() -> Inputs:
        for part in (data.codec, data.conditioner):
            if signature := EncoderOptions(part).signature:
                text = json.dumps(signature(), sort_keys=True)
                inputs.add(spec_of(part).name, digest(text), *_locations(part))
        with suppress(UsageError):
            if run.init:
                inputs.add(INIT, digest_of(experiment.start or read_weights(run.init)), "Run.init")
        with suppress(UsageError):
            if run.discriminator_init:
                setting = "Run.discriminator_init"
                inputs.add(setting, discriminator_digest(run.discriminator_init), setting)
        for name, frozen in experiment.frozen.items():
            if frozen.weights and frozen.location:
                setting = f"{name}/FrozenModel.init"
                inputs.add(setting, digest_of(frozen.weights), setting)
        for name, code in code_digests(config).items():
            inputs.add(name, code)
        return inputs

    return world.on_first(add_files)


def changed_inputs(folder: Path, recorded: Inputs, current: Inputs, accept: Collection[str]) -> list[str]:
    """List the inputs whose content has changed, and refuse the run unless all of them are in `accept`.

    The reference only observes, so it needs no accepting.
    """
    require_same_classes(folder, recorded, current)
    changed = recorded.changed_in(current)
    if refused := [name for name in changed if name not in (*accept, REFERENCE)]:
        options = " ".join(f"--accept {name}" for name in refused)
        raise UsageError(
            f"The content of {' and '.join(refused)} has changed since {folder} began. Restore it. {ELSEWHERE} "
            f"Or, to go on from the run's last checkpoint all the same, add {options}."
        )
    return changed


def require_same_classes(folder: Path, recorded: Inputs, current: Inputs) -> None:
    """Refuse to continue the run in `folder` on data whose class numbers mean something else."""
    before, now = recorded.class_names, current.class_names
    if before and now and before != now:
        number = next(n for n, (old, new) in enumerate(zip_longest(before, now)) if old != new)
        raise UsageError(
            f"DATA has other classes than {folder} was trained on, from class {number} on. To go on from its "
            f"weights, set INIT={folder}, which matches classes by name, and choose another folder with --out."
        )


def _locations(component: Any) -> list[str]:
    return [f"{spec_of(component).name}.{name}" for name in ComponentOptions(type(component)).locations]


def _from_other_files(folder: Path, config: Config) -> Inputs:
    """Piece together the inputs of a run of cafm 0.1.0, from its model's classes and its copies of modules."""
    inputs = Inputs()
    if read_config(folder):
        with suppress(UsageError):
            card = read_weights(folder / MODEL_FILE).card or {}
            inputs.class_names = card["conditioner"]["arguments"].get("class_names")
        for copy in (folder / source.name for source in copied_modules(config)):
            inputs.add(copy.name, code_digest(copy) if copy.is_file() else None)
    return inputs
