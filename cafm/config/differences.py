"""Compares the configuration that a run began with and the one that is asked for now."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from cafm.config.config import Config
from cafm.config.syntax import Key, as_lists, unsigned
from cafm.config.usage import DEFAULT
from cafm.core.registry import options_of


def differences(saved: Config, current: Config, ignored: Iterable[Key] = ()) -> list[str]:
    """Describe each setting that makes two effective configurations different runs. STEPS does not count."""
    old, new = _settings(saved), _settings(current)
    # A saved configuration lists every parameter, so it lacks only those that a component has gained since.
    for key in new.keys() - old.keys():
        added = options_of(key.name).added
        if key.parameter in added and not key.scope:
            old[key] = _comparable(added[key.parameter])
        elif current.bindings[key].origin == DEFAULT:
            old[key] = new[key]
    changed = (key for key in sorted({*old, *new} - set(ignored)) if old.get(key) != new.get(key))
    return [f"{key} was {old.get(key, 'not set')} and is now {new.get(key, 'not set')}" for key in changed]


def _settings(config: Config) -> dict[Key, str]:
    """Return the values that must stay the same when a run resumes."""
    return {
        key: _comparable(config.resolve(binding, keep=["STEPS"]))
        for key, binding in config.bindings.items()
        if key.parameter and key.parameter not in options_of(key.name).adjustable
    }


def _comparable(value: Any) -> str:
    """Write a value as text, ignoring how a path is spelt and a URL's access token."""
    is_path = isinstance(value, str) and os.path.exists(value)  # noqa: PTH110 (it never raises)
    return repr(str(Path(value).resolve()) if is_path else as_lists(unsigned(value)))
