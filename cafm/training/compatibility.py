"""Refuses combinations of components that would run but mean nothing."""

from typing import TYPE_CHECKING, Any

from cafm.config.config import Config
from cafm.config.syntax import Binding, Key
from cafm.core.contracts.options import (
    ComponentOptions,
    NetworkOptions,
    ObjectiveOptions,
    SamplerOptions,
    TimeSamplerOptions,
)
from cafm.core.contracts.training import DISCRIMINATOR, GENERATOR
from cafm.core.network import StagedNetwork
from cafm.core.registry import components, find, spec_of
from cafm.core.stored import StoredModel
from cafm.data.locate import BUILT_IN
from cafm.models.families import verify
from cafm.training.folder import read_config
from cafm.training.settings import Data, Run
from cafm.utils.errors import require
from cafm.utils.precision import CPU

if TYPE_CHECKING:
    from cafm.training.experiment import Experiment


def check_combination(experiment: "Experiment") -> None:
    run, updates = experiment.run, experiment.updates
    objective, schedule = _name(run.objective), _name(run.schedule)
    for player in updates.keys() - experiment.models.keys():
        require(False, f"{schedule} updates a {player}, but {objective} has none. Change Run.schedule.")
    require(
        updates[GENERATOR],
        f"G would never be updated in STEPS = {run.steps}. Raise STEPS, or lower WARMUP or Alternating.ratio.",
    )
    for player in experiment.models.keys() - updates.keys():
        require(
            False, f"{schedule} never updates the {player} of {objective}. Use Run.schedule = @Alternating()."
        )
    require(
        DISCRIMINATOR in experiment.models or not (run.discriminator or run.discriminator_init),
        f"{objective} has no discriminator, so Run.discriminator and Run.discriminator_init must be None.",
    )
    require(
        not experiment.execution.recompute
        or any(isinstance(n, StagedNetwork) for _, n in experiment.networks),
        "Execution.recompute works on a network's stages, and this network lists none.",
    )
    require(
        not experiment.data.info.buckets or all(NetworkOptions(n).any_size for _, n in experiment.networks),
        "DATA has images of several aspect ratios, but the network takes one size. Pack without --buckets.",
    )
    require(
        experiment.evaluation or not (run.evaluation and run.evaluation.every),
        "Evaluation.every needs something to score against. Set REFERENCE.",
    )
    _check_times(run)
    require(
        TimeSamplerOptions(run.times).steps == 1
        or all(NetworkOptions(n).timed for _, n in experiment.networks),
        "A network with timed=False is not told the time, so it can only learn AFM's single jump. "
        "For several jumps, start from gin/sit_b2_afm_steps.gin.",
    )


def _check_times(run: Run) -> None:
    objective, times, sampler = _name(run.objective), _name(run.times), run.sampling.sampler
    pairs = run.draw_times(2, CPU)[1] is not None
    if not ObjectiveOptions(run.objective).discrete:
        require(
            not pairs, f"{times} draws pairs of times for AFM, but {objective} needs one. Change Run.times."
        )
        require(
            not SamplerOptions(sampler).discrete,
            f"{_name(sampler)} samples AFM models, not those of {objective}. Change Sampling.sampler.",
        )
        return
    require(
        pairs,
        f"{objective} needs pairs of times, unlike {times}. Use Run.times = @FixedSteps() or @AnyStep().",
    )
    require(
        SamplerOptions(sampler).discrete,
        f"A model of {objective} must be told where each step ends. Use Sampling.sampler = @Jumps().",
    )
    trained, sampled = TimeSamplerOptions(run.times).steps, SamplerOptions(sampler).steps
    require(
        trained in (None, sampled), f"{times}.steps is {trained}, but {_name(sampler)}.steps is {sampled}."
    )


def check_default_data(config: Config, start: StoredModel) -> None:
    """Someone who forgets DATA would post-train their model on the built-in digits."""
    ours = config.macros.get("DATA")
    if not (ours and ours.included and str(ours.value) in BUILT_IN):
        return
    earlier = read_config(start.path.parent)
    theirs = earlier.macros.get("DATA", ours).value if earlier else ours.value
    require(
        theirs == ours.value,
        f"{start.path.parent} was trained on {theirs!r}, but DATA is at its default, {ours.value!r}. "
        "Set DATA to the one that you mean.",
    )


def check_start(start: StoredModel, network: str, run: Run, data: Data) -> None:
    """Refuse starting weights that were trained in another space, or on another path, than the run's."""
    assert start.card
    require(
        start.network == network,
        f"{start.path} holds a {start.network}, but this run's network is {network}. "
        f"Add --set Run.network=@{start.network}.",
    )
    shape = tuple(start.card["shape"])
    compared = slice(1 if NetworkOptions(find(network).cls).any_size else None)
    require(
        shape[compared] == data.shape[compared],
        f"{start.path} is a model of samples shaped {shape}, but DATA and the codec give {data.shape}. "
        "Set DATA, Shards.size or Data.codec to match, or start from other weights.",
    )
    require(
        not start.stated("sampling") or start.noise_scale == run.sampling.noise_scale_for(shape),
        f"{start.path} was trained with Sampling.noise_scale = {start.noise_scale}. Set that.",
    )
    if codec := start.stated("codec"):
        require(
            codec["component"] == spec_of(data.codec).name,
            f"{start.path} lives in the space of Data.codec = @{codec['component']}(). Set that.",
        )
    ours = spec_of(run.interpolant).to_json()
    theirs = start.stated("interpolant") or ours
    require(
        (theirs["component"], theirs["arguments"]) == (ours["component"], ours["arguments"]),
        f"{start.path} was trained on the interpolant {theirs['component']} {theirs['arguments'] or ''}, "
        f"but this run's is {ours['component']} {ours['arguments'] or ''}. "
        f"Add --set 'Run.interpolant=@{theirs['component']}()'{', with those values' if theirs['arguments'] else ''}.",
    )
    verify(start, ours["component"], "Name its path as Run.interpolant.")


def keep_inferred(config: Config, saved: Config) -> None:
    """Give a run that continues the values that its components inferred at its start, unless they are set.

    For a parameter that was added since, it keeps the earlier behaviour.
    """
    config.import_modules()
    for name in ({key.name for key in saved.bindings} | saved.references) & components().keys():
        for parameter, earlier in ComponentOptions(find(name).cls).added.items():
            if (key := Key("", name, parameter)) not in config.bindings:
                value = saved.resolve(saved.bindings[key]) if key in saved.bindings else earlier
                config.update([Binding(key, value, "the run's folder", included=True)])
    for key, binding in saved.bindings.items():
        component, own = components().get(key.name), config.bindings.get(key)
        inferred = component and key.parameter in ComponentOptions(component.cls).inferred
        if inferred and (own is None or config.resolve(own) is None):
            config.update([Binding(key, saved.resolve(binding), binding.origin, included=True)])


def record_inferred(config: Config, component: Any) -> None:
    """While `config` is applied: bind what a component has inferred, so that `config.gin` holds it."""
    spec = spec_of(component)
    for name in ComponentOptions(component).inferred:
        if spec.arguments[name] is None:
            config.add(Key("", spec.name, name), getattr(component, name), spec.name)


def _name(component: Any) -> str:
    return type(component).__name__
