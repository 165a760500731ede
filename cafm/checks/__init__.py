"""`cafm.check`: tests a component against the contract of its kind."""

import inspect
from collections.abc import Callable
from typing import Any

from cafm.checks import flow, options, pipeline, training
from cafm.checks.expect import ContractError
from cafm.core.contracts import SUPPLIED
from cafm.core.registry import Component, components, find
from cafm.utils.errors import UsageError, require
from cafm.utils.precision import CPU
from cafm.utils.randomness import seeded

CHECKS: dict[str, Callable[..., None]] = {
    "interpolant": flow.check_interpolant,
    "time_sampler": flow.check_time_sampler,
    "network": flow.check_network,
    "sampler": flow.check_sampler,
    "objective": training.check_objective,
    "formulation": training.check_formulation,
    "contrastive": training.check_contrastive,
    "regularizer": training.check_regularizer,
    "schedule": training.check_schedule,
    "curve": training.check_curve,
    "optimizer": training.check_optimizer,
    "source": pipeline.check_source,
    "codec": pipeline.check_codec,
    "conditioner": pipeline.check_conditioner,
    "extractor": pipeline.check_extractor,
    "metric": pipeline.check_metric,
    "family": options.check_family,
}


def check(component: Any, /, **arguments: Any) -> None:
    """Test a component against the contract of its kind, on small inputs on the CPU.

    It tests shapes, finiteness, repeatability and optional attributes. It also compares the derivatives of
    an interpolant or a discriminator with finite differences.

    component: a registered class, its name, or an instance of it.
    arguments: go to the constructor. For a network, `shape` (of one sample) and `classes` also describe the
        test's inputs. They default to (3, 32, 32) and 2, but an instance that cafm did not build needs `shape`.

    Returns None if all is well, and otherwise raises a `UsageError` that says what is wrong.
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
        cause = error if isinstance(error, ContractError) else f"it raised {type(error).__name__}: {error}"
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
