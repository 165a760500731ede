"""Checks of the optional attributes that a component declares, and of families, which consist of them."""

import inspect
from pathlib import Path
from typing import Any, get_type_hints

from torch import Tensor, nn

from cafm.checks.expect import ContractError, expect
from cafm.core.contracts.family import Checkpoint, SamplingProtocol
from cafm.core.contracts.options import OPTIONS, ComponentOptions, FamilyOptions
from cafm.core.registry import components
from cafm.core.type_checks import conform, describe


def check_options(component: Any, kind: str) -> None:
    """Require every optional attribute to have its declared type, and to name real parameters."""
    options = OPTIONS.get(kind, ComponentOptions)
    for name, annotation in get_type_hints(options).items():
        value = getattr(options(component), name)
        if isinstance(value, nn.Module | Tensor):  # a layer that happens to have the name
            continue
        try:
            conform(list(value) if isinstance(value, range) else value, annotation)
        except TypeError:
            wanted = "a method" if "Callable" in str(annotation) else describe(annotation)
            raise ContractError(f"its attribute `{name}` must be {wanted}, not {value!r}.") from None
    parameters = inspect.signature(type(component)).parameters
    for name in get_type_hints(ComponentOptions):
        unknown = [listed for listed in getattr(options(component), name) if listed not in parameters]
        expect(not unknown, f"its attribute `{name}` lists {unknown}, which its constructor lacks.")


def check_family(family: Any) -> None:
    """Check that a family's attributes fit each other, and that it leaves other files alone."""
    options = FamilyOptions(family)
    network = getattr(family, "network", None)
    expect(network in components("network"), "`network` must name a registered network.")
    expect(options.read or options.describe or options.export, "it needs `read`, `describe` or `export`.")
    expect(bool(options.format) == bool(options.export), "`format` and `export` go together.")
    expect(bool(options.pipeline) == bool(options.describe), "`pipeline` and `describe` go together.")
    expect(
        all(isinstance(protocol, SamplingProtocol) for protocol in options.protocols.values()),
        "`protocols` must map names to SamplingProtocols.",
    )
    if options.read:
        foreign = Checkpoint(Path("foreign.pt"), nn.Linear(1, 1).state_dict())
        expect(options.read(foreign) is None, "`read` must return None for other families' files.")
