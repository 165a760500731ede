"""Refuses combinations of components that would run but mean nothing."""

from typing import TYPE_CHECKING, Any

from cafm.config.config import Config
from cafm.config.syntax import Binding, Key
from cafm.core.contracts.training import DISCRIMINATOR, GENERATOR
from cafm.core.network import StagedNetwork
from cafm.core.registry import components, find, rebuild, spec_of
from cafm.data.locate import BUILT_IN
from cafm.models.files import Stored
from cafm.models.load import trained_interpolant
from cafm.models.probe import check_behaviour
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
        not experiment.data.info.buckets
        or all(getattr(n, "any_size", False) for _, n in experiment.networks),
        "DATA has images of several aspect ratios, but the network takes one size. Pack without --buckets.",
    )
    require(
        experiment.evaluation or not (run.evaluation and run.evaluation.every),
        "Evaluation.every needs something to score against. Set REFERENCE.",
    )
    _check_times(run)
    require(
        getattr(run.times, "steps", None) == 1
        or all(getattr(n, "timed", True) for _, n in experiment.networks),
        "A network with timed=False is not told the time, so it can only learn AFM's single jump. "
        "For several jumps, start from gin/sit_b2_afm_steps.gin.",
    )


def _check_times(run: Run) -> None:
    objective, times, sampler = _name(run.objective), _name(run.times), run.sampling.sampler
    pairs = run.draw_times(2, CPU)[1] is not None
    if not getattr(run.objective, "discrete", False):
        require(
            not pairs, f"{times} draws pairs of times for AFM, but {objective} needs one. Change Run.times."
        )
        require(
            not getattr(sampler, "discrete", False),
            f"{_name(sampler)} samples AFM models, not those of {objective}. Change Sampling.sampler.",
        )
        return
    require(
        pairs,
        f"{objective} needs pairs of times, unlike {times}. Use Run.times = @FixedSteps() or @AnyStep().",
    )
    require(
        getattr(sampler, "discrete", False),
        f"A model of {objective} must be told where each step ends. Use Sampling.sampler = @Jumps().",
    )
    trained, sampled = getattr(run.times, "steps", None), getattr(sampler, "steps", None)
    require(
        trained in (None, sampled), f"{times}.steps is {trained}, but {_name(sampler)}.steps is {sampled}."
    )


def check_default_data(config: Config, start: Stored) -> None:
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


def check_start(start: Stored, description: dict[str, Any], network: str, run: Run, data: Data) -> None:
    """Starting weights mean something only in the space, and on the path, that they were trained for."""
    require(
        description["component"] == network,
        f"{start.path} holds a {description['component']}, but this run's network is {network}. "
        f"Add --set Run.network=@{description['component']}.",
    )
    shape = tuple(start.card["shape"] if start.card else description["arguments"]["shape"])
    compared = slice(1 if getattr(find(network).cls, "any_size", False) else None)
    require(
        shape[compared] == data.shape[compared],
        f"{start.path} is a model of samples shaped {shape}, but DATA and the codec give {data.shape}. "
        "Set DATA, Shards.size or Data.codec to match, or start from other weights.",
    )
    trained = (
        rebuild(start.card["sampling"]).noise_scale_for(shape) if start.card else start.training.noise_scale
    )
    require(
        trained in (None, run.sampling.noise_scale_for(shape)),
        f"{start.path} was trained with Sampling.noise_scale = {trained}. Set that.",
    )
    if start.card:
        codec = start.card["codec"]["component"]
        require(
            codec == spec_of(data.codec).name,
            f"{start.path} lives in the space of Data.codec = @{codec}(). Set that.",
        )
    ours = spec_of(run.interpolant).to_json()
    theirs = trained_interpolant(start) or ours
    require(
        (theirs["component"], theirs["arguments"]) == (ours["component"], ours["arguments"]),
        f"{start.path} was trained on the interpolant {theirs['component']} {theirs['arguments'] or ''}, "
        f"but this run's is {ours['component']} {ours['arguments'] or ''}. "
        f"Add --set 'Run.interpolant=@{theirs['component']}()'{', with those values' if theirs['arguments'] else ''}.",
    )
    check_behaviour(start, ours["component"], "Name its path as Run.interpolant.")


def keep_inferred(config: Config, saved: Config) -> None:
    """Give a run that continues the values that its components inferred at its start, unless they are set."""
    for key, binding in saved.bindings.items():
        component, own = components().get(key.name), config.bindings.get(key)
        inferred = component and key.parameter in getattr(component.cls, "inferred", ())
        if inferred and (own is None or config.resolve(own) is None):
            config.update([Binding(key, saved.resolve(binding), binding.origin, included=True)])


def record_inferred(config: Config, component: Any) -> None:
    """While `config` is applied: bind what a component has inferred, so that `config.gin` holds it."""
    spec = spec_of(component)
    for name in getattr(component, "inferred", ()):
        if spec.arguments[name] is None:
            config.add(Key("", spec.name, name), getattr(component, name), spec.name)


def _name(component: Any) -> str:
    return type(component).__name__
