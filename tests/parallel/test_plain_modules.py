"""Two ranks give the single process's numbers for networks whose blocks are wrapped from outside."""

import sys

import pytest
import torch

import cafm
from cafm.core import registry
from tests.helpers import SHORT_CAFM
from tests.parallel.launch import finish, free_port, on_loopback, saved_state, start

MODULE = """
import functools
import os

import torch

import cafm
from tests import tangled

if "RANK" in os.environ:  # all of the compiler but its generation of code, which would take minutes
    torch.compile = functools.partial(torch.compile, backend="aot_eager")

@cafm.register("network")
class Tangled(tangled.Tangled): ...

@cafm.register("network")
class Unlisted(tangled.Unlisted): ...
"""
GIN = """
import plain_networks
include 'gin/small/cafm.gin'
PRECISION = 'float64'
Optimizer.betas = (0.5, 0.9)
"""
SMALL = [*SHORT_CAFM, "STEPS=6", "BATCH=4", "MICRO_BATCH=1", "INIT=None", "REFERENCE=None"]
RECOMPUTE, COMPILE = "Execution.recompute=True", "Execution.compile=True"


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_COMPONENTS", registry.components())
    yield
    sys.modules.pop("plain_networks", None)


def assert_like_the_plain_path(folder, cases):
    file = folder / "run.gin"
    file.write_text(GIN)
    (folder / "plain_networks.py").write_text(MODULE)
    runs = [
        (file, [*SMALL, f"Run.network=@{n}", *rest], folder / str(i)) for i, (n, *rest) in enumerate(cases)
    ]
    finish(start(runs, on_loopback(free_port())))
    expected = saved_state(cafm.train(file, [*SMALL, "Run.network=@Tangled"], folder / "plain"))
    for *_, run in runs:
        torch.testing.assert_close(saved_state(run), expected, rtol=1e-8, atol=1e-8)


@pytest.mark.slow
def test_sharded_and_replicated(tmp_path):
    cases = [
        ("Tangled", "PARALLEL=fsdp"),
        ("Tangled", "PARALLEL=fsdp", RECOMPUTE),
        ("Unlisted", "PARALLEL=fsdp", RECOMPUTE),
        ("Tangled", "PARALLEL=ddp", RECOMPUTE),
    ]
    assert_like_the_plain_path(tmp_path, cases)


@pytest.mark.slow
def test_compiled_and_sharded(tmp_path):
    assert_like_the_plain_path(tmp_path, [("Tangled", "PARALLEL=fsdp", COMPILE)])
