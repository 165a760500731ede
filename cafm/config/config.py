"""A set of bindings, and its application to gin."""

import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

import gin

from cafm.config.syntax import (
    REQUIRED,
    Binding,
    Import,
    Key,
    Macro,
    Reference,
    as_lists,
    find_file,
    links,
    read_file,
    read_override,
    transform,
    unsigned,
)
from cafm.core.registry import components
from cafm.utils.errors import UsageError, import_failure, missing_module, require, suggest


@dataclass
class Config:
    """The bindings and imports of some gin files and overrides. Gin sees them only inside `applied`."""

    bindings: dict[Key, Binding] = field(default_factory=dict)  # in the order in which they were last set
    imports: dict[str, Import] = field(default_factory=dict)
    replaced: list[tuple[Binding, Binding]] = field(default_factory=list)  # (old, new)

    @classmethod
    def load(
        cls, files: Iterable[str | Path], overrides: Iterable[str] = (), modules: Iterable[str] = ()
    ) -> "Config":
        """Read gin files, and then overrides of the form "NAME=VALUE". Later ones win.

        `modules` count as `import` lines. Each is a name, or the path of a .py file.
        """
        config = cls()
        for name in modules:
            source = Path(name if name.endswith(".py") else f"{name}.py").expanduser()
            config.update([Import(source.stem, f"--import {name}", source.parent)])
        for file in files:
            config.update(read_file(find_file(file)))
        config.update(map(read_override, overrides))
        return config

    def copy(self) -> "Config":
        """Return a copy that can be changed without changing this one."""
        return Config(dict(self.bindings), dict(self.imports), list(self.replaced))

    def update(self, statements: Iterable[Binding | Import]) -> None:
        """Add statements. A binding replaces any earlier one of its key."""
        for statement in statements:
            if isinstance(statement, Import):
                self.imports.setdefault(statement.module, statement)
                continue
            if old := self.bindings.pop(statement.key, None):
                self.replaced.append((old, statement))
            self.bindings[statement.key] = statement

    @property
    def macros(self) -> dict[str, Binding]:
        """The macros' bindings, by name."""
        return {str(key): binding for key, binding in self.bindings.items() if not key.parameter}

    @property
    def references(self) -> set[str]:
        """The names that its values mention as `@Name`."""
        values = [binding.value for binding in self.bindings.values()]
        return {link.name for link in links(values) if isinstance(link, Reference)}

    def resolve(self, binding: Binding, keep: Sequence[str] = ()) -> Any:
        """Return a binding's value with its macros replaced, except those in `keep`.

        Gin's own macros would lose the scope of the place where they are used.
        """
        macros = self.macros

        def expand(current: Binding, path: tuple[str, ...]) -> Any:
            def replace(leaf: Any) -> Any:
                if not isinstance(leaf, Macro) or leaf.name in keep:
                    return leaf
                if leaf == REQUIRED:
                    return None
                hint = suggest(leaf.name, macros)
                require(leaf.name in macros, f"{current.origin}: {leaf} is not set.{hint}")
                require(leaf.name not in path, f"{current.origin}: {leaf} is defined by itself.")
                return expand(macros[leaf.name], (*path, leaf.name))

            return transform(current.value, replace)

        return expand(binding, ())

    def get(self, key: Key) -> Any:
        """Return the resolved value of `key`, or None if it is not bound."""
        return self.resolve(self.bindings[key]) if key in self.bindings else None

    def is_explicit(self, key: Key) -> bool:
        """Whether the user has bound `key` on the command line or in a file that they named themselves."""
        return key in self.bindings and not self.bindings[key].included

    @property
    def missing(self) -> list[Binding]:
        """Bindings still set to %gin.REQUIRED."""
        return [binding for binding in self.bindings.values() if binding.value == REQUIRED]

    def require_complete(self) -> None:
        """Refuse missing values, with the comment above each as the explanation."""
        if missing := self.missing:
            wrapper = textwrap.TextWrapper(100, "  ", "      ", break_on_hyphens=False)
            entries = (wrapper.fill(f"--set {b.key}=...  {b.comment}") for b in missing)
            names = " and ".join(str(binding.key) for binding in missing)
            file = missing[0].origin.rpartition(":")[0]
            raise UsageError(f"{file} needs {names}:\n" + "\n".join(entries))

    def import_modules(self) -> None:
        """Run the `import` lines, which register the user's components."""
        for statement in self.imports.values():
            _import(statement)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Make these the bindings that gin injects. Missing values become None."""
        self.import_modules()
        gin.clear_config()
        try:
            for binding in self.bindings.values():
                self._bind(binding)
            yield
        except UsageError as error:
            raise UsageError(error.message) from None  # without the call stack that gin appends
        finally:
            gin.clear_config()

    def adopt(self, name: str, arguments: Mapping[str, Any], scope: str, origin: str) -> None:
        """Bind a stored component's arguments, and refuse explicit values that differ. Call it while applied."""
        for parameter, value in arguments.items():
            plain, scoped = Key("", name, parameter), Key(scope, name, parameter)
            for key in [plain, scoped] if scoped in self.bindings else [plain]:
                wanted = as_lists(self.get(key))
                if self.is_explicit(key) and wanted not in (None, as_lists(value)):
                    raise UsageError(
                        f"{self.bindings[key].origin}: {key} is {wanted!r}, but the weights in {origin} need "
                        f"{value!r}. Leave it out, or start from other weights."
                    )
                if key not in self.bindings or wanted != as_lists(value):
                    self.add(key, value, origin)

    def add(self, key: Key, value: Any, origin: str) -> None:
        """Bind a value that the run has found out itself. Call it while applied."""
        self.update([Binding(key, value, origin, included=True)])
        self._bind(self.bindings[key])

    def text(self) -> str:
        """Write one gin file without includes: imports, macros, then a paragraph for each component."""
        paragraphs: dict[str, list[str]] = {"": [f"import {module}" for module in self.imports]}
        for key in sorted(self.bindings, key=lambda key: (bool(key.parameter), key.name, key)):
            heading = key.name if key.parameter else "%"
            paragraphs.setdefault(heading, []).append(f"{key} = {unsigned(self.bindings[key].value)!r}")
        return "\n\n".join("\n".join(lines) for lines in paragraphs.values() if lines) + "\n"

    def _bind(self, binding: Binding) -> None:
        key, origin = binding.key, binding.origin
        names = [link.name for link in links(binding.value) if isinstance(link, Reference)]
        for name in [key.name, *names] if key.parameter else names:
            _require_known(name, origin)
        if not key.parameter:
            return
        component = components().get(key.name)
        if component and key.parameter not in component.parameters:
            raise UsageError(f"{origin}: {component.no_such_parameter(key.parameter)}")
        try:
            gin.parse_config(f"{key} = {self.resolve(binding)!r}")
        except SyntaxError:
            raise UsageError(f"{origin}: {key} must be finite.") from None
        except ValueError as error:  # a parameter that a user's own gin.configurable lacks
            raise UsageError(f"{origin}: {str(error).splitlines()[0]}") from None


def _require_known(name: str, origin: str) -> None:
    known = components()
    try:
        gin.get_configurable(name)
    except ValueError:
        hint = suggest(name, known) or " For one of your own, add an `import` line to the gin file."
        raise UsageError(f"{origin}: there is no component named {name}.{hint}") from None


def _import(statement: Import) -> None:
    """Import a module from beside its gin file, from the working directory, or from an installed package."""
    for folder in (statement.folder.resolve(), Path.cwd()):
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
    beside = statement.folder.resolve() / f"{statement.module}.py"
    sys.path.insert(0, str(beside.parent))  # a module beside the gin file outranks any other of its name
    try:
        found = Path(getattr(import_module(statement.module), "__file__", None) or "")
    except ModuleNotFoundError as error:
        if not (missing := missing_module(error)):
            raise UsageError(f"{statement.origin}: {import_failure(statement.module, error)}.") from error
        raise UsageError(
            f"{statement.origin}: cannot import {missing}. Install it, or put it beside the gin file "
            "or in the working directory."
        ) from None
    except SyntaxError as error:
        raise UsageError(f"{error.filename}:{error.lineno}: {error.msg}.") from None
    finally:
        sys.path.remove(str(beside.parent))
    require(
        not beside.is_file() or (found.is_file() and found.read_bytes() == beside.read_bytes()),
        f"{statement.origin}: Python has already imported another {statement.module} than {beside}. "
        "Rename that file, or start a new process.",
    )
