"""Each worked example of the manual gives the unbroken run's weights after a kill."""

import signal

import pytest

import cafm
from cafm.training.folder import read_summary
from cafm.training.trainer import Trainer
from tests.helpers import ROOT, SHORT, assert_identical, final_state
from tests.parallel.launch import finish, free_port, on_loopback, saved_state, start
from tests.test_docs import FILE_NAME, blocks

FILES = {
    named[1]: text for _, text in blocks(ROOT / "docs" / "examples.md") if (named := FILE_NAME.match(text))
}
NAMES = [name.removesuffix(".gin") for name in FILES if name.endswith(".gin")]
RUN = [*SHORT, "STEPS=20", "CHECKPOINT_EVERY=3"]


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    """Maps each example's name to its file and overrides."""
    folder = tmp_path_factory.mktemp("examples")
    for name, text in FILES.items():
        (folder / name).write_text(text)
    init = cafm.train("gin/toy/fm.gin", SHORT, folder / "start")
    more = {
        "my_teacher": [f"INIT={init}", "Alternating.ratio=2"],
        "my_optimizer": ["Alternating.ratio=2"],
        "my_schedule": ["WhenAhead.margin=-0.2", "BATCH=64", "discriminator/Optimizer.rate=1e-3"],
    }
    return {name: (folder / f"{name}.gin", [*RUN, *more.get(name, [])]) for name in NAMES}


@pytest.mark.parametrize("name", NAMES)
def test_an_example_resumes_exactly(name, examples, tmp_path, monkeypatch):
    unbroken = cafm.train(*examples[name], tmp_path / "unbroken")
    assert read_summary(unbroken)["updates"]["generator"] > 2
    original = Trainer.step
    for crash in (4, 14):  # the first comes soon after G's first update
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(
                Trainer, "step", lambda s, n, b, crash=crash: original(s, n, b) if n < crash else 1 / 0
            )
            cafm.train(*examples[name], tmp_path / "broken")
    assert_identical(final_state(cafm.train(*examples[name], tmp_path / "broken")), final_state(unbroken))


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_examples_survive_a_kill(ranks, examples, tmp_path):
    def runs(kind):
        sharded = {
            name: ["PARALLEL=fsdp"] if name in ("my_optimizer", "my_teacher") else [] for name in NAMES
        }
        return [
            (file, [*more, *sharded[name]], tmp_path / kind / name) for name, (file, more) in examples.items()
        ]

    def launcher():
        return on_loopback(free_port()) if ranks > 1 else ()

    for run in runs("killed"):
        finish(
            start([run], launcher(), FAULT=f"{ranks - 1} step 13 SIGKILL"),
            1 if ranks > 1 else -signal.SIGKILL,
        )
    assert finish(start(runs("killed") + runs("unbroken"), launcher())).count("Resuming from step") == len(
        NAMES
    )
    for name in NAMES:
        assert_identical(saved_state(tmp_path / "killed" / name), saved_state(tmp_path / "unbroken" / name))
