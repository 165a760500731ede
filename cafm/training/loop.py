"""The training loop. It knows players and a schedule, and nothing of any objective."""

import logging
import time
from contextlib import ExitStack, closing
from typing import Any

from cafm.core.contracts.data import Cursor
from cafm.training.checkpoint_files import Progress
from cafm.training.checkpoints import Checkpoints
from cafm.training.costs import step_work
from cafm.training.experiment import Experiment
from cafm.training.health import HealthMonitor
from cafm.training.interrupts import StopRequests
from cafm.training.logs import Logs, NoLogs
from cafm.training.meter import LogRow, Meter
from cafm.training.outputs import Outputs
from cafm.training.trainer import Trainer
from cafm.utils.threads import threads_for

logger = logging.getLogger(__name__)


def run_loop(
    experiment: Experiment,
    trainer: Trainer,
    checkpoints: Checkpoints,
    progress: Progress,
    outputs: Outputs,
    accept_data: bool = False,
) -> None:
    """Train from `progress` to the last step, or until the scores, a signal or a failure to read data ask to stop."""
    run, data, execution, world = experiment.run, experiment.data, experiment.execution, trainer.world
    cursor = Cursor(run.seed, data.batch, progress.step, world.rank, world.size, progress.data, accept_data)
    meter, health = Meter(world), HealthMonitor(experiment, trainer.players, progress.step)
    start_scores = outputs.score_start(progress.step)

    with ExitStack() as stack:
        stack.enter_context(threads_for(step_work(experiment, world.size)))
        batches = stack.enter_context(closing(data.source.batches(cursor)))
        stop = stack.enter_context(StopRequests(world))
        logs = Logs(outputs.folder, progress.step, run.steps, data.batch) if world.first else NoLogs()
        stack.callback(logs.close)
        if start_scores:
            logs.write(0, start_scores)

        def log(row: LogRow) -> None:
            logs.write(progress.step, row | {f"{name}/updates": n for name, n in trainer.updates().items()})
            health.check(progress.step, row)
            checkpoints.wait(only_if_done=True)

        def save(position: Any) -> None:
            if not health.is_diverging():
                logs.flush()
                progress.data = world.gather(position)
                state, rest = trainer.state(), trainer.nested_state()
                checkpoints.save(progress, state, rest, trainer.layout.shards, outputs.model_writer())

        for step in range(progress.step, run.steps):
            if outputs.stopped:
                break
            started, position = time.perf_counter(), batches.state()
            if (fields := stop.next_batch(batches)) is None:
                if meter.values:
                    log(meter.flush())
                if step not in (cursor.step, checkpoints.step):
                    save(position)
                break
            meter.add(*trainer.step(step, trainer.micro_batches(step, fields)))
            logs.advance()

            done = step + 1
            scoring = outputs.evaluates_at(done)
            saving = done == run.steps or done % execution.checkpoint_every == 0 or outputs.stopped
            logged = saving or scoring or done % execution.log_every == 0
            row = meter.flush() if logged else {}
            progress.step, progress.seconds = done, progress.seconds + time.perf_counter() - started
            if scoring:
                row |= outputs.evaluate(done)
            if logged:
                log(row)
            if saving or outputs.stopped:
                save(batches.state())
            if outputs.previews_at(done) and not stop.pending():
                logs.picture(done, outputs.preview(done))

        checkpoints.wait()
        saved = checkpoints.step == progress.step
        if stop.pending():
            if saved:
                logger.warning(f"Saved at step {progress.step} and stopped. Repeat the command to resume.")
            raise stop.error()
    outputs.finish(progress, model_written=saved)
