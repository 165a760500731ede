"""Real processes that are killed, signalled or poisoned."""

import re
import signal

import pytest

import cafm
from cafm.training.logs import read_metrics
from tests.helpers import ON_DIGITS, SHORT_CAFM, assert_identical, final_state
from tests.parallel.launch import finish, free_port, on_loopback, saved_state, start

CAFM = "gin/small/cafm.gin"
RUN = [*SHORT_CAFM, *ON_DIGITS["JiT"], "WARMUP=6", "STEPS=20", "CHECKPOINT_EVERY=2", "MICRO_BATCH=4"]


def steps_and_losses(folder):
    return [(row["step"], row.get("discriminator/loss")) for row in read_metrics(folder / "metrics.jsonl")]


@pytest.mark.slow
def test_a_run_killed_in_warm_up_mid_cycle_and_mid_save_ends_bit_identical(tmp_path):
    finish(start([(CAFM, RUN, tmp_path / "unbroken")]))
    for fault in ("0 step 5 SIGKILL", "0 step 13 SIGKILL", "0 save 18 SIGKILL"):
        finish(start([(CAFM, RUN, tmp_path / "killed")], FAULT=fault), -signal.SIGKILL)
    assert "Resuming from step 16" in finish(start([(CAFM, RUN, tmp_path / "killed")]))
    assert_identical(final_state(tmp_path / "killed"), final_state(tmp_path / "unbroken"))
    assert steps_and_losses(tmp_path / "killed") == steps_and_losses(tmp_path / "unbroken")
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("killed", "unbroken")}) == 1


def two_nodes(runs, **environment):
    options = [*on_loopback(free_port(), ranks=1), "--nnodes=2"]
    return [start(runs, [*options, f"--node-rank={node}"], **environment) for node in range(2)]


@pytest.mark.slow
def test_two_nodes_recover_from_one_being_killed(tmp_path):
    broken, whole = ((CAFM, [*RUN, "PARALLEL=fsdp"], tmp_path / name) for name in ("broken", "whole"))
    survivor, killed = (finish(agent, 1) for agent in two_nodes([broken], FAULT="1 step 11 SIGKILL"))
    assert "lost contact with another rank" in survivor and "SIGKILL" in killed
    first, _ = (finish(agent) for agent in two_nodes([broken, whole]))
    assert "Resuming from step" in first
    assert_identical(saved_state(tmp_path / "broken"), saved_state(tmp_path / "whole"))
    assert steps_and_losses(tmp_path / "broken") == steps_and_losses(tmp_path / "whole")


@pytest.mark.slow
def test_a_signal_to_one_rank_saves_and_stops_all(tmp_path):
    output = finish(start([(CAFM, RUN, tmp_path)], on_loopback(free_port()), FAULT="1 step 6 SIGUSR1"), 1)
    assert "Saved at step 7 and stopped" in output
    assert steps_and_losses(cafm.train(CAFM, RUN, tmp_path))[-1][0] == 20


@pytest.mark.slow
def test_nan_on_one_rank_is_skipped_by_all_and_runs_close_their_groups(tmp_path):
    runs = [(CAFM, [*RUN, "STEPS=9", f"PARALLEL={layout}"], tmp_path / layout) for layout in ("ddp", "fsdp")]
    output = finish(start(runs, on_loopback(free_port()), FAULT="1 step 3 NaN", REPORT_GROUPS="1"))
    assert re.findall(r"open groups: (\d+)", output) == ["1"] * 4  # the caller's own
    for *_, folder in runs:
        state = saved_state(folder)
        assert all(tensor.isfinite().all() for tensor in state.values())
        assert state["discriminator/updates"][0] == 7
