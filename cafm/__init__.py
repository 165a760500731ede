"""Continuous Adversarial Flow Models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cafm.utils.errors import UsageError

if TYPE_CHECKING:
    from cafm.checks import check
    from cafm.core.registry import make, register
    from cafm.losses import discriminator_loss, generator_loss, jvp_logits
    from cafm.models.load import load
    from cafm.studies.train import train

__version__ = "0.1.0"
__all__ = [
    "UsageError",
    "check",
    "discriminator_loss",
    "generator_loss",
    "jvp_logits",
    "load",
    "make",
    "register",
    "train",
]

# Imported on first use, so that `cafm --help` does not wait for torch.
_HOMES = {
    "check": "cafm.checks",
    "discriminator_loss": "cafm.losses",
    "generator_loss": "cafm.losses",
    "jvp_logits": "cafm.losses",
    "load": "cafm.models.load",
    "train": "cafm.studies.train",
    "make": "cafm.core.registry",
    "register": "cafm.core.registry",
}


def __getattr__(name: str) -> Any:
    if name in ("contracts", "evaluation", "network"):
        return import_module(f"cafm.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'cafm' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
