"""Finds the family that knows a file, a pipeline, an export format or a sampling protocol."""

from dataclasses import replace
from typing import Any

from cafm.core.contracts.family import Checkpoint, SamplingProtocol
from cafm.core.contracts.options import FamilyOptions
from cafm.core.registry import Component, components
from cafm.core.stored import StoredModel
from cafm.utils.errors import UsageError, require, suggest

OWN_FAMILY = "For a family of your own, add --import MODULE."

LORA = "lora"  # the export format of adapters, which belongs to no one family


def families() -> list[Component]:
    """List every family in the order of asking: a user's before cafm's, and a subclass before its base."""
    known = components("family").values()
    return sorted(known, key=lambda c: (c.cls.__module__.startswith("cafm."), -len(c.cls.__mro__), c.name))


def interpret(checkpoint: Checkpoint) -> StoredModel:
    """Read another project's file through the first family that knows it. Without one, it has no card."""
    path = checkpoint.path
    for component in families():
        family = component.build()
        try:
            model = read(checkpoint) if (read := FamilyOptions(family).read) else None
        except (KeyError, ValueError) as error:
            if component.cls.__module__.startswith("cafm."):
                raise UsageError(
                    f"{path} looks like a {family.network}, but is incomplete: {error}."
                ) from None
            raise UsageError(
                f"{component.name}.read raised {error!r} on {path}. If the file is another family's, `read` must "
                "return None. Otherwise the file lacks something, or `read` has a mistake."
            ) from error
        if model is not None:
            require(
                isinstance(model, StoredModel),
                f"{component.name}.read must return a StoredModel or None, not a {type(model).__name__}.",
            )
            return replace(model, files=(path,), family=family)
    return StoredModel(path, checkpoint.tensors, None, (path,))


def verify(model: StoredModel, interpolant: str, remedy: str, **network_arguments: Any) -> None:
    """Let a model's family test it on `interpolant`, if its file states no path."""
    if "interpolant" in model.assumed and (test := FamilyOptions(model.family).verify):
        test(model, interpolant, remedy, **network_arguments)


def pipeline_family(kind: str, location: object) -> Any:
    """Build the family that reads pipelines of the class `kind`."""
    known = {FamilyOptions(component.cls).pipeline: component for component in reversed(families())}
    listed = ", ".join(sorted(filter(None, known)))
    require(kind in known, f"{location} holds a {kind}. Of diffusers' pipelines, cafm reads: {listed}.")
    return known[kind].build()


def export_family(model: StoredModel, format: str, options: dict[str, Any]) -> Any:
    """Build the family that writes `model` in `format`. `options` go to its constructor."""
    exporters = [(name, family) for family in families() if (name := FamilyOptions(family.cls).format)]
    names = sorted({LORA, *(name for name, _ in exporters)})
    require(
        format in names,
        f"There is no format {format}.{suggest(format, names)} Formats: {', '.join(names)}. {OWN_FAMILY}",
    )
    for option in options:
        taking = [name for name, family in exporters if option in family.parameters]
        require(format in taking, f"--{option.replace('_', '-')} is for --format {' or '.join(taking)}.")
    fitting = {
        name: family for name, family in reversed(exporters) if family.build().network == model.network
    }
    if format in fitting:
        return fitting[format].build(**options)
    wanted = " or ".join(sorted({family.build().network for name, family in exporters if name == format}))
    hint = f"Use --format {' or '.join(fitting)}." if fitting else "No family exports it."
    raise UsageError(f"The network in {model.path} is {model.network or 'unknown'}, not {wanted}. {hint}")


def sampling_protocol(name: str) -> SamplingProtocol:
    """Return the protocol of that name, which is "default" or a family's."""
    known = {"default": SamplingProtocol()}
    for component in reversed(families()):
        known |= FamilyOptions(component.cls).protocols
    require(
        name in known, f"There is no protocol {name}.{suggest(name, known)} Protocols: {', '.join(known)}."
    )
    return known[name]
