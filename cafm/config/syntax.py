"""Reads gin text, from files and the command line, into bindings that remember where they were written."""

import io
import re
import tokenize
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from gin import config_parser

from cafm.utils.errors import UsageError, require, suggest
from cafm.utils.urls import shown

SHIPPED = (Path(__file__).parents[1] / "configs").resolve()
EXAMPLES = (Path(__file__).parents[1] / "examples").resolve()
PATH_MACROS = ("DATA", "INIT", "REFERENCE")  # text on the command line, even for a folder named 2024
# A quoted path like 'C:\new' or '.\train', in which one backslash and the next character make an escape.
WINDOWS_PATH = re.compile(r"""['"](?:[A-Za-z]:|\.\.?)(?=\\)(?:[^\\]|\\.)*?\\[abfnrtv0-7]""")

# What starts a value that must be gin, and is never taken for unquoted text.
GIN_STARTS = tuple("@%[('\"")
# Quoted text, or the `key=` of an argument outside it.
TEXT_OR_KEYWORD = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\b(\w+)\s*=""")


class GinSyntaxError(UsageError):
    """Text that gin cannot parse."""


class Key(NamedTuple):
    """The left side of a binding, `scope/name.parameter`. A macro has no parameter."""

    scope: str
    name: str
    parameter: str = ""

    def __str__(self) -> str:
        name = f"{self.name}.{self.parameter}" if self.parameter else self.name
        return f"{self.scope}/{name}" if self.scope else name


@dataclass(frozen=True)
class Macro:
    """A `%NAME` in a value."""

    name: str

    def __repr__(self) -> str:
        return f"%{self.name}"


@dataclass(frozen=True)
class Reference:
    """An `@scope/Name` in a value. It is `called` if parentheses follow."""

    scope: str
    name: str
    called: bool

    def __repr__(self) -> str:
        return f"@{Key(self.scope, self.name)}{'()' if self.called else ''}"


REQUIRED = Macro("gin.REQUIRED")


@dataclass(frozen=True)
class Binding:
    """One `key = value`, and where it was written."""

    key: Key
    value: Any
    origin: str  # for messages: "file:line" or "--set …"
    file: Path | None = None  # where it was written, if in a file
    comment: str = ""  # the comment lines just above it
    included: bool = False  # an included file may set more than one run uses

    @property
    def from_command_line(self) -> bool:
        """Whether `--set` gave it."""
        return self.origin.startswith("--set")


@dataclass(frozen=True)
class Import:
    """An `import` line. `folder` is that of its gin file."""

    module: str
    origin: str
    folder: Path


def shipped_files() -> dict[str, Path]:
    """Return the gin files that come with cafm, by the names that find them from any folder."""
    return {
        f"{prefix}/{file.relative_to(folder).as_posix()}": file
        for prefix, folder in (("gin", SHIPPED), ("examples", EXAMPLES))
        for file in sorted(folder.rglob("*.gin"))
    }


def find_file(name: str | Path, naming: Path | None = None, origin: str = "--gin") -> Path:
    """Find a gin file: beside the file `naming` it, in the working directory, or among the shipped ones."""
    path, folder = Path(name).expanduser(), naming.parent if naming else Path()
    shipped = Path(*path.parts[1:]) if path.parts[:1] == ("gin",) else path
    candidates = [folder / path, path, SHIPPED / shipped]
    if path.parts[:1] == ("examples",):
        candidates.append(Path(EXAMPLES, *path.parts[1:]))
    if naming and path.resolve() == naming.resolve():  # a user's gin/x.gin may include the shipped gin/x.gin
        del candidates[1]
    for candidate in candidates:
        if candidate.is_file():
            return candidate
    known = list(shipped_files())
    known += [str(path.with_name(file.name)) for file in (folder / path).parent.glob("*.gin")]
    missing = shown(str(name) if "://" in str(name) else str(folder / path))
    raise UsageError(f"{origin}: there is no gin file {missing}.{suggest(str(name), known)}")


def read_file(path: Path, including: tuple[Path, ...] = ()) -> Iterator[Binding | Import]:
    """Read the statements of a file, with those of its includes in their place."""
    require(path.resolve() not in including, f"{path} includes itself, directly or through other files.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. If it is a gin file, save it as UTF-8.") from None
    require(text.strip(), f"{path} is empty. If it is meant to be, write a # comment in it.")
    lines = text.split("\n")
    for statement in _statements(text, str(path)):
        line = statement.location.line_num
        origin = f"{path}:{line}"
        if isinstance(statement, config_parser.IncludeStatement):
            included = find_file(statement.filename, path, origin)
            yield from read_file(included, (*including, path.resolve()))
        elif isinstance(statement, config_parser.ImportStatement):
            yield Import(statement.module, origin, path.parent)
        elif isinstance(statement, config_parser.BindingStatement):
            above = takewhile(lambda text: text.startswith("#"), reversed(lines[: line - 1]))
            comment = " ".join(text.lstrip("# ") for text in reversed(list(above)))
            yield Binding(_key(statement), statement.value, origin, path, shown(comment), bool(including))


def read_bindings(text: str, origin: str) -> list[Binding]:
    """Read the bindings in a text. Any other statements are skipped."""
    statements = _statements(text, origin)
    return [Binding(_key(s), s.value, origin) for s in statements if hasattr(s, "value")]


def read_key(name: str, origin: str) -> Key:
    """Read the left side of a binding."""
    try:
        (binding,) = read_bindings(f"{name} = 0", origin)
    except (UsageError, ValueError):
        raise UsageError(f"{origin}: {shown(name)!r} is neither a MACRO nor a Component.parameter.") from None
    return binding.key


def read_override(text: str, option: str = "--set") -> Binding:
    """Read `NAME=VALUE` from the command line, where text such as a path needs no quotes."""
    name, equals, value = (part.strip() for part in text.partition("="))
    origin = f"{option} {shown(name + equals + value)}"
    require(equals and value, f"{origin}: write it as NAME=VALUE.")
    key = read_key(name, origin)
    is_path = str(key).rpartition("/")[2] in PATH_MACROS and not value.startswith(GIN_STARTS)
    return Binding(
        key, value if is_path and value != "None" else _read_value(str(key), value, origin), origin
    )


def read_component(text: str) -> tuple[str, dict[str, Any]]:
    """Read a component's name and arguments from the command line, with values as `--set` takes them.

    It is written as `Name`, `Name=VALUE` or `Name(key=VALUE, ...)`, with or without gin's `@`.
    The argument of `Name=VALUE` is returned under the key "".
    """
    name = re.split("[=(]", text)[0]
    rest, arguments = text.removeprefix(name).strip() or "()", None
    with suppress(GinSyntaxError):
        if rest.startswith("=") and rest != "=":
            arguments = {"": _read_value("VALUE", rest[1:].strip(), shown(text))}
        elif rest.startswith("(") and rest.endswith(")"):  # gin has no keywords, so they become a dictionary
            items = TEXT_OR_KEYWORD.sub(lambda found: f"'{found[1]}':" if found[1] else found[0], rest[1:-1])
            arguments = read_bindings(f"VALUE = {{{items}}}", shown(text))[0].value
    if arguments is None or links(arguments):
        raise UsageError(f"{text} cannot be read. Write it like Name(number=1, text='in quotes').")
    return name.removeprefix("@"), {str(key): value for key, value in arguments.items()}


def transform(value: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to `value`, or to everything inside its lists, tuples and dictionaries."""
    if isinstance(value, list | tuple):
        return type(value)(transform(item, change) for item in value)
    if isinstance(value, dict):
        return {name: transform(item, change) for name, item in value.items()}
    return change(value)


def as_lists(value: Any) -> Any:
    """Turn tuples into lists, for comparison with arguments that were stored as JSON."""
    return [as_lists(item) for item in value] if isinstance(value, list | tuple) else value


def unsigned(value: Any) -> Any:
    """Remove the passwords and access tokens of the URLs in a value. They are secret, and they expire."""
    return transform(value, lambda leaf: shown(leaf) if isinstance(leaf, str) else leaf)


def links(value: Any) -> list[Macro | Reference]:
    """List the macros and references in a value."""
    leaves: list[Any] = []
    transform(value, leaves.append)
    return [leaf for leaf in leaves if isinstance(leaf, Macro | Reference)]


class _Placeholders(config_parser.ParserDelegate):
    """Keeps macros and references as they are written, where gin would look them up."""

    def configurable_reference(self, scoped_name: str, evaluate: bool) -> Reference:
        scope, _, name = scoped_name.rpartition("/")
        return Reference(scope, name.rpartition(".")[2], evaluate)

    def macro(self, name: str) -> Macro:
        return Macro(name)


def _read_value(name: str, text: str, origin: str) -> Any:
    """A value from the command line: what gin makes of it, or else the text itself."""
    if text.startswith(GIN_STARTS):
        (binding,) = read_bindings(f"{name} = {text}", origin)
        return binding.value
    with suppress(UsageError, ValueError):
        (binding,) = read_bindings(f"{name} = {text}", origin)
        return text if "#" in text else binding.value  # gin would drop the rest as a comment
    return text


def _key(statement: config_parser.BindingStatement) -> Key:
    return Key(statement.scope, statement.selector.rpartition(".")[2], statement.arg_name)


def _statements(text: str, source: str) -> list[Any]:
    try:
        statements = list(config_parser.ConfigParser(text + "\n", _Placeholders()))
    except SyntaxError as error:
        quoted = shown((error.text or "").strip())
        raise GinSyntaxError(
            f"{source}:{error.lineno}: cannot read `{quoted}`. A line is NAME = VALUE, "
            "where a value is a number, 'text' in quotes, True, False, None, a list, %MACRO or @Component()."
        ) from None
    except tokenize.TokenError:
        raise GinSyntaxError(f"{source}: a bracket or a quote is never closed.") from None
    except (TypeError, RecursionError):
        raise GinSyntaxError(
            f"{source}: a dictionary has a list as a key, or a value is nested too deeply."
        ) from None
    if mistakes := [*_mistakes_in_values(text), *_mistakes_in_names(statements)]:
        line, mistake = min(mistakes)
        raise UsageError(f"{source}:{line}: {mistake}")
    return statements


def _mistakes_in_values(text: str) -> Iterator[tuple[int, str]]:
    """The number of each line that gin reads otherwise than its writer meant it, with a message."""
    tokens = tokenize.generate_tokens(io.StringIO(text + "\n").readline)
    brackets: list[str] = []  # those that are open
    for first, second in pairwise(t for t in tokens if t.type not in (tokenize.COMMENT, tokenize.NL)):
        line = second.start[0]
        if first.string in ("(", "[", "{"):
            brackets.append(first.string)
        elif first.string in (")", "]", "}"):
            brackets.pop()
        if first.string == "-" and second.type != tokenize.NUMBER:
            yield line, "only a number can have a minus sign."
        joined = first.type == second.type == tokenize.STRING and brackets[-1:] == ["["]
        if joined and " " not in (first.string[-2], second.string[1]):  # with a space, a long text is wrapped
            yield line, "a comma is missing between two texts. To join them, put both in parentheses."
        if second.type == tokenize.STRING and WINDOWS_PATH.match(second.string):
            yield line, r"a backslash in quotes starts an escape such as \n. Write the path with / instead."


def _mistakes_in_names(statements: list[Any]) -> Iterator[tuple[int, str]]:
    """The same for keys like `generator.Optimizer.rate`, where gin ignores what was meant as a scope."""
    modules = {"cafm"}
    for statement in statements:
        if isinstance(statement, config_parser.ImportStatement):
            modules |= {*statement.module.split("."), statement.alias}
        elif isinstance(statement, config_parser.BindingStatement):
            prefix, dot, _ = statement.selector.partition(".")
            if dot and prefix not in modules:
                key = _key(statement)
                yield statement.location.line_num, f"write {key}, or for the scope {prefix}, {prefix}/{key}."
