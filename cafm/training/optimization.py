"""Steps any optimizer, and splits its state into what checkpoints store."""

from typing import Any

import torch
from torch import Tensor, nn

from cafm.core.contracts.training import value_at
from cafm.core.registry import spec_of
from cafm.parallel.sharded import local
from cafm.training.settings import Optimizer
from cafm.utils.errors import require


class Optimization:
    """One player's optimizer.

    The tensors in its state may be sharded, and are saved like weights. `state_dict` gives all the rest.
    """

    def __init__(self, settings: Optimizer, parameters: dict[str, nn.Parameter]) -> None:
        self.rate, self.parameters, self.name = settings.rate, parameters, spec_of(settings.method).name
        self.optimizer = settings.build(dict(parameters))
        self.groups: list[dict[str, Any]] = getattr(self.optimizer, "param_groups", [])
        require(self.groups, f"{self.name} must return a torch.optim optimizer, not {self.optimizer!r}.")
        covered = {id(parameter) for group in self.groups for parameter in group["params"]}
        left_out = [name for name, parameter in parameters.items() if id(parameter) not in covered]
        require(not left_out, f"{self.name} must optimize every parameter, but leaves out {left_out[:3]}.")
        require(
            len({float(group["lr"]) for group in self.groups}) == 1,
            f'The groups of {self.name} differ in "lr", which Optimizer.rate replaces. Give them an "lr_scale".',
        )
        self._configured = [dict(group) for group in self.groups]

    def step(self, step: int, skip: Tensor) -> None:
        """Update the weights from their gradients, unless `skip` is 1."""
        rate = value_at(self.rate, step)
        for group in self.groups:
            group["lr"] = rate * group.get("lr_scale", 1)
        if getattr(self.optimizer, "_step_supports_amp_scaling", False):  # it skips without waiting for a GPU
            self.optimizer.found_inf = skip
        elif skip:
            return
        self.optimizer.step()

    def tensors(self) -> dict[str, Tensor]:
        """Return the live tensors of the state, as "key/parameter" and, for those of a group, "key/number"."""
        return {
            name: holder[key] for name, (holder, key) in self._entries().items() if _is_tensor(holder[key])
        }

    def state_dict(self) -> dict[str, Any]:
        """Return the state apart from `tensors`. Settings that the optimizer has not changed are left out."""
        entries = {name: holder[key] for name, (holder, key) in self._entries().items()}
        values = {name: value for name, value in entries.items() if not _is_tensor(value)}
        return {"method": self.name, "started": bool(self.optimizer.state), "values": values}

    def prepare(self, state: dict[str, Any]) -> None:
        """Give the optimizer the saved `state_dict`, and tensors for a checkpoint to fill. This spoils the weights."""
        if state["started"] and not self.optimizer.state:  # torch's optimizers allocate in their first step
            with torch.no_grad():
                for parameter in self.parameters.values():
                    local(parameter).fill_(1)
                    parameter.grad = torch.ones_like(parameter)
                self.optimizer.step()
                for parameter in self.parameters.values():
                    parameter.grad = None
        holders = self._holders()
        for name, value in state["values"].items():
            key, _, owner = name.partition("/")
            holders[owner][key] = value

    def _holders(self) -> dict[str, dict[str, Any]]:
        """Return the dictionaries that hold the state, by the parameter's name or the group's number."""
        state = self.optimizer.state
        holders = {
            name: state[parameter] for name, parameter in self.parameters.items() if parameter in state
        }
        return holders | {f"group{number}": group for number, group in enumerate(self.groups)}

    def _entries(self) -> dict[str, tuple[dict[str, Any], str]]:
        entries = {f"{key}/{owner}": (held, key) for owner, held in self._holders().items() for key in held}
        for number, (group, configured) in enumerate(zip(self.groups, self._configured, strict=True)):
            for key, value in group.items():
                is_setting = not _is_tensor(value) and key in configured and value is configured[key]
                if is_setting or key == "lr":
                    del entries[f"{key}/group{number}"]
        return entries


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor)
