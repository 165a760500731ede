"""Finds the components of a run that observe its statistics or keep state, and saves and restores that state."""

import hashlib
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch import nn

from cafm.core.contracts.options import StateOptions
from cafm.core.registry import SETTINGS, spec_of, written
from cafm.utils import nested
from cafm.utils.errors import UsageError, require

if TYPE_CHECKING:
    from cafm.training.experiment import Experiment

ENCODERS = ("codec", "conditioner")
logger = logging.getLogger(__name__)


def is_adaptive(component: Any) -> bool:
    """Whether a schedule's or a curve's answers may depend on more than the step."""
    return bool(StateOptions(component).observe or StateOptions(component).state_dict)


def training_components(experiment: "Experiment") -> dict[str, Any]:
    """Return the components that take part in training, named by their places, such as "Run.schedule:Adaptive".

    Each comes before those among its arguments.
    """
    run, data = experiment.run, experiment.data
    roots = {"Run": run, "Data": data, "Data.conditioner": data.conditioner}
    roots |= {f"{player}/Optimizer": settings for player, settings in experiment.optimizers.items()}
    found: dict[str, Any] = {}
    for place, component in (entry for root in roots.items() for entry in _walk(*root)):
        name = f"{place}:{spec_of(component).name}"
        while name in found:  # twice in one list
            name += "+"
        found[name] = component
    return found


def step_components(experiment: "Experiment") -> list[Any]:
    """Return those that compute a step. The others read or encode data, or only hold settings."""
    found = training_components(experiment).values()
    return [part for part in found if spec_of(part).kind not in (SETTINGS, "source", *ENCODERS)]


class StatefulComponents:
    """Those of the `training_components` that observe the run, or keep state."""

    def __init__(self, experiment: "Experiment") -> None:
        found, objective = training_components(experiment), experiment.run.objective
        self.observers = [observe for part in found.values() if (observe := StateOptions(part).observe)]
        self.stateful = {name: part for name, part in found.items() if _keeps_state(part, objective)}
        for name, part in found.items():
            options, title = StateOptions(part), spec_of(part).name
            require(
                name not in self.stateful or options.load_state_dict,
                f"{title} has a state_dict, so it needs a load_state_dict.",
            )
            require(
                options.state_dict or not options.observe,
                f"{title} observes the run, so it needs state_dict and load_state_dict to resume. "
                "If it remembers nothing, return {} from the first.",
            )
        # Serialising now also refuses a state that cannot be saved, long before the first checkpoint.
        self.initial = {name: _digests(part, part.state_dict()) for name, part in self.stateful.items()}

    def state_dict(self) -> dict[str, Any]:
        """Return each component's state, with the settings and the state that it began with."""
        return {
            name: {"state": part.state_dict(), "settings": written(part), "initial": self.initial[name]}
            for name, part in self.stateful.items()
        }

    def load_state_dict(self, saved: dict[str, Any], same_ranks: bool) -> None:
        """Restore the saved states. Components that were not saved, as in a branch, keep their starting state."""
        for name, part in self.stateful.items():
            if name in saved and (same_ranks or not StateOptions(part).per_rank):
                part.load_state_dict(self._under_new_settings(name, saved[name]))
            else:
                cause = (
                    "the number of ranks has changed"
                    if name in saved
                    else "the checkpoint has no state of it"
                )
                logger.info(f"{spec_of(part).name} starts afresh, since {cause}.")

    def _under_new_settings(self, name: str, saved: dict[str, Any]) -> Any:
        """Return the saved state, without the entries through which it would undo a branch's new settings."""
        part, state, initial = self.stateful[name], saved["state"], saved["initial"]
        if saved["settings"] == written(part):
            return state
        affected = [key for key, digest in self.initial[name].items() if initial.get(key) != digest]
        reached, fresh = _digests(part, state), part.state_dict()
        for key in affected:
            require(
                reached.get(key) == initial.get(key),
                f"The new settings of {spec_of(part).name} would be lost: they set {key or 'its state'}, which "
                "training has changed since. Branch from an earlier checkpoint, or keep settings out of the state.",
            )
        if not isinstance(state, dict):
            return fresh if affected else state
        return state | {key: fresh[key] for key in affected}


def _digests(component: Any, state: Any) -> dict[Any, str]:
    """Return a digest of each entry of a state, or of the whole under None if it is no dictionary."""
    entries = state if isinstance(state, dict) else {None: state}
    try:
        return {key: hashlib.sha256(nested.to_bytes(value)).hexdigest() for key, value in entries.items()}
    except UsageError as error:
        raise UsageError(f"The state of {spec_of(component).name} cannot be saved. {error.message}") from None


def _walk(place: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield a component and all those among its arguments, apart from what only samples and scores."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from _walk(place, item)
    elif hasattr(value, "_spec") and spec_of(value).name not in ("Evaluation", "Sampling"):
        yield place, value
        for name, argument in spec_of(value).arguments.items():
            yield from _walk(f"{place}.{name}", argument)


def _keeps_state(component: Any, objective: Any) -> bool:
    if getattr(type(component), "state_dict", None) is nn.Module.state_dict:
        # The tensors of the run's objective are saved beside the weights, and an encoder's are pretrained.
        return component is not objective and spec_of(component).kind not in ENCODERS
    return bool(StateOptions(component).state_dict)
