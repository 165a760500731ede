"""Identifies a model by its content, so that stored samples and scores can be matched to it."""

import ast
import inspect
import json
import sys
from collections.abc import Collection, Iterable, Mapping
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any

from cafm.core.contracts.options import CodecOptions, EncoderOptions
from cafm.core.registry import spec_of, written
from cafm.evaluation.cache import digest
from cafm.models.files import card_of
from cafm.models.model import Model

DECODER_WEIGHTS = "decoder weights"


def protocol_of(model: Model) -> dict[str, Any]:
    """Return the model's sampling protocol, with a digest of its decoder's weights if it has any."""
    weights = CodecOptions(model.decoder).digest
    return model.protocol() | ({DECODER_WEIGHTS: weights[:12]} if weights else {})


def differing(rows: Mapping[str, Mapping[str, Any]], ignored: Collection[str]) -> dict[str, dict[str, Any]]:
    """Find the settings in which rows differ, each with its value by row. Only rows that have one count.

    A decoder may lie in several places, so it is compared by its weights if all rows record them.
    """
    found: dict[str, dict[str, Any]] = {}
    for row, settings in rows.items():
        for key, value in settings.items():
            found.setdefault(key, {})[row] = value
    if DECODER_WEIGHTS in found and found[DECODER_WEIGHTS].keys() == found.get("decoder", {}).keys():
        weights = found.pop(DECODER_WEIGHTS)
        if len(set(weights.values())) == 1:
            del found["decoder"]
        else:
            found["decoder"] = {row: f"{name} {weights[row]}" for row, name in found["decoder"].items()}
    return {
        key: values
        for key, values in found.items()
        if key not in ignored and any(value != next(iter(values.values())) for value in values.values())
    }


def identity_of(model: Model) -> list[Any]:
    """List all that identifies a model apart from its sampling, as arguments for `digest`.

    The card only names local folders and the user's components. Both may change, so their content is added.
    """
    identity: list[Any] = [model_digest(model), card_of(model) | {"sampling": None}]
    for part in map(EncoderOptions, (model.decoder, model.conditioner)):
        if part.signature and part.weights_name and Path(part.weights_name).expanduser().is_dir():
            identity.append(part.signature())
    return [*identity, code] if (code := code_of_model(model)) else identity


def parts_of(model: Model) -> dict[str, str]:
    """Compute a digest of each part that shapes the samples, other than the weights and the protocol."""
    decoder = _settings(model.decoder)
    if CodecOptions(model.decoder).digest:
        decoder.pop("model", None)  # where its weights lie; the protocol has their digest
    parts = {
        "interpolant": _settings(model.generator.interpolant),
        "codec": decoder,
        "conditioner": _settings(model.conditioner),
        "your components' code": code_of_model(model),
    }
    return {name: digest(json.dumps(value, sort_keys=True, default=written)) for name, value in parts.items()}


def model_digest(model: Model) -> str:
    """Compute a digest of the weights and the network's arguments. No tensor tells the number of heads."""
    return digest(*model.generator.state_dict().values(), _arguments(model.generator.network))


def has_digest(model: Model, stored: str) -> bool:
    """Tell whether `stored` is the model's digest, perhaps from before its network gained new parameters."""
    network, weights = model.generator.network, model.generator.state_dict().values()
    arguments, parameters = _arguments(network), inspect.signature(type(network)).parameters
    while digest(*weights, arguments) != stored:
        if not arguments:
            return False
        name, value = arguments.popitem()  # new parameters come last, and must be at their defaults
        if value != parameters[name].default:
            return False
    return True


def code_of_model(model: Model) -> str:
    """Compute `code_of` for all the components that shape a model's samples."""
    network, interpolant = model.generator.network, model.generator.interpolant
    return code_of(network, interpolant, model.decoder, model.conditioner, model.sampling.sampler)


def code_of(*components: Any) -> str:
    """Compute a digest of the modules that define a user's components, and of the local ones they import.

    Comments and formatting do not count. It is empty for cafm's components, an installed package's,
    and those of the running script, which is edited for many other reasons.
    """
    classes = {cls for component in _with_nested(components) for cls in type(component).__mro__}
    digests = sorted(set(filter(None, map(_code_of_class, classes))))
    return digest(*digests) if digests else ""


def source_files(cls: type) -> set[Path]:
    """Find the user's file that defines a class, and the files of the same project that it imports."""
    name, root = cls.__module__, _source(inspect.getmodule(cls))
    if name.partition(".")[0] in ("cafm", "__main__", *sys.stdlib_module_names):
        return set()
    if root is None or {"site-packages", "dist-packages"} & set(root.parts):
        return set()
    depth = name.count(".") + (root.name == "__init__.py")
    top = root.parents[min(depth, len(root.parents) - 1)]  # the folder that it was imported from
    sources, pending = {root}, [sys.modules[name]]
    while pending:
        for module in _imported_by(pending.pop()):
            source = _source(module)
            if (
                source
                and source not in sources
                and (source.parent == root.parent or _is_below(top, source, module.__name__))
            ):
                sources.add(source)
                pending.append(module)
    return sources


def _imported_by(module: ModuleType) -> list[ModuleType]:
    """List the modules that a module imports as it loads. Those imported inside functions may not be loaded yet."""
    names: list[str] = []
    pending: list[ast.AST] = [ast.parse(Path(str(module.__file__)).read_bytes())]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and (module.__package__ or not node.level):
            base = resolve_name("." * node.level + (node.module or ""), module.__package__)
            names += [base, *(f"{base}.{alias.name}" for alias in node.names)]
        elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            pending += ast.iter_child_nodes(node)
    return [sys.modules[name] for name in names if name in sys.modules and name.partition(".")[0] != "cafm"]


def _is_below(top: Path, source: Path, name: str) -> bool:
    """Whether the module `name` was imported from the folder `top`, and not from an environment inside it."""
    path = top.joinpath(*name.split("."))
    return source in (path.with_suffix(".py"), path / "__init__.py")


def normalized_source(source: Path) -> str:
    """Read a Python file's code, without its comments and its formatting."""
    try:
        return ast.unparse(ast.parse(source.read_bytes()))
    except (SyntaxError, ValueError):  # it is being edited
        return repr(source.read_bytes())


def _with_nested(values: Iterable[Any]) -> list[Any]:
    """The components among `values`, and those among their arguments."""
    found = []
    for value in values:
        if isinstance(value, list | tuple):
            found += _with_nested(value)
        elif hasattr(value, "_spec"):
            found += [value, *_with_nested(spec_of(value).arguments.values())]
    return found


@cache  # the code that runs stays the same, even if its file is edited meanwhile
def _code_of_class(cls: type) -> str:
    files = source_files(cls)
    return digest(*sorted(map(normalized_source, files))) if files else ""


def _source(module: ModuleType | None) -> Path | None:
    path = Path(getattr(module, "__file__", None) or "")
    return path.resolve() if path.suffix == ".py" and path.is_file() else None


def _settings(component: Any) -> dict[str, Any]:
    """Its signature, which identifies a folder by its content, or else its arguments."""
    signature = EncoderOptions(component).signature
    arguments = signature() if signature else _arguments(component) or {}
    return {"component": type(component).__name__, **arguments}


def _arguments(component: Any) -> dict[str, Any] | None:
    """None for a component that the registry did not build."""
    return spec_of(component).to_json()["arguments"] if hasattr(component, "_spec") else None
