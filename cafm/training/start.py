"""The weights that a run starts from: INIT's for G, G's for D, and fresh ones for the rest."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cafm.contracts.training import GENERATOR
from cafm.network import StagedNetwork
from cafm.registry import spec_of
from cafm.training.experiment import Experiment
from cafm.weights.files import Stored, read_weights
from cafm.weights.tensors import abridged, assign, fresh_value, require_match, tensors_of

logger = logging.getLogger(__name__)


def fill_networks(experiment: Experiment) -> None:
    for index, (network, values) in enumerate(starting_values(experiment)):
        for name, tensor in tensors_of(network).items():
            value = (
                values[name]
                if name in values
                else fresh_value(network, name, tensor, experiment.run.seed, index)
            )
            if value is not None:
                assign(tensor, value)


def starting_values(experiment: Experiment) -> list[tuple[nn.Module, dict[str, Tensor]]]:
    """Each network with the tensors that it takes from files, checked and reported."""
    run, start = experiment.run, experiment.start
    given: dict[str, Tensor] = {}
    found = []
    for player, network in experiment.networks:
        tensors = tensors_of(network)
        if start and player == GENERATOR:
            values = given = _for_generator(start, network, experiment)
            origin = str(start.path)
        elif run.discriminator_init and player != GENERATOR:
            stored = read_weights(run.discriminator_init)
            values, origin = _with_classes_adapted(stored, network, experiment), str(stored.path)
            require_match(stored.path, values, tensors, "the discriminator")
        else:
            values, origin = _for_discriminator(given, network), "the generator"
        if given and not values:
            logger.info(f"The {player} shares no tensor with the generator, so all its weights are fresh.")
        elif values:
            fresh = abridged(name for name in tensors if name not in values) or "none"
            logger.info(
                f"The {player} takes {len(values)} of {len(tensors)} tensors from {origin}. Fresh: {fresh}."
            )
        found.append((network, values))
    return found


def _for_generator(start: Stored, network: nn.Module, experiment: Experiment) -> dict[str, Tensor]:
    values, expected = _with_classes_adapted(start, network, experiment), tensors_of(network)
    had_target = start.network and start.network["arguments"].get("target_time")
    if spec_of(network).arguments.get("target_time") and not had_target:  # a continuous model, made discrete
        expected = {name: tensor for name, tensor in expected.items() if not name.startswith("span_")}
    require_match(start.path, values, expected, "the generator")
    return values


def _for_discriminator(generator: dict[str, Tensor], network: nn.Module) -> dict[str, Tensor]:
    """G's tensors of the same name and shape, except its readout."""
    values, readout = {}, network.readout if isinstance(network, StagedNetwork) else ()
    for name, tensor in tensors_of(network).items():
        if name not in generator or name.startswith(readout):
            continue
        value = generator[name]
        if value.ndim > 1 and tensor.shape == (len(value), 2 * value.shape[1], *value.shape[2:]):
            value = torch.cat([value, value], dim=1) / 2**0.5  # an input layer that also sees the velocity
        if value.shape == tensor.shape:
            values[name] = value
    return values


def _with_classes_adapted(stored: Stored, network: Any, experiment: Experiment) -> dict[str, Tensor]:
    """Classes keep their rows by name, and new ones start from the row of "no class", which stays last."""
    table = getattr(network, "label_table", None)
    if table is None or table not in stored.tensors:
        return stored.tensors
    rows, classes = stored.tensors[table], experiment.data.conditioner.classes
    old: Sequence[str] = stored.card["conditioner"]["arguments"].get("class_names", ()) if stored.card else ()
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
