"""Sets up the players of a run, and takes one training step."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from cafm.core.contracts.options import ConditionerOptions, ObjectiveOptions
from cafm.core.contracts.training import GENERATOR, OUTPUT_CHANGE, Batch
from cafm.core.state_dicts import allocate, cast, plain_name, tensors_of
from cafm.derivatives import attention
from cafm.models.files import EXTRAS
from cafm.parallel.layout import Layout
from cafm.parallel.sharded import local
from cafm.parallel.world import World
from cafm.training.costs import worth_compiling
from cafm.training.experiment import Experiment
from cafm.training.lora import starting_extras
from cafm.training.meter import Meter
from cafm.training.output_change import watch_output
from cafm.training.player import Player, flattened
from cafm.training.start import fill_frozen, fill_networks, fill_unsaved
from cafm.training.stateful import StatefulComponents, step_components
from cafm.utils.errors import UsageError
from cafm.utils.precision import autocast, storage_type, tensor_cores
from cafm.utils.randomness import reseed

Numbers = dict[str, Tensor]  # scalars, left on the device until they are logged


class Trainer:
    """Holds the players, and the EMA generator as `model`."""

    def __init__(self, experiment: Experiment, world: World, resuming: bool = False) -> None:
        """Give the models memory and weights. With `resuming`, `state()` is left for a checkpoint to fill."""
        self.run, self.data, self.world = experiment.run, experiment.data, world
        self.execution = experiment.execution
        self.dtype = storage_type(self.run.precision)
        self.micro_batch = experiment.micro_batch(world.size)
        self.accumulation = self.data.batch // world.size // self.micro_batch
        self.noise_scale = self.run.sampling.noise_scale_for(self.data.shape)
        execution, models = experiment.execution, experiment.models
        compiled = worth_compiling(experiment, world) if execution.compile is None else execution.compile
        self.layout = Layout(world, execution.parallel, execution.shard_ranks, execution.recompute, compiled)

        ema: Any = copy.deepcopy(models[GENERATOR]).eval().requires_grad_(False)  # before any sharding
        self.frozen = {name: frozen.model for name, frozen in experiment.frozen.items()}
        for model in (*models.values(), *experiment.separate_frozen.values(), ema):
            self.layout.arrange(cast(model, self.dtype), trained=model is not ema)
        for network in (*(network for _, network in experiment.networks), *self.frozen.values(), ema.network):
            allocate(network, world.device)
        self.lora = experiment.lora
        if self.lora:
            self.lora.attach(world.device, ema=[ema.network])
        for module in (*models.values(), self.run.objective):
            if isinstance(module, nn.Module):
                cast(module, self.dtype).to(world.device)
        for part in step_components(experiment):
            if isinstance(part, nn.Module):
                part.to(world.device)
        if resuming:
            fill_unsaved(experiment)
        else:
            fill_networks(experiment)
        fill_frozen(experiment)

        emas = {GENERATOR: ema}
        self.players = {
            name: Player(model, experiment.optimizers[name], self.layout, emas.get(name), self.run.ema)
            for name, model in models.items()
        }
        if not resuming:  # only now, since DDP has just made the ranks' weights equal
            weights = tensors_of(models[GENERATOR])
            for name, tensor in tensors_of(ema).items():
                local(tensor).copy_(local(weights[name]))
        self.model = experiment.as_model(ema)
        extras = {} if resuming else starting_extras(experiment.start, self.run)
        self.extras = {name: tensor.clone() for name, tensor in extras.items()}  # INIT's file may be replaced
        self.components = StatefulComponents(experiment)
        self._active: str | None = None

    def micro_batches(self, step: int, fields: TensorDict) -> Iterator[Batch]:
        """Split this rank's batch, and draw each part's times and noise.

        The seed depends on the part's place in the global batch, so accumulating equals using more ranks.
        """
        device = self.world.device
        parts = fields.split(self.micro_batch) if self.accumulation > 1 else [fields]
        for index, part in enumerate(parts, start=self.world.rank * self.accumulation):
            reseed(device, self.run.seed, step, index)
            x, condition = self.data.prepare(part, device)
            if self.layout.compiled and (padded := ConditionerOptions(self.data.conditioner).padded):
                condition = padded(condition)
            t, target = self.run.draw_times(len(x), device)
            noise = torch.empty_like(x).normal_(std=self.noise_scale)
            yield Batch(x.to(self.dtype), noise.to(self.dtype), t, condition, target, self.noise_scale)

    def step(self, step: int, batches: Iterable[Batch]) -> tuple[str, list[Numbers]]:
        """Update the player whose turn it is, and return its name and the numbers to log."""
        name = self.run.schedule(step)
        if name not in self.players:
            raise UsageError(
                f"{type(self.run.schedule).__name__} updates a {name}, but the objective has none."
            )
        player = self.players[name]
        models = self.activate(name)
        if (needs_batch := ObjectiveOptions(self.run.objective).needs_batch) and not needs_batch(name):
            batches = self._without_data(step)
        records = []
        with (
            tensor_cores(self.run.precision, self.world.device, self.execution.onednn),
            attention.using(self.execution.attention),
            # Autograd orders its work by a counter that each thread keeps for itself. If a GPU's own thread
            # built the pullbacks, the last backward pass would begin every block before it ends one.
            torch.autograd.set_multithreading_enabled(False),
        ):
            for count, batch in enumerate(batches, start=1):
                with player.accumulating() if count < self.accumulation else nullcontext():
                    with autocast(self.run.precision, self.world.device):
                        losses = self.run.objective(name, models, batch, step)
                    first, *others = losses.terms.values()
                    total = sum(others, first)
                    # A loss that is not finite spoils the gradient, so that every rank skips the update.
                    total.backward(total.detach() * 0 + 1)
                numbers = {"loss": total, **losses.terms, **losses.statistics}
                records.append({key: value.detach() for key, value in numbers.items()})
        output_change = (
            watch_output(player.model, batch) if player.optimization.options.watches_output else None
        )
        records.append(player.update(step, len(records)))
        if output_change:
            records.append({OUTPUT_CHANGE: output_change()})
        if self.components.observers:
            self._notify(step, name, records)
        return name, records

    def _without_data(self, step: int) -> Iterator[Any]:
        """Seed each micro-batch of a step whose objective brings its own samples."""
        for index in range(self.accumulation):
            reseed(self.world.device, self.run.seed, step, self.world.rank * self.accumulation + index)
            yield None

    def _notify(self, step: int, player: str, records: list[Numbers]) -> None:
        """Show the step's numbers to the components that observe them. This waits for the device and the ranks."""
        meter = Meter(self.world)
        meter.add(player, records)
        statistics = {name.removeprefix(f"{player}/"): value for name, value in meter.means().items()}
        for observe in self.components.observers:
            observe(step, player, dict(statistics))

    def activate(self, name: str | None) -> dict[str, nn.Module]:
        """Freeze all players but `name`, and return the modules that an objective should call."""
        if name != self._active:
            self._active = name
            for other, player in self.players.items():
                player.set_trainable(other == name)
        return {
            other: p.trained if other == name else p.model for other, p in self.players.items()
        } | self.frozen

    def state(self) -> dict[str, Tensor]:
        """Return the live tensors that a checkpoint holds."""
        groups = {name: player.state() for name, player in self.players.items()}
        holders = {f"{name}/weights": player.model for name, player in self.players.items()}
        if isinstance(self.run.objective, nn.Module):
            groups["objective"], holders["objective"] = tensors_of(self.run.objective), self.run.objective
        frozen = tuple(
            f"{group}/{plain_name(name)}."
            for group, holder in holders.items()
            for name, module in holder.named_modules()
            if module in self.frozen.values()
        )
        state = flattened({EXTRAS.rstrip("/"): self.extras, **groups})
        return {name: tensor for name, tensor in state.items() if not name.startswith(frozen)}

    def nested_state(self) -> dict[str, Any]:
        """Return the rest of what a checkpoint holds, which is not sharded."""
        optimizers = {name: player.optimization.state_dict() for name, player in self.players.items()}
        return {"optimizers": optimizers, "components": self.components.state_dict()}

    def updates(self) -> dict[str, int]:
        """Return how many updates have reached each player's weights."""
        return {name: int(player.counts) for name, player in self.players.items()}
