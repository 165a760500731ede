"""Steps any optimizer, and splits its state into what checkpoints store."""

import inspect
import re
from typing import Any

import torch
from torch import Tensor, nn

from cafm.core.contracts.options import OptimizerOptions
from cafm.core.contracts.training import value_at
from cafm.core.registry import spec_of, written
from cafm.parallel.sharded import is_sharded
from cafm.training.settings import Optimizer
from cafm.utils.errors import UsageError, require

UNSHARDABLE = "Use PARALLEL=ddp, or another optimizer."


class Optimization:
    """One player's optimizer.

    The tensors in its state may be sharded, and are saved like weights. `state_dict` gives all the rest.
    """

    def __init__(self, settings: Optimizer, parameters: dict[str, nn.Parameter]) -> None:
        self.settings, self.parameters, self.name = settings, parameters, spec_of(settings.method).name
        self.options = OptimizerOptions(settings.method)
        self.described = f"{written(settings.method)}, betas {tuple(map(float, settings.betas))}"
        self.reset()
        covered = {id(parameter) for group in self.groups for parameter in group["params"]}
        left_out = [name for name, parameter in parameters.items() if id(parameter) not in covered]
        require(not left_out, f"{self.name} must optimize every parameter, but leaves out {left_out[:3]}.")
        require(
            len({float(group["lr"]) for group in self.groups}) == 1,
            f'The groups of {self.name} differ in "lr", which Optimizer.rate replaces. Give them an "lr_scale".',
        )
        closure = inspect.signature(self.optimizer.step).parameters.get("closure")
        require(
            not closure or closure.default is None, f"{self.name} needs a closure, which cafm cannot give."
        )

    @property
    def groups(self) -> list[dict[str, Any]]:
        """The optimizer's groups of parameters."""
        return self.optimizer.param_groups

    def reset(self) -> None:
        """Make a new optimizer."""
        self.optimizer = self.settings.build(dict(self.parameters))
        require(
            getattr(self.optimizer, "param_groups", None),
            f"{self.name} must return a torch.optim optimizer, not {self.optimizer!r}.",
        )
        self._configured = {
            name: repr(value) for name, value in self._entries().items() if _is_setting(name, value)
        }

    def step(self, step: int, skip: Tensor) -> None:
        """Update the weights from their gradients, unless `skip` is 1."""
        rate = value_at(self.settings.rate, step)
        rate = self.options.limit_rate(rate) if self.options.limit_rate else rate
        for group in self.groups:
            group["lr"] = rate * group.get("lr_scale", 1)
        if getattr(self.optimizer, "_step_supports_amp_scaling", False):  # it skips without waiting for a GPU
            self.optimizer.found_inf = skip
        elif skip:
            return
        try:
            self.optimizer.step()
        except (RuntimeError, AssertionError, ValueError) as error:
            if isinstance(error, torch.OutOfMemoryError) or not is_sharded(self.groups[0]["params"][0]):
                raise
            raise UsageError(
                f"{self.name} fails on sharded weights. {UNSHARDABLE}\n({error!s:.200})"
            ) from error

    def tensors(self) -> dict[str, Tensor]:
        """Return the live tensors of the state, as "key/parameter" and, for those of a group, "key/groupN"."""
        return {name: value for name, value in self._entries().items() if isinstance(value, Tensor)}

    def state_dict(self) -> dict[str, Any]:
        """Describe `tensors`, and return the rest of the state. Settings that are still as given are left out."""
        described, values = {}, {}
        for name, value in self._entries().items():
            if isinstance(value, Tensor):
                parameter = self.parameters.get(name.partition("/")[2])
                like_parameter = parameter is not None and (value.shape, value.device) == (
                    parameter.shape,
                    parameter.device,
                )
                require(
                    like_parameter or not is_sharded(value),
                    f"{self.name} shards state that has not the shape of its weights. {UNSHARDABLE}",
                )
                place = "parameter" if like_parameter else "cpu" if value.is_cpu else "device"
                described[name] = [list(value.shape), str(value.dtype).removeprefix("torch."), place]
            elif name not in self._configured or self._configured[name] != repr(value):
                values[name] = value
        shared = {key: value for key, value in self.optimizer.state.items() if isinstance(key, str)}
        state = {"method": self.name, "settings": self.described, "tensors": described, "values": values}
        return state | {"shared": shared, "own": self._own_state()}

    def can_continue(self, saved: dict[str, Any]) -> bool:
        """Whether a saved state suits this optimizer: it has the same settings, or is seen to need the same tensors."""
        if saved["method"] != self.name or saved["settings"] == self.described:
            return saved["method"] == self.name
        shapes = {name: list(tensor.shape) for name, tensor in self.tensors().items()}
        return bool(shapes) and shapes == {name: entry[0] for name, entry in saved["tensors"].items()}

    def prepare(self, saved: dict[str, Any]) -> None:
        """Give the optimizer a saved `state_dict`, and the tensors that a checkpoint is to fill."""
        if saved["own"]:
            self.optimizer.load_state_dict(self.optimizer.state_dict() | saved["own"])
        self.optimizer.state.update(saved["shared"])
        present, values = self.tensors(), dict(saved["values"])
        device = next(iter(self.parameters.values())).device
        for name, (shape, dtype, place) in saved["tensors"].items():
            if name in present and list(present[name].shape) == shape:
                continue
            if place == "parameter":
                values[name] = torch.zeros_like(
                    self.parameters[name.partition("/")[2]], dtype=getattr(torch, dtype)
                )
            else:
                values[name] = torch.zeros(
                    shape, dtype=getattr(torch, dtype), device="cpu" if place == "cpu" else device
                )
        groups = {f"group{number}": group for number, group in enumerate(self.groups)}
        for name, value in values.items():
            key, _, owner = name.partition("/")
            holder = (
                groups[owner]
                if owner in groups
                else self.optimizer.state.setdefault(self.parameters[owner], {})
            )
            holder[key] = value

    def _entries(self) -> dict[str, Any]:
        """Return the state of each parameter and of each group."""
        state = self.optimizer.state
        holders = {
            name: state[parameter] for name, parameter in self.parameters.items() if parameter in state
        }
        for number, group in enumerate(self.groups):
            holders[f"group{number}"] = {
                key: value for key, value in group.items() if key not in ("params", "lr")
            }
        return {f"{key}/{owner}": value for owner, held in holders.items() for key, value in held.items()}

    def _own_state(self) -> dict[str, Any]:
        """Return what a subclass adds to torch's `state_dict`."""
        added = self.optimizer.state_dict() if isinstance(self.optimizer, torch.optim.Optimizer) else {}
        return {key: value for key, value in added.items() if key not in ("state", "param_groups")}


def _is_setting(name: str, value: Any) -> bool:
    return bool(re.fullmatch(r".*/group\d+", name)) and not isinstance(value, Tensor)
