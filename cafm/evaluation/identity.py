"""Identifies by their content the things, beside a model's weights, that samples and scores depend on."""

import ast
import inspect
import json
import sys
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from cafm.core.contracts.options import CodecOptions, EncoderOptions
from cafm.core.registry import spec_of, written
from cafm.evaluation.cache import digest
from cafm.models.model import Model

DECODER_WEIGHTS = "decoder weights"


def protocol_of(model: Model) -> dict[str, Any]:
    """The model's protocol, with a digest of its decoder's weights, which outranks the decoder's name."""
    weights = CodecOptions(model.decoder).digest
    return model.protocol() | ({DECODER_WEIGHTS: weights[:12]} if weights else {})


def parts_of(model: Model) -> dict[str, str]:
    """A digest for each part that shapes the samples, other than the weights and the protocol."""
    decoder = _settings(model.decoder)
    if CodecOptions(model.decoder).digest:
        decoder = {name: value for name, value in decoder.items() if name != "model"}
    parts = {
        "interpolant": _settings(model.generator.interpolant),
        "codec": decoder,
        "conditioner": _settings(model.conditioner),
        "your components' code": code_of_model(model),
    }
    return {name: digest(json.dumps(value, sort_keys=True, default=written)) for name, value in parts.items()}


def model_digest(model: Model) -> str:
    """Of the weights and the network's settings, since no tensor tells its number of heads."""
    return _with_settings(model, _network_settings(model))


def has_digest(model: Model, stored: str) -> bool:
    """Whether `stored` is the model's digest, perhaps from before its network gained further parameters."""
    network = model.generator.network
    settings, parameters = _network_settings(model), inspect.signature(type(network)).parameters
    while _with_settings(model, settings) != stored:
        if not settings:
            return False
        name, value = settings.popitem()
        if value != parameters[name].default:
            return False
    return True


def code_of_model(model: Model) -> str:
    generator = model.generator
    return code_of(
        generator.network, generator.interpolant, model.decoder, model.conditioner, model.sampling.sampler
    )


def code_of(*components: Any) -> str:
    """A digest of the modules that define a user's components, and of those beside them that they import.

    Comments and formatting do not count. It is empty for cafm's components, an installed package's,
    and those of the running script, which is edited for many other reasons.
    """
    classes = {cls for component in _with_inner(components) for cls in type(component).__mro__}
    digests = sorted(set(filter(None, map(_code_of_class, classes))))
    return digest(*digests) if digests else ""


def _with_inner(values: Any) -> list[Any]:
    """The components among `values`, and those among their arguments."""
    found = []
    for value in values:
        if isinstance(value, list | tuple):
            found += _with_inner(value)
        elif hasattr(value, "_spec"):
            found += [value, *_with_inner(spec_of(value).arguments.values())]
    return found


@cache  # the code that runs stays the same, even if its file is edited meanwhile
def _code_of_class(cls: type) -> str:
    files = source_files(cls)
    return digest(*sorted(map(normalized_source, files))) if files else ""


def source_files(cls: type) -> set[Path]:
    """The user's file that defines a class, and the files beside it that it imports."""
    name, root = cls.__module__, _source(inspect.getmodule(cls))
    if name.partition(".")[0] in ("cafm", "__main__", *sys.stdlib_module_names):
        return set()
    if root is None or {"site-packages", "dist-packages"} & set(root.parts):
        return set()
    sources, pending = {root}, [sys.modules[name]]
    while pending:
        for value in list(vars(pending.pop()).values()):
            is_definition = inspect.ismodule(value) or inspect.isclass(value) or inspect.isroutine(value)
            module = inspect.getmodule(value) if is_definition else None
            source = _source(module)
            if module and source and source.parent == root.parent and source not in sources:
                sources.add(source)
                pending.append(module)
    return sources


def normalized_source(source: Path) -> str:
    """A Python file's code, without its comments and its formatting."""
    try:
        return ast.unparse(ast.parse(source.read_bytes()))
    except (SyntaxError, ValueError):  # it is being edited
        return repr(source.read_bytes())


def _source(module: ModuleType | None) -> Path | None:
    path = Path(getattr(module, "__file__", None) or "")
    return path.resolve() if path.suffix == ".py" and path.is_file() else None


def _settings(component: Any) -> dict[str, Any]:
    """Its signature, which knows a folder by its content, or else its arguments."""
    if signature := EncoderOptions(component).signature:
        arguments = signature()
    else:
        arguments = spec_of(component).to_json()["arguments"] if hasattr(component, "_spec") else {}
    return {"component": type(component).__name__, **arguments}


def _network_settings(model: Model) -> dict[str, Any] | None:
    spec = getattr(model.generator.network, "_spec", None)
    return spec and spec.to_json()["arguments"]


def _with_settings(model: Model, settings: dict[str, Any] | None) -> str:
    return digest(*model.generator.state_dict().values(), settings)
