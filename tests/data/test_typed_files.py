"""Prompt files and gin files as people save and type them."""

import pytest

from cafm import UsageError
from cafm.config.syntax import read_file
from cafm.evaluation.sampling.prompts import read_prompts
from tests.data.helpers import write_files


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\ufeffa\u00a0cat, asleep \r\n\r\ncafe\u0301\r\n"),
        ("a.jsonl", '{"prompt": " a cat, asleep"}\n{"prompt": "caf\\u00e9"}'),
        ("a.txt", '{"prompt": "a cat, asleep"}\n{"prompt": "café"}'),
        ("a.json", '[\n"a cat, asleep",\n{"prompt": "café"}\n]'),
        ("a.tsv", "Prompt\tCategory\na cat, asleep\tAnimals\ncafé\tPlaces"),
        ("a.csv", 'id;prompt\n1;"a cat, asleep"\n2;café'),
        ("a.csv", 'prompt\n"a cat, asleep"\ncafé'),
    ],
)
def test_prompts_in_every_form(tmp_path, name, text):
    assert read_prompts(write_files(tmp_path, {name: text}) / name) == ["a cat, asleep", "café"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "1,a cat\n2,a dog", "no column named prompt"),
        ("a.csv", "prompt\na cat, asleep", "more cells"),
        ("a.json", "[1]", "must list texts"),
        ("a.json", '["a",', "not valid JSON"),
    ],
)
def test_unclear_prompts_are_refused(tmp_path, name, text, message):
    with pytest.raises(UsageError, match=message):
        read_prompts(write_files(tmp_path, {name: text}) / name)


def last_value(folder, text):
    *_, binding = read_file(write_files(folder, {"a.gin": text}) / "a.gin")
    return binding.value


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" \n", "is empty"),
        ("A = 1\nB = -%A", ":2: only a number can have a minus"),
        ("A = [\n'a cat'  # first\n'a dog',\n]", ":3: a comma is missing"),
        (r"DATA = 'C:\\data\train'", ":1: a backslash"),
        ("generator.Optimizer.rate = 1", r"generator/Optimizer\.rate"),
        ("A = {[1]: 2}", "a list as a key"),
    ],
)
def test_slips_that_gin_would_misread_are_refused(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        last_value(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("A = [-1, -2e-3]", [-1, -2e-3]),
        ("A = ['a long '\n'text', ('b' 'c')]", ["a long text", "bc"]),
        (r"A = ['C:\\new', r'C:\new', 'Q: a\nb']", ["C:\\new", "C:\\new", "Q: a\nb"]),
        ("import mine.nets\nnets.Net.width = 1\ncafm.SiT.depth = 2", 2),
    ],
)
def test_what_only_looks_like_a_slip_is_read(tmp_path, text, value):
    assert last_value(tmp_path, text) == value
