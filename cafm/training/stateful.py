"""Finds the components of a run that observe its statistics or keep state, and saves and restores that state."""

import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch import nn

from cafm.core.contracts.options import StateOptions
from cafm.core.registry import spec_of
from cafm.utils import nested
from cafm.utils.errors import UsageError, require

if TYPE_CHECKING:
    from cafm.training.experiment import Experiment

logger = logging.getLogger(__name__)


def is_adaptive(component: Any) -> bool:
    """Whether a schedule's or a curve's answers may depend on more than the step."""
    return bool(StateOptions(component).observe or StateOptions(component).state_dict)


class StatefulComponents:
    """The components that train, named by their places in the run, such as "Run.schedule:Adaptive"."""

    def __init__(self, experiment: "Experiment") -> None:
        run, data = experiment.run, experiment.data
        roots = {"Run": run, "Data": data, "Data.conditioner": data.conditioner}
        roots |= {f"{player}/Optimizer": settings for player, settings in experiment.optimizers.items()}
        found: dict[str, Any] = {}
        for place, component in (entry for root in roots.items() for entry in _walk(*root)):
            name = f"{place}:{spec_of(component).name}"
            while name in found:  # twice in one list
                name += "+"
            found[name] = component
        self.observers = [observe for part in found.values() if (observe := StateOptions(part).observe)]
        self.stateful = {name: part for name, part in found.items() if _keeps_state(part)}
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
        for name, state in self.state_dict().items():  # now, and not at the first checkpoint
            try:
                nested.to_bytes(state)
            except UsageError as error:
                raise UsageError(
                    f"The state of {name.rpartition(':')[2]} cannot be saved. {error.message}"
                ) from None

    def state_dict(self) -> dict[str, Any]:
        """Return each component's state."""
        return {name: part.state_dict() for name, part in self.stateful.items()}

    def load_state_dict(self, states: dict[str, Any], same_ranks: bool) -> None:
        """Restore the saved states. Components that were not saved, as in a branch, keep their starting state."""
        for name, part in self.stateful.items():
            if name in states and (same_ranks or not StateOptions(part).per_rank):
                part.load_state_dict(states[name])
            else:
                cause = (
                    "the number of ranks has changed"
                    if name in states
                    else "the checkpoint has no state of it"
                )
                logger.info(f"{spec_of(part).name} starts afresh, since {cause}.")


def _walk(place: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield a component and all those among its arguments, apart from what only samples and scores."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from _walk(place, item)
    elif hasattr(value, "_spec") and spec_of(value).name not in ("Evaluation", "Sampling"):
        yield place, value
        for name, argument in spec_of(value).arguments.items():
            yield from _walk(f"{place}.{name}", argument)


def _keeps_state(component: Any) -> bool:
    if getattr(type(component), "state_dict", None) is nn.Module.state_dict:
        # An objective's tensors are saved beside the weights, and an encoder's are pretrained.
        return spec_of(component).kind not in ("objective", "codec", "conditioner")
    return bool(StateOptions(component).state_dict)
