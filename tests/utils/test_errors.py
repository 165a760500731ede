"""Messages about modules that cannot be imported."""

import sys

import pytest

from cafm.cli import main
from cafm.utils.errors import UsageError, import_extra

WRAPPED = """
try:
    {}
except Exception as error:
    raise ModuleNotFoundError("Could not import module 'Model'.") from error
"""


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("import absent_package", "absent_package"),
        (WRAPPED.format("import absent_package"), "absent_package"),
        (
            WRAPPED.format("raise RuntimeError('no operator nms')"),
            "Importing library failed: no operator nms.",
        ),
        ("raise ModuleNotFoundError('Install a backend.')", "Importing library failed: Install a backend."),
    ],
)
def test_a_failed_import_names_its_first_cause(tmp_path, monkeypatch, capsys, code, cause):
    (tmp_path / "library.py").write_text(code)
    (tmp_path / "own.gin").write_text("import library\n")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    with pytest.raises(UsageError, match="Install cafm's `text` extra") as raised:
        import_extra("library", "text")
    messages = [str(raised.value)]
    for command in (
        ["check", "--gin=gin/small/fm.gin", f"--gin={tmp_path}/own.gin"],
        ["list", "--import=library"],
    ):
        assert main(command) == 2
        messages.append(capsys.readouterr().err)
    assert all(cause in message and "None" not in message.replace(str(tmp_path), "") for message in messages)


def test_an_extra_of_an_unfit_version_is_a_message(tmp_path, monkeypatch):
    (tmp_path / "library.py").write_text("from json import Model")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UsageError, match=r"cannot import name 'Model'.*Install cafm's `text` extra"):
        import_extra("library", "text")
