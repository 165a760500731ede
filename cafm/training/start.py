"""The weights that a run starts from: INIT's for G, G's for D, and fresh ones for the rest."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cafm.core.contracts.options import NetworkOptions
from cafm.core.contracts.training import DISCRIMINATOR, GENERATOR
from cafm.core.registry import spec_of
from cafm.core.state_dicts import fresh_value, readout_of, require_match, tensors_of
from cafm.core.stored import StoredModel
from cafm.models.adapters import BASE_MARK, DOWN, UP
from cafm.models.files import MODEL_FILE, digest_of, read_weights
from cafm.models.lora import merged
from cafm.parallel.sharded import assign
from cafm.training.builder import read_again
from cafm.training.checkpoint_files import checkpoint_digest, find_damage, read_tensors
from cafm.training.experiment import Experiment
from cafm.training.folder import find_checkpoint
from cafm.training.lora import whole_start
from cafm.utils.errors import abridged, require
from cafm.utils.randomness import seeded

FITTED_SAMPLES, FITTED_VALUES = 2048, 1 << 21  # the most that a discriminator is shown before it trains
logger = logging.getLogger(__name__)


def fill_networks(experiment: Experiment) -> None:
    """Give every tensor of the players' networks its starting value."""
    for index, (network, values) in enumerate(starting_values(experiment)):
        _fill(network, values, experiment.run.seed, index)


def fit_discriminators(experiment: Experiment) -> None:
    """Show some clean samples to each fresh discriminator that asks for them."""
    data = experiment.data
    for player, network in experiment.networks:
        if (
            player != GENERATOR
            and (fit := NetworkOptions(network).fit)
            and not experiment.run.discriminator_init
        ):
            count = max(8, min(FITTED_SAMPLES, FITTED_VALUES // math.prod(data.info.shape)))
            device = next(network.parameters()).device
            with torch.no_grad(), seeded(device, "fit"):
                fit(data.encode(data.first_samples(min(count, data.info.count or count)), device).cpu())


def fill_unsaved(experiment: Experiment) -> None:
    """For a run that continues, fill any network that its objective has built and kept out of its models."""
    holders = (*experiment.models.values(), experiment.run.objective)
    saved = {module for holder in holders if isinstance(holder, nn.Module) for module in holder.modules()}
    if any(network not in saved for _, network in experiment.networks):
        init = experiment.run.init
        start = read_again(init, f"a network of {type(experiment.run.objective).__name__}") if init else None
        fill_networks(replace(experiment, start=start))


def fill_frozen(experiment: Experiment) -> None:
    """Give the teachers and backbones their weights."""
    for name, frozen in experiment.frozen.items():
        _fill(frozen.network, frozen_values(name, experiment), "frozen", name)


def frozen_values(name: str, experiment: Experiment) -> dict[str, Tensor]:
    """Return the tensors that a frozen model takes from its file, and check them."""
    frozen = experiment.frozen[name]
    if frozen.weights is None:
        return {}
    whole = merged(frozen.weights) if frozen.location else whole_start(frozen.weights, experiment.run)
    values = _with_classes_adapted(whole, frozen.network, experiment)
    require_match(frozen.weights.path, values, tensors_of(frozen.network), f"the {name}")
    return values


def _fill(network: nn.Module, values: dict[str, Tensor], *position: int | str) -> None:
    for name, tensor in tensors_of(network).items():
        if name in values:
            assign(tensor, values[name])
        elif (fresh := fresh_value(network, name, tensor, *position)) is not None:
            assign(tensor, fresh)


def starting_values(experiment: Experiment) -> list[tuple[nn.Module, dict[str, Tensor]]]:
    """Return each network with the tensors that it takes from files. Check them, and log where they are from."""
    run, lora = experiment.run, experiment.lora
    start = completed(experiment.start, experiment) if experiment.start else None
    given: dict[str, Tensor] = {}
    found = []
    for player, network in experiment.networks:
        tensors = tensors_of(network)
        if start and player == GENERATOR:
            values = given = generator_values(start, network, experiment)
            origin = str(start.path)
        elif lora and player == GENERATOR:
            values = given = lora.fresh_tensors(run.seed)
        elif run.discriminator_init and player != GENERATOR:
            stored = _read_discriminator(run.discriminator_init, network, experiment.models[player])
            values, origin = _with_classes_adapted(stored, network, experiment), str(stored.path)
            require(
                (BASE_MARK in values) == (BASE_MARK in tensors),
                f"Of this run's discriminator and that in {origin}, only one has adapters. Give both the same LORA.",
            )
            require_match(stored.path, values, tensors, "the discriminator")
            if lora and BASE_MARK in values:
                lora.require_own_base(origin, [values[BASE_MARK]])
        else:
            values, origin = _for_discriminator(given, network), "the generator"
        if given and not values:
            logger.info(f"The {player} shares no tensor with the generator, so all its weights are fresh.")
        elif lora and network in lora.networks:
            whole = abridged(name for name in tensors if not name.endswith((DOWN, UP, BASE_MARK)))
            logger.info(
                f"The {player} trains adapters on {lora.entry['base'] or 'INIT'}. Trained in full: {whole or 'none'}."
            )
        elif values:
            fresh = abridged(name for name in tensors if name not in values) or "none"
            logger.info(
                f"The {player} takes {len(values)} of {len(tensors)} tensors from {origin}. Fresh: {fresh}."
            )
        found.append((network, values))
    for name in experiment.frozen:
        frozen_values(name, experiment)
    return found


def completed(init: StoredModel, experiment: Experiment) -> StoredModel:
    """Return INIT with all of G's tensors, whether it or this run has adapters."""
    run, lora = experiment.run, experiment.lora
    return lora.starting_point(init, run.seed) if lora else whole_start(init, run)


def discriminator_digest(location: str) -> str:
    """Identify what `Run.discriminator_init` names by its content."""
    if checkpoint := _checkpoint_in(location):
        return checkpoint_digest(checkpoint)
    return digest_of(read_weights(location))


def _checkpoint_in(location: str) -> Path | None:
    """Return a run's last checkpoint, or the one that is named, or None for a file of weights."""
    path, checkpoint = Path(location).expanduser(), find_checkpoint(location)
    require(
        checkpoint or not (path / MODEL_FILE).exists(),
        f"{path} has no checkpoint, and its model is only the generator. Give Run.discriminator_init another run.",
    )
    return checkpoint


def _read_discriminator(location: str, network: nn.Module, model: nn.Module) -> StoredModel:
    """Read the weights for `network`, which is all of the discriminator's `model` or a part of it."""
    if not (checkpoint := _checkpoint_in(location)):
        stored = read_weights(location)
        require(
            not stored.card or stored.arguments.get("output") == "scalar",
            f"{stored.path} holds a generator. For a run's discriminator, give the run's folder.",
        )
        return stored
    damage = find_damage(checkpoint)
    require(not damage, f"The checkpoint {checkpoint} is damaged: {damage}. Name an earlier one.")
    tensors = read_tensors(checkpoint, f"{DISCRIMINATOR}/weights/", state={}, group=None)
    require(tensors, f"{location} is a run without a discriminator. Leave Run.discriminator_init out.")
    own = next(name for name, part in model.named_modules() if part is network)
    if tensors.keys() != tensors_of(network).keys():  # a formulation had wrapped it, which AFM does not
        tensors = _below(f"{own}.", tensors) or _below("network.", tensors) or tensors
    generator = checkpoint.parents[1] / MODEL_FILE  # its card names the classes
    return StoredModel(checkpoint, tensors, read_weights(generator).card if generator.exists() else None)


def _below(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def generator_values(start: StoredModel, network: nn.Module, experiment: Experiment) -> dict[str, Tensor]:
    """Return the tensors that G's network takes from `start`, and check them."""
    values, expected = _with_classes_adapted(start, network, experiment), tensors_of(network)
    if experiment.lora:
        expected |= {name: values[name] for name in experiment.lora.frozen}
    had_target = start.arguments.get("target_time")
    if spec_of(network).arguments.get("target_time") and not had_target:  # a continuous model, made discrete
        added = tuple(NetworkOptions(network).target_tensors)
        expected = {name: tensor for name, tensor in expected.items() if not name.startswith(added)}
    require_match(start.path, values, expected, "the generator")
    return values


def _for_discriminator(generator: dict[str, Tensor], network: nn.Module) -> dict[str, Tensor]:
    """Select G's tensors that have the same name and shape in D, except for its output layer."""
    values, readout = {}, readout_of(network)
    for name, tensor in tensors_of(network).items():
        if name not in generator or name.startswith(readout):
            continue
        value = generator[name]
        if value.ndim > 1 and tensor.shape == (len(value), 2 * value.shape[1], *value.shape[2:]):
            value = torch.cat([value, value], dim=1) / 2**0.5  # an input layer that also sees the velocity
        if value.shape == tensor.shape:
            values[name] = value
    return values


def _with_classes_adapted(stored: StoredModel, network: Any, experiment: Experiment) -> dict[str, Tensor]:
    """Fit the label table to the run's classes. Known ones keep their rows, and new ones copy "no class"."""
    table = NetworkOptions(network).label_table
    if table is None or table not in stored.tensors:
        return stored.tensors
    rows, classes = stored.tensors[table], experiment.data.conditioner.classes
    conditioner = stored.stated("conditioner")
    old: Sequence[str] = conditioner["arguments"].get("class_names", ()) if conditioner else ()
    new = experiment.data.info.class_names[:classes]
    if len(rows) == classes + 1 and not (old and new and tuple(old) != tuple(new)):
        return stored.tensors
    null, known = len(rows) - 1, {name: row for row, name in enumerate(old)}
    order = [known.get(name, null) for name in new] or [null] * classes
    logger.info(
        f"{stored.path} has {null} classes and this run has {classes}: {sum(row != null for row in order)} keep "
        'their embedding by name, and the others start from that of "no class".'
    )
    return {**stored.tensors, table: rows[[*order, null]]}
