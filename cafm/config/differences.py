"""Compares the configuration that a run began with and the one that is asked for now."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from cafm.config.config import Config
from cafm.config.syntax import Key, Reference, as_lists, links, unsigned
from cafm.config.usage import DEFAULT
from cafm.core.registry import options_of

EVALUATION = Key("", "Run", "evaluation")


class Change(NamedTuple):
    """A setting that differs between two configurations. A value is None where it is not set."""

    key: Key
    old: str | None
    new: str | None

    def __str__(self) -> str:
        return f"{self.key} was {self.old or 'not set'} and is now {self.new or 'not set'}"


def differences(saved: Config, current: Config, ignored: Iterable[Key] = ()) -> list[str]:
    """Describe each setting that makes two effective configurations different runs."""
    return [str(change) for change in changes(saved, current) if change.key not in set(ignored)]


def changes(saved: Config, current: Config, scoring: bool = False) -> list[Change]:
    """List the changed settings that affect training or, with `scoring`, those that affect only the scores.

    STEPS and other adjustable settings are in neither list.
    """
    old, new = _settings(saved), _settings(current)
    # A saved configuration lists every parameter, so it lacks only those that a component has gained since.
    for key in new.keys() - old.keys():
        added = options_of(key.name).added
        if key.parameter in added and not key.scope:
            old[key] = _comparable(added[key.parameter])
        elif current.bindings[key].origin == DEFAULT:
            old[key] = new[key]
    training = (saved.bindings.keys() - _scoring_keys(saved)) | (
        current.bindings.keys() - _scoring_keys(current)
    )
    keys = sorted(key for key in {*old, *new} if (key not in training) == scoring)
    return [Change(key, old.get(key), new.get(key)) for key in keys if old.get(key) != new.get(key)]


def _scoring_keys(config: Config) -> set[Key]:
    """Return the bindings of the evaluation, and of the components that nothing else refers to."""

    def reached(names: set[str]) -> set[str]:
        """Follow references from the components `names`, and collect their names and scopes."""
        bindings = [b for key, b in config.bindings.items() if key.name in names and key != EVALUATION]
        found = [link for b in bindings for link in links(config.resolve(b)) if isinstance(link, Reference)]
        more = names | {link.name for link in found} | {f"{link.scope}/" for link in found if link.scope}
        return names if more == names else reached(more)

    own = reached({"Evaluation"}) - reached({"Run", "Data", "Optimizer", "FrozenModel"})
    return {key for key in config.bindings if key == EVALUATION or key.name in own or f"{key.scope}/" in own}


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
