"""Failures that a user can mend, and the helpers that word them."""

import difflib
import re
import shlex
import sys
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType

# As in pyproject.toml, which an installed copy lacks, just as a bare clone lacks a package's metadata.
EXTRAS = {
    "latents": ["diffusers>=0.37"],
    "text": ["diffusers>=0.37", "transformers>=4.56", "jinja2>=3.1"],
    # The torchvision that comes with torch-fidelity could otherwise replace torch with one that is too new.
    "evaluation": ["torch-fidelity>=0.4", "transformers>=4.56", "torch>=2.11,<2.15"],
}
# A URL's user and password, and a query with values. A path may have lost one of the two slashes.
_URL_SECRETS = re.compile(r"(?:(?<=://)|(?<=:/))[^\s/@]+@|(?<=\S)\?[\w%.-]+=[^\s'\"]*")


class UsageError(Exception):
    """A user's mistake. The message names the file, the cause and the remedy; commands exit with 2."""

    def __init__(self, message: str) -> None:
        message = _URL_SECRETS.sub("", message)  # whichever value it quotes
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


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def install_command(extra: str) -> str:
    """It names the extra's packages, since an index may give a stranger's package for `cafm[extra]`."""
    packages = " ".join(f'"{package}"' for package in EXTRAS[extra])
    return f"{shlex.quote(sys.executable)} -m pip install {packages}"


def import_extra(module: str, extra: str, note: str = "") -> ModuleType:
    """Import a heavy library that only the given extra installs."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"This needs the package {error.name}. Install cafm's `{extra}` extra with:\n"
            f"  {install_command(extra)}\n{note}".rstrip()
        ) from error


def abridged(names: Iterable[str], most: int = 6) -> str:
    """List names in a message, and count those after the first `most`."""
    names = list(names)
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
