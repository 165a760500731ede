"""Builds the networks that an objective asks for, trained or frozen, each in its own gin scope."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import gin
from torch import nn

from cafm.core.contracts.options import NetworkOptions
from cafm.core.contracts.training import DISCRIMINATOR, GENERATOR
from cafm.core.generator import Generator
from cafm.core.registry import Component, component_of, find_stored, rebuild, supply
from cafm.core.state_dicts import construct
from cafm.core.stored import StoredModel
from cafm.models.files import read_weights
from cafm.training.data import Data
from cafm.training.inheritance import check_start
from cafm.training.settings import FrozenModel, Run
from cafm.utils.errors import UsageError, require
from cafm.utils.precision import CPU
from cafm.utils.randomness import seeded


class FrozenEntry(NamedTuple):
    """A teacher or a backbone. It gets its weights at every start, and checkpoints leave them out."""

    model: nn.Module
    network: nn.Module  # the model itself, or for a teacher the network inside it
    weights: StoredModel | None  # None for those of its constructor
    location: str | None  # of `weights`, unless they are INIT's


@dataclass
class Builder:
    """The `NetworkBuilder` that objectives and formulations receive."""

    run: Run
    data: Data
    networks: list[tuple[str, nn.Module]] = field(default_factory=list)  # with their players
    frozen: dict[str, FrozenEntry] = field(default_factory=dict)
    start: StoredModel | None = None  # INIT's weights, if they have been read

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one sample in the flow's space."""
        return self.data.shape

    def generator(self, **arguments: Any) -> Generator:
        """Build G's network, wrapped so that it returns a velocity."""
        network = self._network(GENERATOR, self.run.network, "field", arguments)
        return Generator(network, self.run.interpolant)

    def discriminator(self, **arguments: Any) -> nn.Module:
        """Build D's network."""
        factory = self.run.discriminator or self.run.network
        component = component_of(factory)
        require(
            self.run.discriminator or "output" in component.parameters,
            f"{component.name} has no parameter `output`, so it cannot be its own discriminator. "
            "Set Run.discriminator to a network that returns one number for each sample.",
        )
        return self._network(DISCRIMINATOR, factory, "scalar", arguments)

    def teacher(self, name: str = "teacher") -> Generator:
        """Build a frozen generator, with the weights of `name/FrozenModel.init` or else of INIT."""
        settings = self._settings(name)
        if settings.init:
            stored = read_weights(settings.init)
        else:
            require(self.run.init, f"The {name} needs weights. Set {name}/FrozenModel.init, or INIT.")
            stored = self.start = self.start or read_again(self.run.init, f"the {name}")
        factory = settings.network or self._stored_network(stored) or self.run.network
        check_start(stored, replace(self.run, network=factory), self.data)
        network = self._frozen_network(name, factory, stored, {})
        teacher = Generator(network, self.run.interpolant).eval()
        self.frozen[name] = FrozenEntry(teacher, network, stored, settings.init)
        return teacher

    def backbone(self, name: str = "backbone", **arguments: Any) -> nn.Module:
        """Build a frozen network of any output, with the weights of `name/FrozenModel.init` or else its own."""
        settings = self._settings(name)
        stored = read_weights(settings.init) if settings.init else None
        factory = settings.network or self._stored_network(stored)
        if factory is None:
            raise UsageError(f"The {name} needs a network. Set {name}/FrozenModel.network.")
        network = self._frozen_network(name, factory, stored, arguments)
        self.frozen[name] = FrozenEntry(network, network, stored, settings.init)
        return network

    def _settings(self, name: str) -> FrozenModel:
        require(
            name.isidentifier() and name not in (GENERATOR, DISCRIMINATOR, *self.frozen),
            f"{name!r} cannot name a frozen model, which needs a gin scope of its own.",
        )
        return gin.get_configurable(f"{name}/FrozenModel")()

    def _stored_network(self, stored: StoredModel | None) -> Callable[..., nn.Module] | None:
        if not (stored and stored.card):
            return None
        return gin.get_configurable(find_stored(stored.card["network"]).name)

    def _frozen_network(
        self,
        name: str,
        factory: Callable[..., nn.Module],
        stored: StoredModel | None,
        arguments: dict[str, Any],
    ) -> nn.Module:
        """Build a network with the arguments on its file's card, or else with the bindings of its scope."""
        component = component_of(factory)
        if stored and stored.card and stored.network == component.name:
            card = stored.arguments
            own = {key: rebuild(card[key]) for key in card if key not in ("shape", "classes")}
            factory = partial(component.build, **own)
            offered = self._offered(component, "field", arguments)
            given = {key: offered[key] for key in component.parameters if key in offered and key not in own}
            build = partial(factory, **given | arguments)
        else:
            build = partial(supply, factory, **self._offered(component, "field", arguments))
        with gin.config_scope([name]), seeded(CPU, "frozen", name):  # no SEED, which a branch may change
            return construct(component.cls, build).eval().requires_grad_(False)

    def _network(
        self, player: str, factory: Callable[..., nn.Module], output: str, arguments: dict[str, Any]
    ) -> nn.Module:
        component = component_of(factory)
        offered = self._offered(component, output, arguments)
        with gin.config_scope([player]), seeded(CPU, self.run.seed, "network", len(self.networks)):
            network = construct(component.cls, lambda: supply(factory, **offered))
        if use_path := NetworkOptions(network).use_path:
            use_path(self.run.interpolant)
        self.networks.append((player, network))
        return network

    def _offered(self, component: Component, output: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return what the run passes to a network's constructor, if that names it."""
        require(component.kind == "network", f"@{component.name} is a {component.kind}, not a network.")
        for name in arguments:
            message = f"This objective needs a network with a parameter `{name}`, unlike {component.name}."
            require(name in component.parameters, message)
        classes = self.data.conditioner.classes
        return {"shape": self.shape, "classes": classes, "output": output, "target_time": False} | arguments


def read_again(init: Any, user: str) -> StoredModel:
    """Read INIT for a run that continues, and has a frozen network whose weights checkpoints do not hold."""
    try:
        return read_weights(init)
    except UsageError as error:
        raise UsageError(
            f"This run still needs INIT, since {user} has its weights. {error.message}"
        ) from None
