"""The settings that a run takes from its INIT or, when it resumes, from its own `config.gin`.

All but `keep_inferred` are called while the configuration is applied.
"""

from pathlib import Path
from typing import Any

from cafm.config.config import Config
from cafm.config.syntax import Binding, Key, Macro, Reference, as_lists
from cafm.core.contracts import SUPPLIED
from cafm.core.contracts.options import ComponentOptions, ConditionerOptions, NetworkOptions, SamplerOptions
from cafm.core.contracts.training import DISCRIMINATOR, GENERATOR
from cafm.core.registry import component_of, find, find_stored, options_of, spec_for, spec_of
from cafm.core.stored import StoredModel
from cafm.data.locate import BUILT_IN
from cafm.models.families import verify
from cafm.training.data import Data
from cafm.training.settings import Run
from cafm.utils.errors import UsageError, require

# The settings that may be bound to %INIT, with the entries of the card that they stand for.
PARTS = {
    Key("", "Run", "network"): "network",
    Key("", "Run", "interpolant"): "interpolant",
    Key("", "Run", "sampling"): "sampling",
    Key("", "Data", "codec"): "codec",
    Key("", "Data", "conditioner"): "conditioner",
}
TIMES, CAPTIONS = Key("", "Run", "times"), Key("", "Shards", "captions")


def keep_inferred(config: Config, saved: Config) -> None:
    """Give a run that continues the values that its components inferred at its start, unless they are set.

    A parameter that a component has gained since gets the value that keeps the earlier behaviour.
    """
    config.import_modules()
    for name in {key.name for key in saved.bindings} | saved.references:
        for parameter, earlier in options_of(name).added.items():
            key = Key("", name, parameter)
            # A subclass inherits `added`, but may have another constructor.
            if key not in config.bindings and parameter in find(name).parameters:
                value = saved.get(key) if key in saved.bindings else earlier
                config.update([Binding(key, value, "the run's folder", included=True)])
    for key, binding in saved.bindings.items():
        if (
            key.parameter in options_of(key.name).inferred
            and config.get(key) is None
            and not _is_inferred_anew(key)
        ):
            config.update([Binding(key, saved.get(key), binding.origin, included=True)])


def _is_inferred_anew(key: Key) -> bool:
    options = options_of(key.name)
    return key.parameter in options.inferred and key.parameter in options.adjustable


def record_inferred(config: Config, component: Any) -> None:
    """Bind what a component has inferred, so that `config.gin` holds it."""
    spec = spec_of(component)
    for name in ComponentOptions(component).inferred:
        given, found = spec.arguments[name], getattr(component, name)
        if given is None or as_lists(given) != as_lists(found):
            config.add(Key("", spec.name, name), found, spec.name)


def inherit_parts(config: Config, start: StoredModel | None, resumed: Config | None) -> None:
    """Replace each binding like `Run.network = %INIT` with that part of INIT, and bind the part's settings."""
    asking = [key for key in (*PARTS, TIMES, CAPTIONS) if _asks_init(config, key)]
    if not asking:
        return
    if resumed:
        for key in asking:
            _bind_saved(config, key, resumed)
        return
    if start is None:
        config.require_complete()
        raise UsageError(f"{config.bindings[asking[0]].origin}: {asking[0]} follows INIT. Set INIT.")
    if not (card := start.card):
        raise UsageError(
            f"{start.path} does not say what model it holds, and no family in `cafm list family` knows it. "
            "Import your own family in the gin file, or start from a gin file that names the network."
        )
    for key in asking:
        if key in PARTS:
            _bind_stored(config, key, card[PARTS[key]], str(start.path))
        elif key == CAPTIONS:
            takes_prompts = ConditionerOptions(find_stored(card["conditioner"]).cls).takes_prompts
            config.add(key, bool(takes_prompts), str(start.path))


def inherit_times(config: Config, start: StoredModel | None, shape: tuple[int, ...]) -> None:
    """Replace `Run.times = %INIT` with the shift that INIT's sampler has for samples of `shape`."""
    if start and _asks_init(config, TIMES):
        sampler = SamplerOptions(start.build("sampling").sampler)
        shift = sampler.shift_at(shape) if sampler.shift_at else sampler.shift
        _bind_stored(config, TIMES, spec_for("Shifted", shift=round(shift, 6)), str(start.path))


def _asks_init(config: Config, key: Key) -> bool:
    return key in config.bindings and config.bindings[key].value == Macro("INIT")


def _bind_stored(config: Config, key: Key, value: Any, origin: str) -> None:
    """Bind a value of a card. For a component, also bind those of its arguments that are still free."""
    if not _is_component(value):
        config.add(key, value, origin)
        return
    component = find_stored(value)
    config.add(key, Reference("", component.name, called=component.kind not in SUPPLIED), origin)
    from_data = set(SUPPLIED.get(component.kind, ()))
    if (options := ComponentOptions(component.cls)).inherited:
        from_data |= set(options.inferred) - set(options.inherited)
    for parameter, argument in value["arguments"].items():
        if (
            parameter not in from_data
            and (inner := Key("", component.name, parameter)) not in config.bindings
        ):
            _bind_stored(config, inner, argument, origin)


def _bind_saved(config: Config, key: Key, saved: Config) -> None:
    """Do the same from the configuration of the run that continues."""
    value = saved.get(key)
    config.add(key, value, "this run's folder")
    for inner in saved.bindings:
        is_own = isinstance(value, Reference) and inner[:2] == ("", value.name)
        if is_own and inner not in config.bindings and not _is_inferred_anew(inner):
            _bind_saved(config, inner, saved)


def _is_component(value: Any) -> bool:
    return isinstance(value, dict) and "component" in value


def inherit_encoders(config: Config, start: StoredModel | None, resumed: Config | None, init: str) -> None:
    """Bind the settings that the codec and the conditioner call `inherited`.

    They name the autoencoder and the text encoder, whose folders may move, so the user's own values win.
    """
    offered = {key: resumed.get(key) for key in resumed.bindings if not key.scope} if resumed else {}
    for part in ("codec", "conditioner"):
        if start and (spec := start.stated(part)):
            offered |= {Key("", spec["component"], name): value for name, value in spec["arguments"].items()}
    for key, value in offered.items():
        if key.parameter in options_of(key.name).inherited and not config.is_explicit(key):
            config.adopt(key.name, {key.parameter: value}, GENERATOR, init)


def inherit_network(config: Config, start: StoredModel | None, resumed: Config | None, run: Run) -> None:
    """Bind the network's size and settings."""
    name = component_of(run.network).name
    if resumed:
        saved = {key.parameter: resumed.get(key) for key in resumed.bindings if key[:2] == ("", name)}
        config.adopt(name, saved, GENERATOR, "this run's folder")
    elif start and start.card:
        own = {key: value for key, value in start.arguments.items() if key not in SUPPLIED["network"]}
        plain = {key: value for key, value in own.items() if not _is_component(value)}
        config.adopt(name, plain, GENERATOR, str(start.path))
    if Key(DISCRIMINATOR, name, "size") in config.bindings:  # which G's explicit dimensions would outrank
        for parameter in NetworkOptions(component_of(run.network).cls).set_by_size:
            if (key := Key(DISCRIMINATOR, name, parameter)) not in config.bindings:
                config.add(key, None, str(run.init))


def has_default_data(config: Config) -> bool:
    """Say whether DATA is the built-in data only because an included file has it so."""
    data = config.macros.get("DATA")
    return bool(data and data.included and str(data.value) in BUILT_IN)


def require_same_data(config: Config, earlier: Config | None, origin: str | Path) -> None:
    """Refuse a DATA that was left at its default, if `origin` had another in its `earlier` configuration."""
    ours = config.macros["DATA"]
    theirs = earlier.macros.get("DATA", ours) if earlier else ours
    require(
        theirs.value == ours.value,
        f"{origin} was trained on {theirs.value!r}, but DATA is at its default, {ours.value!r}. "
        "Set DATA to the one that you mean.",
    )


def check_start(start: StoredModel, run: Run, data: Data) -> None:
    """Refuse starting weights of another network, or that were trained in another space or on another path."""
    if not start.card:  # a bare state dict is checked only against the network's tensors
        return
    start.require_generator()
    network, shape = component_of(run.network), tuple(start.card["shape"])
    require(
        start.network == network.name,
        f"{start.path} holds a {start.network}, but this run's network is {network.name}. "
        f"Add --set Run.network=@{start.network}.",
    )
    require(
        shape == data.shape or (NetworkOptions(network.cls).any_size and shape[0] == data.shape[0]),
        f"{start.path} is a model of samples shaped {shape}, but DATA and the codec give {data.shape}. "
        "Set DATA, Shards.size, Shards.channels or Data.codec to match, or start from other weights.",
    )
    if start.stated("sampling") and start.noise_scale != run.sampling.noise_scale_for(shape):
        raise UsageError(
            f"{start.path} was trained with Sampling.noise_scale = {start.noise_scale}. Set that."
        )
    if (codec := start.stated("codec")) and codec["component"] != spec_of(data.codec).name:
        raise UsageError(
            f"{start.path} lives in the space of Data.codec = @{codec['component']}(). Set that."
        )
    conditioner = start.stated("conditioner")
    if conditioner and conditioner["component"] == spec_of(data.conditioner).name:
        needed = list(conditioner["arguments"].get("fields") or ())
        require(
            set(needed) <= set(data.info.fields),
            f'{start.path} is given fields that this run does not read. Add --set "Shards.fields={needed}".',
        )
    ours = spec_of(run.interpolant).to_json()
    theirs = start.stated("interpolant") or ours
    values = ", with those values" if theirs["arguments"] else ""
    require(
        (theirs["component"], theirs["arguments"]) == (ours["component"], ours["arguments"]),
        f"{start.path} was trained on the interpolant {theirs['component']} {theirs['arguments'] or ''}, "
        f"but this run's is {ours['component']} {ours['arguments'] or ''}. "
        f"Add --set 'Run.interpolant=@{theirs['component']}()'{values}.",
    )
    verify(start, ours["component"], "Name its path as Run.interpolant.")
