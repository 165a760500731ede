"""Continuous Adversarial Flow Models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cafm.errors import UsageError

if TYPE_CHECKING:
    from cafm.registry import make, register

__all__ = ["UsageError", "make", "register"]

# Imported on first use, so that `cafm --help` does not wait for torch.
_HOMES = {
    "make": "cafm.registry",
    "register": "cafm.registry",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'cafm' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
