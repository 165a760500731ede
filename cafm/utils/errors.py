"""Failures that a user can mend, and the helpers that word them."""

import difflib
import shlex
import sys
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType

from cafm.utils.urls import shown_in_sentence

# Repeated from pyproject.toml: an installed copy lacks that file, and a bare clone lacks package metadata.
EXTRAS = {
    "latents": ["diffusers>=0.37"],
    "text": ["diffusers>=0.37", "transformers>=4.56", "jinja2>=3.1"],
    "lora": ["peft>=0.17", "diffusers>=0.37"],
    # The torchvision that comes with torch-fidelity could otherwise replace torch with one that is too new.
    "evaluation": ["torch-fidelity>=0.4", "transformers>=4.56", "torch>=2.11,<2.15"],
    "s3": ["s3fs>=2025.3"],
    "gs": ["gcsfs>=2025.3"],
    "hf": ["huggingface-hub>=0.34"],
    "parquet": ["pyarrow>=17"],
}


class UsageError(Exception):
    """A user's mistake. The message names the file, the cause and the remedy; commands exit with 2."""

    def __init__(self, message: str) -> None:
        message = shown_in_sentence(message)  # any value that it quotes may be a signed URL
        super().__init__(message)
        self.message = message  # gin appends its own call stack to str(error)


class Unreadable(Exception):
    """One sample cannot be decoded. Whoever catches this counts the sample and goes on."""


class Diverged(UsageError):
    """A run whose losses or gradients have stopped being finite."""


class Interrupted(KeyboardInterrupt):
    """A run that has saved its state and stopped on a signal."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal


def suggest(name: str, known: Iterable[str]) -> str:
    """Return " Did you mean …?" with the known name nearest to `name`, or "" if none is near."""
    spellings = {option.lower(): option for option in known}
    nearest = difflib.get_close_matches(name.lower(), spellings, n=1)
    return f" Did you mean {spellings[nearest[0]]}?" if nearest else ""


def require(condition: object, message: str) -> None:
    """Raise a `UsageError` with the message unless the condition holds."""
    if not condition:
        raise UsageError(message)


def counted(count: int, noun: str) -> str:
    """Write a count with its noun, as in "1 class" or "1,000 classes"."""
    plural = f"{noun}es" if noun.endswith("s") else f"{noun}s"
    return f"{count:,} {noun if count == 1 else plural}"


def install_command(extra: str) -> str:
    """Return the pip command that installs an extra.

    It names the extra's packages, since an index may give a stranger's package for `cafm[extra]`.
    """
    packages = " ".join(f'"{package}"' for package in EXTRAS[extra])
    return f"{shlex.quote(sys.executable)} -m pip install {packages}"


def import_extra(module: str, extra: str, note: str = "") -> ModuleType:
    """Import a heavy library that only the given extra installs."""
    try:
        return import_module(module)
    except ImportError as error:
        missing = missing_module(error)
        problem = f"This needs the package {missing}" if missing else import_failure(module, error)
        raise UsageError(
            f"{problem}. Install cafm's `{extra}` extra with:\n  {install_command(extra)}\n{note}".rstrip()
        ) from error


def missing_module(error: BaseException) -> str | None:
    """Name the module whose absence made an import fail, also if a library has raised its own error over that."""
    if isinstance(error, ModuleNotFoundError) and error.name:
        return error.name
    return missing_module(error.__cause__) if error.__cause__ else None


def import_failure(module: str, error: BaseException) -> str:
    """Say why a module that is installed cannot be imported, in the words of the first error."""
    while error.__cause__:
        error = error.__cause__
    return f"Importing {module} failed: {' '.join(str(error).split()).rstrip('.')}"


def abridged(names: Iterable[str], most: int = 6) -> str:
    """List names in a message, and count those after the first `most`."""
    names = list(names)
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
