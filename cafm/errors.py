"""Failures that a user can mend, and the helpers that word them."""

import difflib
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType


class UsageError(Exception):
    """A user's mistake. The message names the file, the cause and the remedy; commands exit with 2."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = message  # gin appends its own call stack to str(error)


class Diverged(UsageError):
    """A run whose losses or gradients have stopped being finite."""


class Interrupted(KeyboardInterrupt):
    """A run that has saved its state and stopped on a signal."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence offering the known name nearest to `name`, with a leading space, or nothing."""
    spellings = {option.lower(): option for option in known}
    nearest = difflib.get_close_matches(name.lower(), spellings, n=1)
    return f" Did you mean {spellings[nearest[0]]}?" if nearest else ""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a heavy library that only the given extra installs."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(
            f'This needs the package {error.name}. In cafm\'s folder, run: pip install ".[{extra}]"'
        ) from error
