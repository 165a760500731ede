from functools import partialmethod
from itertools import accumulate

import pytest
from tqdm import tqdm

from cafm.training.progress_bar import ProgressBar, StepTimer


def paces(durations):
    pace = StepTimer(0)
    return [pace.advance(now) for now in accumulate(durations)]


def test_the_pace_recovers_within_seconds_of_compiling():
    assert paces([120] + [0.25] * 8)[-1] == 0.25


def test_a_stall_does_not_show_at_all():
    assert set(paces([0.25] * 40 + [600] + [0.25] * 40)) == {0.25}


def test_batches_that_arrive_in_bursts_count_at_their_mean():
    assert paces([0.47, 0.01, 0.01, 0.01] * 40)[-1] == pytest.approx(0.125, rel=0.2)


def test_a_lasting_change_shows():
    assert paces([0.25] * 100 + [1] * 10)[-1] == 1


def test_a_disabled_bar_stops_no_run(monkeypatch):
    monkeypatch.setattr(tqdm, "__init__", partialmethod(tqdm.__init__, disable=True))
    bar = ProgressBar("run", 0, 2, 8)
    bar.advance()
    bar.close()
    assert bar.bar.disable
