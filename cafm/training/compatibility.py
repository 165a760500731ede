"""Refuses combinations of components that would run but mean nothing."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.utils._pytree import tree_leaves

from cafm.core.blocks import likely_blocks
from cafm.core.contracts.options import (
    NetworkOptions,
    ObjectiveOptions,
    OptimizerOptions,
    SamplerOptions,
    ScheduleOptions,
    TimeSamplerOptions,
)
from cafm.core.contracts.training import DISCRIMINATOR, GENERATOR
from cafm.training.settings import Run
from cafm.training.stateful import step_components
from cafm.utils.errors import UsageError, require
from cafm.utils.precision import CPU

if TYPE_CHECKING:
    from cafm.training.experiment import Experiment


def check_combination(experiment: "Experiment") -> None:
    """Require the objective, the schedule, the times, the networks and the data to fit each other."""
    run, networks = experiment.run, [network for _, network in experiment.networks]
    _check_players(experiment)
    _check_own_parameters(experiment)
    if experiment.execution.recompute and not any(map(likely_blocks, networks)):
        raise UsageError(
            "Execution.recompute works on a network's blocks, and none were found. List them in a method `repeated()`."
        )
    if experiment.data.info.buckets and not all(NetworkOptions(n).any_size for n in networks):
        raise UsageError(
            "DATA has images of several aspect ratios, but the network takes one size. Pack without --buckets."
        )
    for size in experiment.data.info.buckets:
        experiment.data.codec.shape(
            (experiment.data.info.shape[0], *size)
        )  # refuses one that it cannot encode
    if run.evaluation and run.evaluation.every and not run.evaluation.reference:
        raise UsageError("Evaluation.every needs something to score against. Set REFERENCE.")
    if run.stopping and not (run.evaluation and run.evaluation.every):
        raise UsageError(
            "EarlyStopping needs scores during the run. Set Evaluation.every, or Run.stopping=None."
        )
    for player, settings in experiment.optimizers.items():
        require(
            player == GENERATOR or not OptimizerOptions(settings.method).watches_output,
            f"{type(settings.method).__name__} watches G's output. Bind it as generator/Optimizer.method.",
        )
    _check_times(run)
    if TimeSamplerOptions(run.times).steps != 1 and not all(NetworkOptions(n).timed for n in networks):
        raise UsageError(
            "A network with timed=False is not told the time, so it can only learn AFM's single jump. "
            "For several jumps, start from gin/sit_b2_afm_steps.gin."
        )


def _check_players(experiment: "Experiment") -> None:
    run, updates, models = experiment.run, experiment.updates, experiment.models
    objective, schedule = type(run.objective).__name__, type(run.schedule).__name__
    if updates is not None:
        if unknown := updates.keys() - models.keys():
            raise UsageError(
                f"{schedule} updates a {min(unknown)}, but {objective} has none. Change Run.schedule."
            )
        require(
            updates[GENERATOR] or run.steps == ScheduleOptions(run.schedule).warmup,
            f"G would never be updated in STEPS = {run.steps}. Raise STEPS, or lower WARMUP or Alternating.ratio. "
            "To train only the warm-up, set Run.steps = %WARMUP.",
        )
        if idle := models.keys() - updates.keys() - {GENERATOR}:
            raise UsageError(
                f"{schedule} never updates the {min(idle)} of {objective}. Use Run.schedule = @Alternating()."
            )
    require(
        DISCRIMINATOR in models or not (run.discriminator or run.discriminator_init),
        f"{objective} has no discriminator, so Run.discriminator and Run.discriminator_init must be None.",
    )


def _check_own_parameters(experiment: "Experiment") -> None:
    """Refuse trainable parameters that belong to no player.

    Training them instead would ruin a pretrained network in a loss, which would learn to report no error.
    """
    built = (*experiment.models.values(), *(network for _, network in experiment.networks))
    known = {parameter for model in built for parameter in model.parameters()}
    for part in reversed(step_components(experiment)):  # so that the innermost holder is named
        for name, parameter in _held_parameters(part):
            require(
                parameter in known or not parameter.requires_grad,
                f"No optimizer would train the parameter {name} of {type(part).__name__}. If it is pretrained, freeze "
                "it with requires_grad_(False). If it should learn, move it into G's or D's network.",
            )


def _held_parameters(component: Any) -> Iterator[tuple[str, nn.Parameter]]:
    """Yield a component's parameters, also those of modules among its attributes, in lists or in dictionaries."""
    if isinstance(component, nn.Module):
        yield from component.named_parameters()
    for name, attribute in getattr(component, "__dict__", {}).items():
        for value in tree_leaves(attribute):
            if isinstance(value, nn.Module):
                yield from value.named_parameters(name)
            elif isinstance(value, nn.Parameter):
                yield name, value


def _check_times(run: Run) -> None:
    """Require the objective, the time sampler and the sampler to be all discrete or all continuous."""
    objective, times, sampler = (type(c).__name__ for c in (run.objective, run.times, run.sampling.sampler))
    discrete, sampling = ObjectiveOptions(run.objective).discrete, SamplerOptions(run.sampling.sampler)
    draws_pairs = run.draw_times(2, CPU)[1] is not None
    if draws_pairs and not discrete:
        raise UsageError(
            f"{times} draws pairs of times for AFM, but {objective} needs one. Change Run.times."
        )
    if sampling.discrete and not discrete:
        raise UsageError(f"{sampler} samples AFM models, not those of {objective}. Change Sampling.sampler.")
    if discrete and not draws_pairs:
        raise UsageError(
            f"{objective} needs pairs of times, unlike {times}. Use Run.times = @FixedSteps() or @AnyStep()."
        )
    if discrete and not sampling.discrete:
        raise UsageError(
            f"A model of {objective} must be told where each step ends. Use Sampling.sampler = @Jumps()."
        )
    trained = TimeSamplerOptions(run.times).steps
    if discrete and trained not in (None, sampling.steps):
        raise UsageError(f"{times}.steps is {trained}, but {sampler}.steps is {sampling.steps}.")
