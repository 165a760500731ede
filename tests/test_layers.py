"""The package's layers: each folder imports only from those before it, and none names a model."""

import ast
import re

import pytest

from tests.helpers import ROOT

LAYERS = ["utils", "core", "config", "derivatives", "parallel", "data", "models"]
LAYERS += ["evaluation", "training", "studies", "checks", "cli"]


def modules_of(layer):
    return sorted((ROOT / "cafm" / layer).rglob("*.py"))


def imported_by(path):
    """Imports inside functions and for type checking count too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_before_it(layer):
    allowed = [*LAYERS[: LAYERS.index(layer) + 1], "__version__"]
    upward = [
        f"{path.relative_to(ROOT)} imports {name}"
        for path in modules_of(layer)
        for name in imported_by(path)
        if re.match(r"cafm\b", name) and name.removeprefix("cafm.").partition(".")[0] not in allowed
    ]
    assert modules_of(layer) and upward == []


def test_only_the_manuals_names_lie_outside_the_layers():
    found = {
        path.name for path in (ROOT / "cafm").glob("[!_]*") if path.suffix == ".py" or any(path.glob("*.py"))
    }
    assert found - set(LAYERS) == {"components", "contracts", "examples", "losses.py", "network.py"}


def test_the_machinery_names_no_model():
    """The benchmarks are exempt, since the paper's models are their subject."""
    named = [
        f"{path.relative_to(ROOT)}: {found[0]}"
        for layer in LAYERS
        for path in modules_of(layer)
        if "bench" not in path.relative_to(ROOT).as_posix()
        and (
            found := re.search(r"""SiT|JiT|Z-?Image|REPA|["'][sj]it["']""", path.read_text(encoding="utf-8"))
        )
    ]
    assert named == []
