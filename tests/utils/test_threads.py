import math

import pytest
import torch

import cafm
from cafm.training.costs import step_work
from cafm.training.trainer import Trainer
from cafm.utils import threads
from tests.helpers import SHORT, experiment_for


def test_threads_grow_with_the_work_and_an_inner_block_can_lift_the_limit(four_cores):
    assert [threads.thread_count(work) for work in (0, 2.5e9, 1e12)] == [1, 2, 4]
    with threads.threads_for(0):
        with threads.threads_for(math.inf):
            assert torch.get_num_threads() == 4
        assert torch.get_num_threads() == 1
    assert torch.get_num_threads() == 4


def test_the_users_choice_stands(four_cores, monkeypatch):
    torch.set_num_threads(3)
    assert threads.thread_count(0) == 3
    torch.set_num_threads(4)
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    assert threads.thread_count(0) == 4


def test_a_small_run_trains_on_one_thread_and_gives_the_others_back(four_cores, monkeypatch, tmp_path):
    seen, step = set(), Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *given: seen.add(torch.get_num_threads()) or step(*given))
    cafm.train("gin/small/fm.gin", SHORT, tmp_path)
    assert seen == {1} and torch.get_num_threads() == 4


@pytest.mark.parametrize(
    ("file", "count"), [("gin/small/jit/cafm.gin", 1), ("gin/jit_h16.gin", 4), ("gin/sit_b2_afm.gin", 4)]
)
def test_shipped_files(four_cores, file, count):
    assert threads.thread_count(step_work(experiment_for(file), 1)) == count
