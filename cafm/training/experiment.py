"""Builds everything that a configuration describes. Large networks get no memory yet."""

import inspect
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import gin
from torch import nn

from cafm.config.config import Config
from cafm.config.syntax import Key
from cafm.config.usage import Usage
from cafm.core.contracts.training import GENERATOR
from cafm.core.registry import spec_of
from cafm.core.state_dicts import tensors_of
from cafm.core.stored import StoredModel
from cafm.evaluation import Evaluation
from cafm.models.files import card_of, read_weights
from cafm.models.model import Model
from cafm.training import inheritance
from cafm.training.builder import Builder, FrozenEntry
from cafm.training.compatibility import check_combination
from cafm.training.data import Data
from cafm.training.data_part import score_on_data
from cafm.training.folder import read_config
from cafm.training.lora import Lora, adapt
from cafm.training.settings import Execution, Optimizer, Run
from cafm.training.standardizing import standardize, statistics_misfit
from cafm.training.stateful import is_adaptive
from cafm.training.updates import count_updates
from cafm.utils.errors import UsageError, require
from cafm.utils.precision import CPU
from cafm.utils.randomness import seeded


@dataclass
class Experiment:
    """All the objects of one run, built and checked, before any training."""

    data: Data
    run: Run
    execution: Execution
    models: dict[str, nn.Module]  # by player
    networks: list[tuple[str, nn.Module]]  # those inside the models, each with its player
    optimizers: dict[str, Optimizer]
    start: StoredModel | None  # INIT's weights
    usage: Usage
    frozen: dict[str, FrozenEntry] = field(default_factory=dict)
    lora: Lora | None = None

    @cached_property
    def updates(self) -> Counter[str] | None:
        """How many steps each player will get, or None if the schedule decides that as the run goes."""
        schedule = self.run.schedule
        return None if is_adaptive(schedule) else count_updates(schedule, self.run.steps)

    @property
    def separate_frozen(self) -> dict[str, nn.Module]:
        """The frozen models that are no part of a player's."""
        inside = {module for model in self.models.values() for module in model.modules()}
        return {name: frozen.model for name, frozen in self.frozen.items() if frozen.model not in inside}

    @property
    def evaluation(self) -> Evaluation | None:
        """The run's evaluation, if it has a reference to score against."""
        return self.run.evaluation if self.run.evaluation and self.run.evaluation.reference else None

    def as_model(self, generator: Any) -> Model:
        """Combine a generator with this run's codec, conditioner and sampling."""
        return Model(generator, self.data.shape, self.data.codec, self.data.conditioner, self.run.sampling)

    def untrained_model(self, name: str) -> StoredModel:
        """Describe the model file that this run will write, so that a study can check the runs that follow it."""
        model = self.as_model(self.models[GENERATOR])
        base = self.lora.base if self.lora else None
        return StoredModel(Path(name), tensors_of(model.generator.network), card_of(model), base=base)

    def micro_batch(self, ranks: int) -> int:
        """Return the largest micro-batch that is allowed and that divides a rank's share of the batch."""
        batch = self.data.batch
        require(batch % ranks == 0, f"BATCH = {batch} cannot be shared equally among {ranks} ranks.")
        share = batch // ranks
        largest = min(self.execution.micro_batch or share, share)
        return next(n for n in range(largest, 0, -1) if share % n == 0)


def assemble(
    config: Config, resumed: Config | None = None, strict: bool = True, start: StoredModel | None = None
) -> Experiment:
    """Build the run that `config` describes, and refuse unused bindings and parts that do not fit each other.

    `resumed` is the saved configuration of a run that continues, and so no longer needs its INIT.
    A study passes `strict=False`, since it judges unused bindings over all of its runs, and as `start`
    the `untrained_model` of a run that it has yet to train.
    """
    config = config.copy()
    require(
        any(key.name == "Run" for key in config.bindings),
        "These gin files describe no run. Begin with a complete one, such as gin/small/fm.gin.",
    )
    with config.applied():
        init, given = config.get(Key("", "Run", "init")), start
        if isinstance(init, str):
            start = None if resumed else start or read_weights(init)
            if start and inheritance.has_default_data(config):
                inheritance.require_same_data(config, read_config(start.path.parent), start.path.parent)
            inheritance.inherit_encoders(config, start, resumed, init)
        else:
            start = None
        inheritance.inherit_parts(config, start, resumed)
        data: Data = gin.get_configurable("Data")()
        standardize(data, start, resumed)
        if start and (misfit := statistics_misfit(config, data)):
            raise UsageError(misfit)
        inheritance.record_inferred(config, data.codec)
        inheritance.inherit_times(config, start, data.shape)
        if data.info.count and Key("", "epoch", "steps") not in config.bindings:
            gin.bind_parameter("epoch.steps", data.info.count / data.batch)
        run: Run = gin.get_configurable("Run")()
        if run.stopping and run.evaluation:
            score_on_data(run.evaluation, data)
        execution: Execution = gin.get_configurable("Execution")()
        if start:
            inheritance.check_start(start, run, data)
        if run.init is not None:
            inheritance.inherit_network(config, start, resumed, run)
        builder = Builder(run, data, start=start or given)
        built = run.objective.models(builder)
        frozen = [entry.model for entry in builder.frozen.values()]
        for name, model in built.items():
            is_own = name in builder.frozen and builder.frozen[name].model is model
            require(
                is_own or model not in frozen, f"Return the frozen model {name} under the name that built it."
            )
        models = {name: model for name, model in built.items() if model not in frozen}
        with seeded(CPU, run.seed):
            lora = adapt(config, resumed, run, start, builder.networks) if run.lora else None
        optimizers = {player: gin.get_configurable(f"{player}/Optimizer")() for player in models}
        usage = Usage(config)
        _discount_unread(optimizers, usage)
    if strict and (complaints := usage.complaints()):
        raise UsageError("\n".join(complaints.values()))
    experiment = Experiment(
        data, run, execution, models, builder.networks, optimizers, start, usage, builder.frozen, lora
    )
    with seeded(CPU, run.seed):
        check_combination(experiment)
    return experiment


def _discount_unread(optimizers: dict[str, Optimizer], usage: Usage) -> None:
    """Count as unused the settings of `Optimizer` that none of the methods which they reach takes."""
    for scope, parameter in product(("", *optimizers), Optimizer.OFFERED):
        methods: list[Any] = [o.method for player, o in optimizers.items() if scope in ("", player)]
        if not any(parameter in inspect.signature(method).parameters for method in methods):
            cause = f"{spec_of(methods[0]).name} does not take it."
            usage.discount(Key(scope, "Optimizer", parameter), cause)
