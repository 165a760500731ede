"""Components by name. The machinery finds them only here, and gin files see them under the same names."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, is_dataclass
from functools import cache, cached_property
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from pkgutil import walk_packages
from typing import Any, TypeVar, get_type_hints

import gin

from cafm.core.contracts import KINDS, SUPPLIED
from cafm.core.contracts.options import ComponentOptions
from cafm.core.type_checks import conform, describe
from cafm.utils.errors import UsageError, require, suggest

Class = TypeVar("Class", bound=type)
SETTINGS = "settings"  # the kind of the machinery's own configurable classes, such as Run


@dataclass(frozen=True)
class Spec:
    """How a component was built, which is enough to build it again."""

    kind: str
    name: str
    module: str
    arguments: Mapping[str, Any]

    def to_json(self) -> dict[str, Any]:
        """Describe the component, and any among its arguments, as JSON values."""
        arguments = {name: _to_json(value) for name, value in self.arguments.items()}
        return {"component": self.name, "module": self.module, "arguments": arguments}


@dataclass(frozen=True)
class Component:
    """A registered class, with its kind and its name in gin files."""

    kind: str
    name: str
    cls: type

    @cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        """The named parameters. `**kwargs` is left out, because it would swallow misspelt bindings."""
        everything = inspect.signature(self.cls).parameters.values()
        return {p.name: p for p in everything if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}

    def build(self, **given: Any) -> Any:
        """Check the arguments against their annotations, and build an instance that remembers them."""
        if unknown := [name for name in given if name not in self.parameters]:
            raise UsageError(self.no_such_parameter(unknown[0]))
        arguments = {name: self._argument(name, given) for name in self.parameters}
        instance = self.cls(**arguments)
        stored = {name: value for name, value in arguments.items() if name in given or _is_plain(value)}
        vars(instance)["_spec"] = Spec(self.kind, self.name, self.cls.__module__, stored)
        return instance

    def no_such_parameter(self, name: str) -> str:
        """Return the message for a misspelt parameter."""
        hint = suggest(name, self.parameters) or f" It has: {', '.join(self.parameters) or 'none'}."
        return f"{self.name} has no parameter {name}.{hint}"

    @cached_property
    def _annotations(self) -> dict[str, Any]:
        try:
            return get_type_hints(self.cls.__init__)  # type: ignore[misc]
        except NameError:  # names imported under TYPE_CHECKING
            return {}

    def _argument(self, name: str, given: Mapping[str, Any]) -> Any:
        default = self.parameters[name].default
        if name not in given or given[name] is default:
            message = f"{self.name}.{name} must be set."
            if name in SUPPLIED.get(self.kind, ()):
                message += f" In gin, write @{self.name} without parentheses, and the run sets it."
            require(default is not inspect.Parameter.empty, message)
            return default
        value, annotation = given[name], self._annotations.get(name, Any)
        try:
            return conform(value, annotation)
        except TypeError:
            wanted, found = describe(annotation), _as_in_gin(value)
            hint = _how_to_make(value) if "@Name()" in wanted else ""
            raise UsageError(f"{self.name}.{name} must be {wanted}, not {found}.{hint}") from None


_COMPONENTS: dict[str, Component] = {}


def register(kind: str, name: str | None = None) -> Callable[[Class], Class]:
    """Return a class decorator that makes a component available to gin files and to `cafm.make`.

        @cafm.register("curve")
        class Halving:
            def __call__(self, step): return 0.5 ** (step // 1000)

    kind: the contract that the class fulfils, such as "network" or "regularizer". `cafm list` shows all kinds.
    name: its name in gin files; by default that of the class.

    The constructor's parameters become gin bindings, and are checked against their annotations.
    Raises `UsageError` if the class lacks a method of its contract, or if another file has taken the name.
    """
    require(isinstance(kind, str), 'register needs a kind, as in @cafm.register("contrastive").')
    kind = canonical_kind(kind)

    def decorate(cls: Class) -> Class:
        require(inspect.isclass(cls), f"{cls.__name__} must be a class to be registered.")
        missing = [method for method in _methods(KINDS[kind]) if not _defines(cls, method)]
        require(not missing, f"{cls.__name__} is no {kind}: it lacks {' and '.join(missing)}.")
        if not cls.__module__.startswith("cafm."):
            _import_builtins()  # so that a clash of names is reported at the user's class
        _add(Component(kind, name or cls.__name__, cls))
        return cls

    return decorate


def settings(cls: Class) -> Class:
    """Make one of the machinery's own classes configurable from gin."""
    _add(Component(SETTINGS, cls.__name__, cls))
    return cls


def make(name: str, /, **arguments: Any) -> Any:
    """Build a registered component, for example `cafm.make("Heun", steps=50)`.

    `arguments` go to the constructor, and gin bindings play no part. The instance remembers its arguments,
    so a model file can store it. Raises `UsageError` for an unknown name or parameter, or a value of a wrong type.
    """
    return find(name).build(**arguments)


def find(name: str) -> Component:
    """Return the registered component of that name."""
    known = components()
    require(name in known, f"There is no component named {name}.{suggest(name, known)}")
    return known[name]


def components(kind: str | None = None) -> dict[str, Component]:
    """Return the registered components by name: all of them, or those of one kind."""
    _import_builtins()
    return {name: found for name, found in _COMPONENTS.items() if kind in (None, found.kind)}


def options_of(name: str) -> ComponentOptions:
    """Return the optional attributes of a registered class, or the defaults for any other name."""
    component = components().get(name)
    return ComponentOptions(component.cls if component else None)


def canonical_kind(kind: str, names: Collection[str] = ()) -> str:
    """Return a kind as KINDS spells it. `names` are components to suggest, where one would have done too."""
    kind, what = kind.replace(" ", "_").replace("-", "_"), "kind or component" if names else "kind"
    hint = suggest(kind, [*names, *KINDS])
    require(kind in KINDS, f"There is no {what} {kind}.{hint} Kinds: {', '.join(KINDS)}.")
    return kind


def component_of(factory: Callable[..., Any]) -> Component:
    """Return the component behind a gin reference written without parentheses."""
    found = getattr(factory, "component", None)
    if not isinstance(found, Component):
        raise UsageError(f"{factory.__name__} must be registered with @cafm.register to be used here.")
    return found


def supply(factory: Callable[..., Any], **offered: Any) -> Any:
    """Call a gin reference, or a class, with those of the offered arguments that it names."""
    wanted = inspect.signature(factory).parameters
    return factory(**{name: value for name, value in offered.items() if name in wanted})


def spec_of(instance: Any) -> Spec:
    """Return the name and the arguments that a component was built with."""
    require(hasattr(instance, "_spec"), f"{type(instance).__name__} was not built by gin or by cafm.make.")
    return instance._spec


def spec_for(name: str, /, **arguments: Any) -> dict[str, Any]:
    """Describe a component as `Spec.to_json` would, without building it."""
    component = find(name)
    return Spec(component.kind, name, component.cls.__module__, arguments).to_json()


def written(component: Any) -> str:
    """Write a component with all its arguments, as in `Heun(steps=50, shift=1)`."""
    if not hasattr(component, "_spec"):
        return repr(component) if is_dataclass(component) else type(component).__name__
    arguments = (
        f"{name}={written(value) if hasattr(value, '_spec') else repr(value).removesuffix('.0')}"
        for name, value in component._spec.arguments.items()
    )
    return f"{component._spec.name}({', '.join(arguments)})"


def rebuild(stored: Any, **changes: Any) -> Any:
    """Build a component from the result of `Spec.to_json`, with `changes` to its arguments."""
    if isinstance(stored, list):
        return [rebuild(item) for item in stored]
    if not (isinstance(stored, dict) and "component" in stored):
        return stored
    arguments = {name: rebuild(value) for name, value in stored["arguments"].items()}
    return find_stored(stored).build(**{**arguments, **changes})


def find_stored(stored: Mapping[str, Any]) -> Component:
    """Return the component that a file names. Its module is never imported, since files must not run code."""
    name, module = stored["component"], stored["module"]
    remedy = f"Import {module} first (on the command line: --import {module})."
    require(name in components(), f"The component {name} is not registered. {remedy}")
    return find(name)


def _add(component: Component) -> None:
    """Enter a component in the registry, and give gin a function that builds it."""
    earlier = _COMPONENTS.get(component.name)
    if earlier and _source(earlier.cls) != _source(component.cls):
        raise UsageError(
            f"{component.cls.__module__} registers {component.name}, but so does {earlier.cls.__module__}. "
            "Rename the class, or pass register(KIND, name=...)."
        )
    _COMPONENTS[component.name] = component

    def factory(**arguments: Any) -> Any:
        return component.build(**arguments)

    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in component.parameters.values()]
    vars(factory).update(component=component, __signature__=inspect.Signature(parameters))
    factory.__name__ = component.name
    with gin.config.interactive_mode():  # a notebook cell may run twice
        gin.register(component.name, module="cafm")(factory)


def _source(cls: type) -> Path:
    """Return the file that defines a class. One file may be imported under two names, and a notebook has none."""
    return Path(getattr(inspect.getmodule(cls), "__file__", cls.__module__)).resolve()


@cache
def _import_builtins() -> None:
    require(
        find_spec("cafm.components"),
        "This copy of cafm has no components, because it was cloned without symbolic links. "
        "Clone it again with `git clone -c core.symlinks=true`.",
    )
    package = import_module("cafm.components")
    for module in walk_packages(package.__path__, f"{package.__name__}."):
        import_module(module.name)
    for machinery in ("cafm.training.data", "cafm.training.settings", "cafm.studies.settings"):
        import_module(machinery)


def _methods(contract: type) -> list[str]:
    functions = (name for name, member in vars(contract).items() if inspect.isfunction(member))
    return [name for name in functions if name == "__call__" or not name.startswith("_")]


def _defines(cls: type, method: str) -> bool:
    return any(inspect.isroutine(vars(base).get(method)) for base in cls.__mro__)


def _is_plain(value: Any) -> bool:
    """Whether a default can be stored as JSON. Others, such as a class, need not be stored."""
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, bool | int | float | str | None)


def _to_json(value: Any) -> Any:
    if hasattr(value, "_spec"):
        return value._spec.to_json()
    return [_to_json(item) for item in value] if isinstance(value, list | tuple) else value


def _how_to_make(value: Any) -> str:
    """Return advice for someone who gave a component's name in place of the component."""
    if isinstance(value, list | tuple):
        return next(filter(None, map(_how_to_make, value)), "")
    if not isinstance(value, str):
        return ""
    name = value if value in components() else "Name"
    return f' Write @{name}() in gin, and cafm.make("{name}") in Python.'


def _as_in_gin(value: Any) -> str:
    """Write a value as a gin file would, for a message."""
    if hasattr(value, "_spec"):
        return f"@{value._spec.name}(), a {value._spec.kind}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_as_in_gin, value))}]"
    return f"@{value.component.name}" if hasattr(value, "component") else repr(value)
