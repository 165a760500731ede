"""The settings that a run takes from its INIT or, when it resumes, from its own `config.gin`.

All but `keep_inferred` are called while the configuration is applied.
"""

from typing import Any

from cafm.config.config import Config
from cafm.config.syntax import Binding, Key
from cafm.core.contracts import SUPPLIED
from cafm.core.contracts.options import ComponentOptions, NetworkOptions
from cafm.core.contracts.training import DISCRIMINATOR, GENERATOR
from cafm.core.registry import component_of, options_of, spec_of
from cafm.core.stored import StoredModel
from cafm.data.locate import BUILT_IN
from cafm.models.families import verify
from cafm.training.data import Data
from cafm.training.folder import read_config
from cafm.training.settings import Run
from cafm.utils.errors import UsageError, require


def keep_inferred(config: Config, saved: Config) -> None:
    """Give a run that continues the values that its components inferred at its start, unless they are set.

    A parameter that a component has gained since gets the value that keeps the earlier behaviour.
    """
    config.import_modules()
    for name in {key.name for key in saved.bindings} | saved.references:
        for parameter, earlier in options_of(name).added.items():
            if (key := Key("", name, parameter)) not in config.bindings:
                value = saved.get(key) if key in saved.bindings else earlier
                config.update([Binding(key, value, "the run's folder", included=True)])
    for key, binding in saved.bindings.items():
        if key.parameter in options_of(key.name).inferred and config.get(key) is None:
            config.update([Binding(key, saved.get(key), binding.origin, included=True)])


def record_inferred(config: Config, component: Any) -> None:
    """Bind what a component has inferred, so that `config.gin` holds it."""
    spec = spec_of(component)
    for name in ComponentOptions(component).inferred:
        if spec.arguments[name] is None:
            config.add(Key("", spec.name, name), getattr(component, name), spec.name)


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
        plain = {key: value for key, value in own.items() if not isinstance(value, dict)}
        config.adopt(name, plain, GENERATOR, str(start.path))
    if Key(DISCRIMINATOR, name, "size") in config.bindings:  # which G's explicit dimensions would outrank
        for parameter in NetworkOptions(component_of(run.network).cls).set_by_size:
            if (key := Key(DISCRIMINATOR, name, parameter)) not in config.bindings:
                config.add(key, None, str(run.init))


def check_default_data(config: Config, start: StoredModel) -> None:
    """Refuse to post-train on the built-in data a model that was trained on other data, if DATA was forgotten."""
    ours = config.macros.get("DATA")
    if ours and ours.included and str(ours.value) in BUILT_IN and (earlier := read_config(start.path.parent)):
        theirs = earlier.macros.get("DATA", ours).value
        require(
            theirs == ours.value,
            f"{start.path.parent} was trained on {theirs!r}, but DATA is at its default, {ours.value!r}. "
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
        "Set DATA, Shards.size or Data.codec to match, or start from other weights.",
    )
    if start.stated("sampling") and start.noise_scale != run.sampling.noise_scale_for(shape):
        raise UsageError(
            f"{start.path} was trained with Sampling.noise_scale = {start.noise_scale}. Set that."
        )
    if (codec := start.stated("codec")) and codec["component"] != spec_of(data.codec).name:
        raise UsageError(
            f"{start.path} lives in the space of Data.codec = @{codec['component']}(). Set that."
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
