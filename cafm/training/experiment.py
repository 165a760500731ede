"""Builds everything that a configuration describes, short of giving the networks memory."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import gin
from torch import nn

from cafm.config.config import Config
from cafm.config.syntax import Key
from cafm.config.usage import Usage
from cafm.core.contracts import SUPPLIED
from cafm.core.contracts.options import ComponentOptions, NetworkOptions
from cafm.core.contracts.training import DISCRIMINATOR, GENERATOR
from cafm.core.generator import Generator
from cafm.core.registry import component_of, components, supply
from cafm.core.state_dicts import construct, tensors_of
from cafm.core.stored import StoredModel
from cafm.evaluation import Evaluation
from cafm.models.files import card_of, read_weights
from cafm.models.model import Model
from cafm.training.compatibility import check_combination, check_default_data, check_start, record_inferred
from cafm.training.settings import Data, Execution, Optimizer, Run
from cafm.training.updates import count_updates
from cafm.utils.errors import UsageError, require
from cafm.utils.precision import CPU
from cafm.utils.randomness import seeded


@dataclass
class Builder:
    """The `NetworkBuilder` that objectives and formulations receive."""

    run: Run
    shape: tuple[int, ...]
    classes: int
    networks: list[tuple[str, nn.Module]] = field(default_factory=list)  # with their players

    def generator(self, **arguments: Any) -> Generator:
        network = self._network(GENERATOR, self.run.network, "field", arguments)
        return Generator(network, self.run.interpolant)

    def discriminator(self, **arguments: Any) -> nn.Module:
        factory = self.run.discriminator or self.run.network
        name, parameters = component_of(factory).name, component_of(factory).parameters
        require(
            self.run.discriminator or "output" in parameters,
            f"{name} has no parameter `output`, so it cannot be its own discriminator. "
            "Set Run.discriminator to a network that returns one number for each sample.",
        )
        return self._network(DISCRIMINATOR, factory, "scalar", arguments)

    def _network(
        self, player: str, factory: Callable[..., nn.Module], output: str, arguments: dict[str, Any]
    ) -> nn.Module:
        component = component_of(factory)
        require(component.kind == "network", f"@{component.name} is a {component.kind}, not a network.")
        for name in arguments.keys() - component.parameters.keys():
            raise UsageError(
                f"This objective needs a network with a parameter `{name}`, unlike {component.name}."
            )
        offered = {"shape": self.shape, "classes": self.classes, "output": output, "target_time": False}
        offered |= arguments
        with gin.config_scope([player]), seeded(CPU, self.run.seed, "network", len(self.networks)):
            network = construct(component.cls, lambda: supply(factory, **offered))
        self.networks.append((player, network))
        return network


@dataclass
class Experiment:
    data: Data
    run: Run
    execution: Execution
    models: dict[str, nn.Module]
    networks: list[tuple[str, nn.Module]]
    optimizers: dict[str, Optimizer]
    start: StoredModel | None  # INIT's weights
    usage: Usage

    @cached_property
    def updates(self) -> Counter[str]:
        """How many steps each player gets."""
        return count_updates(self.run.schedule, self.run.steps)

    @property
    def evaluation(self) -> Evaluation | None:
        return self.run.evaluation if self.run.evaluation and self.run.evaluation.reference else None

    def untrained_model(self, name: str) -> StoredModel:
        """What its model file will be like, before it has been trained."""
        generator: Any = self.models[GENERATOR]
        card = card_of(
            Model(generator, self.data.shape, self.data.codec, self.data.conditioner, self.run.sampling)
        )
        return StoredModel(Path(name), tensors_of(generator.network), card)

    def micro_batch(self, ranks: int) -> int:
        """The largest that is allowed and divides a rank's share of the batch."""
        batch = self.data.batch
        require(batch % ranks == 0, f"BATCH = {batch} cannot be shared equally among {ranks} ranks.")
        share = batch // ranks
        return next(
            n for n in range(min(self.execution.micro_batch or share, share), 0, -1) if share % n == 0
        )


def assemble(
    config: Config, resumed: Config | None = None, strict: bool = True, start: StoredModel | None = None
) -> Experiment:
    """`resumed` is the saved configuration of a run that continues, and so no longer needs its INIT.

    A study passes `strict=False`, since it judges unused bindings over all of its runs, and as `start`
    the `untrained_model` of a run that it has yet to train.
    """
    config = config.copy()
    require(
        any(key.name == "Run" for key in config.bindings),
        "These gin files describe no run. Begin with a complete one, such as gin/small/fm.gin.",
    )
    with config.applied():
        start = _read_start(config, resumed, start)
        data: Data = gin.get_configurable("Data")()
        record_inferred(config, data.codec)
        if data.info.count and Key("", "epoch", "steps") not in config.bindings:
            gin.bind_parameter("epoch.steps", data.info.count / data.batch)
        run: Run = gin.get_configurable("Run")()
        execution: Execution = gin.get_configurable("Execution")()
        _inherit_architecture(config, run, data, start, resumed)
        builder = Builder(run, data.shape, data.conditioner.classes)
        models = run.objective.models(builder)
        optimizers = {player: gin.get_configurable(f"{player}/Optimizer")() for player in models}
        experiment = Experiment(
            data, run, execution, models, builder.networks, optimizers, start, Usage(config)
        )
    if strict and (complaints := experiment.usage.complaints()):
        raise UsageError("\n".join(complaints.values()))
    with seeded(CPU, run.seed):
        check_combination(experiment)
    return experiment


def _read_start(config: Config, resumed: Config | None, start: StoredModel | None) -> StoredModel | None:
    """Read INIT, and take from it those settings of its codec and conditioner that they call `inherited`.

    They name the autoencoder and the text encoder, whose folders may move, so the user's own values win.
    """
    binding = config.bindings.get(Key("", "Run", "init"))
    init = config.resolve(binding) if binding else None
    if not isinstance(init, str):
        return None
    start = None if resumed else start or read_weights(init)
    if start:
        check_default_data(config, start)
    parts = filter(None, map(start.stated, ("codec", "conditioner"))) if start else []
    offered = {Key("", p["component"], name): value for p in parts for name, value in p["arguments"].items()}
    if resumed:
        offered = {
            key: resumed.resolve(binding) for key, binding in resumed.bindings.items() if not key.scope
        }
    for key, value in offered.items():
        component, own = components().get(key.name), config.bindings.get(key)
        if (
            component
            and key.parameter in ComponentOptions(component.cls).inherited
            and (not own or own.included)
        ):
            config.adopt(key.name, {key.parameter: value}, GENERATOR, init)
    return start


def _inherit_architecture(
    config: Config, run: Run, data: Data, start: StoredModel | None, resumed: Config | None
) -> None:
    """Take the network's size and settings from INIT."""
    if run.init is None:
        return
    name = component_of(run.network).name
    if resumed:
        saved = {k.parameter: resumed.resolve(b) for k, b in resumed.bindings.items() if k[:2] == ("", name)}
        config.adopt(name, saved, GENERATOR, "this run's folder")
    elif start and start.card:
        start.require_generator()
        check_start(start, name, run, data)
        arguments = start.arguments.items()
        plain = {
            key: value
            for key, value in arguments
            if key not in SUPPLIED["network"] and not isinstance(value, dict)
        }
        config.adopt(name, plain, GENERATOR, str(start.path))
    if Key(DISCRIMINATOR, name, "size") in config.bindings:  # which G's explicit dimensions would outrank
        for parameter in NetworkOptions(component_of(run.network).cls).set_by_size:
            if (key := Key(DISCRIMINATOR, name, parameter)) not in config.bindings:
                config.add(key, None, run.init)
