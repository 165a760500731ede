"""`cafm.check`: tests a component against the contract of its kind."""

import inspect
from collections.abc import Callable
from typing import Any

from cafm.checks import flow, options, pipeline, training
from cafm.checks.expect import Breach
from cafm.core.contracts import SUPPLIED
from cafm.core.registry import Component, components, find
from cafm.utils.errors import UsageError, require
from cafm.utils.precision import CPU
from cafm.utils.randomness import seeded

CHECKS: dict[str, Callable[..., None]] = {
    **flow.CHECKS,
    **training.CHECKS,
    **pipeline.CHECKS,
    **options.CHECKS,
}


def check(component: Any, /, **arguments: Any) -> None:
    """Raise a `UsageError` that says how `component` breaks its contract, if it does.

    `component` is an instance, a registered class or its name; `arguments` go to the constructor.
    A network instance that cafm did not build needs `shape`, and `classes` if it has any.
    """
    registered = _registration(component)
    require(registered.kind in CHECKS, f"{registered.name} holds settings, and has no contract to check.")
    is_instance = not (isinstance(component, str) or inspect.isclass(component))
    try:
        with seeded(CPU, "check"):
            if registered.kind in SUPPLIED:  # the check stands in for the run
                CHECKS[registered.kind](component if is_instance else registered, **arguments)
            else:
                instance = component if is_instance else registered.build(**arguments)
                CHECKS[registered.kind](instance)
                options.check_options(instance, registered.kind)
    except UsageError:
        raise
    except Exception as error:
        cause = str(error) if isinstance(error, Breach) else f"it raised {type(error).__name__}: {error}"
        kind = registered.kind.replace("_", " ")
        raise UsageError(f"{registered.name} breaks the contract of its kind, {kind}: {cause}") from error


def _registration(component: Any) -> Component:
    if isinstance(component, str):
        return find(component)
    cls = component if inspect.isclass(component) else type(component)
    for registered in components().values():
        if registered.cls is cls:
            return registered
    raise UsageError(f'{cls.__name__} is not registered. Decorate it with @cafm.register("KIND").')
