"""Components and values on the command line, which gin's parser reads."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cafm import UsageError
from cafm.cli.options.model import component
from cafm.config.syntax import read_component, read_override
from cafm.core.registry import written

LEAVES = st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text("a'\"=,()#\\ @")


@pytest.mark.parametrize("at", ["", "@"])
@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        ("sampler", "Heun", "Heun(steps=50, shift=1)"),
        ("sampler", "Heun()", "Heun(steps=50, shift=1)"),
        ("sampler", "Heun=3", "Heun(steps=3, shift=1)"),
        ("sampler", "Heun(shift = 2.5, steps=3,)", "Heun(steps=3, shift=2.5)"),
        ("extractor", "Inception=~/my (1)/a#b.pth", "Inception(weights='~/my (1)/a#b.pth')"),
        ("extractor", "DINOv2=facebook/dinov2-small", "DINOv2(weights='facebook/dinov2-small', size=224)"),
        ("extractor", 'DINOv2(weights="a/size=1", size=112)', "DINOv2(weights='a/size=1', size=112)"),
    ],
)
def test_every_spelling_builds_its_component(at, kind, text, expected):
    assert written(component(kind, at + text)) == expected


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.dictionaries(st.sampled_from(["a", "b_2", "size"]), LEAVES | st.lists(LEAVES, max_size=2)))
def test_arguments_mean_what_they_do_in_python_and_after_set(arguments):
    pairs = [f"{name}={value!r}" for name, value in arguments.items()]
    assert read_component(f"Name({', '.join(pairs)})") == ("Name", arguments)
    assert [read_override(pair).value for pair in pairs] == list(arguments.values())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *((f"Heun{rest}", "cannot be read") for rest in ("=", "=[1", "(steps=3", "(steps=x)", "(steps=%N)")),
        ("Heun(1: 3)", "no parameter 1"),
        (r"Heun(steps='C:\new')", "a backslash in quotes"),
    ],
)
def test_a_malformed_component_gets_a_message(text, message):
    with pytest.raises(UsageError, match=message):
        component("sampler", text)
