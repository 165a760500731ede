"""Reads gin text into bindings that remember where they were written."""

import io
import re
import tokenize
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from gin import config_parser

from cafm.utils.errors import UsageError, require, suggest
from cafm.utils.urls import shown

SHIPPED = (Path(__file__).parents[1] / "configs").resolve()
PATH_MACROS = ("DATA", "INIT", "REFERENCE")  # text on the command line, even for a folder named 2024
# A quoted path like 'C:\new' or '.\train', in which one backslash and the next character make an escape.
WINDOWS_PATH = re.compile(r"""['"](?:[A-Za-z]:|\.\.?)(?=\\)(?:[^\\]|\\.)*?\\[abfnrtv0-7]""")


class Key(NamedTuple):
    """`scope/name.parameter`; a macro has no parameter."""

    scope: str
    name: str
    parameter: str = ""

    def __str__(self) -> str:
        return f"{self.scope}/" * bool(self.scope) + self.name + f".{self.parameter}" * bool(self.parameter)


@dataclass(frozen=True)
class Macro:
    name: str

    def __repr__(self) -> str:
        return f"%{self.name}"


@dataclass(frozen=True)
class Reference:
    scope: str
    name: str
    called: bool

    def __repr__(self) -> str:
        return f"@{Key(self.scope, self.name)}{'()' * self.called}"


REQUIRED = Macro("gin.REQUIRED")


@dataclass(frozen=True)
class Binding:
    key: Key
    value: Any
    origin: str  # for messages: "file:line" or "--set …"
    file: Path | None = None  # where it was written, if in a file
    comment: str = ""  # the comment lines just above it
    included: bool = False  # an included file may set more than one run uses

    @property
    def from_command_line(self) -> bool:
        return self.origin.startswith("--set")


@dataclass(frozen=True)
class Import:
    module: str
    origin: str
    folder: Path


def find_file(name: str | Path, naming: Path | None = None, origin: str = "--gin") -> Path:
    """A gin file beside the one `naming` it, or else in the working directory, or else a shipped one."""
    path, folder = Path(name).expanduser(), naming.parent if naming else Path()
    shipped = Path(*path.parts[1:]) if path.parts[:1] == ("gin",) else path
    extends_its_namesake = naming and path.resolve() == naming.resolve()
    for candidate in (folder / path, *[path] * (not extends_its_namesake), SHIPPED / shipped):
        if candidate.is_file():
            return candidate
    known = [f"gin/{file.relative_to(SHIPPED).as_posix()}" for file in SHIPPED.rglob("*.gin")]
    known += [str(path.with_name(file.name)) for file in (folder / path).parent.glob("*.gin")]
    missing = shown(str(name) if "://" in str(name) else str(folder / path))
    raise UsageError(f"{origin}: there is no gin file {missing}.{suggest(str(name), known)}")


def read_file(path: Path, including: tuple[Path, ...] = ()) -> Iterator[Binding | Import]:
    """The statements of a file, with those of its includes in place."""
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
    statements = _statements(text, origin)
    return [Binding(_key(s), s.value, origin) for s in statements if hasattr(s, "value")]


def read_key(name: str, origin: str) -> Key:
    try:
        (binding,) = read_bindings(f"{name} = 0", origin)
    except (UsageError, ValueError):
        raise UsageError(f"{origin}: {shown(name)!r} is neither a MACRO nor a Component.parameter.") from None
    return binding.key


def read_override(text: str) -> Binding:
    """`NAME=VALUE` from the command line, where text such as a path needs no quotes."""
    name, equals, value = (part.strip() for part in text.partition("="))
    origin = f"--set {shown(name + equals + value)}"
    require(equals and value, f"{origin}: write it as NAME=VALUE.")
    key = read_key(name, origin)
    structured = value[0] in "@%[('\""
    if str(key).rpartition("/")[2] in PATH_MACROS and not structured and value != "None":
        return Binding(key, value, origin)
    try:
        (binding,) = read_bindings(f"{key} = {value}", origin)
    except (UsageError, ValueError):
        if structured:
            raise
        return Binding(key, value, origin)
    return binding if structured or "#" not in value else Binding(key, value, origin)


def transform(value: Any, change: Callable[[Any], Any]) -> Any:
    """`value` with `change` applied to everything inside its lists, tuples and dictionaries."""
    if isinstance(value, list | tuple):
        return type(value)(transform(item, change) for item in value)
    if isinstance(value, dict):
        return {name: transform(item, change) for name, item in value.items()}
    return change(value)


def as_lists(value: Any) -> Any:
    """Stored arguments have been through JSON, which knows no tuples."""
    return [as_lists(item) for item in value] if isinstance(value, list | tuple) else value


def unsigned(value: Any) -> Any:
    """Without the signatures of URLs, which are secret and expire."""
    return transform(value, lambda leaf: shown(leaf) if isinstance(leaf, str) else leaf)


def links(value: Any) -> list[Macro | Reference]:
    leaves: list[Any] = []
    transform(value, leaves.append)
    return [leaf for leaf in leaves if isinstance(leaf, Macro | Reference)]


class _Placeholders(config_parser.ParserDelegate):
    def configurable_reference(self, scoped_name: str, evaluate: bool) -> Reference:
        scope, _, name = scoped_name.rpartition("/")
        return Reference(scope, name.rpartition(".")[2], evaluate)

    def macro(self, name: str) -> Macro:
        return Macro(name)


def _key(statement: config_parser.BindingStatement) -> Key:
    return Key(statement.scope, statement.selector.rpartition(".")[2], statement.arg_name)


def _statements(text: str, source: str) -> list[Any]:
    try:
        statements = list(config_parser.ConfigParser(text + "\n", _Placeholders()))
    except SyntaxError as error:
        quoted = shown((error.text or "").strip())
        raise UsageError(
            f"{source}:{error.lineno}: cannot read `{quoted}`. A line is NAME = VALUE, "
            "where a value is a number, 'text' in quotes, True, False, None, a list, %MACRO or @Component()."
        ) from None
    except tokenize.TokenError:
        raise UsageError(f"{source}: a bracket or a quote is never closed.") from None
    except (TypeError, RecursionError):
        raise UsageError(
            f"{source}: a dictionary has a list as a key, or a value is nested too deeply."
        ) from None
    if slips := [*_slips_in_values(text), *_slips_in_names(statements)]:
        line, slip = min(slips)
        raise UsageError(f"{source}:{line}: {slip}")
    return statements


def _slips_in_values(text: str) -> Iterator[tuple[int, str]]:
    """Lines that gin reads without complaint, but not as their writer meant them."""
    tokens = tokenize.generate_tokens(io.StringIO(text + "\n").readline)
    brackets: list[str] = []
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


def _slips_in_names(statements: list[Any]) -> Iterator[tuple[int, str]]:
    """In `generator.Optimizer.rate`, the first part is no scope, so the value would reach every Optimizer."""
    modules = {"cafm"}
    for statement in statements:
        if isinstance(statement, config_parser.ImportStatement):
            modules |= {*statement.module.split("."), statement.alias}
        elif isinstance(statement, config_parser.BindingStatement):
            prefix, dot, _ = statement.selector.partition(".")
            if dot and prefix not in modules:
                key = _key(statement)
                yield statement.location.line_num, f"write {key}, or for the scope {prefix}, {prefix}/{key}."
