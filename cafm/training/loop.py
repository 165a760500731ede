"""The training loop. It knows players and a schedule, and nothing of any objective."""

import logging
import time
from contextlib import ExitStack, closing
from pathlib import Path

from cafm.contracts.data import Cursor
from cafm.errors import Interrupted
from cafm.threads import threads_for
from cafm.training.checkpoints import Checkpoints, Progress
from cafm.training.costs import step_work
from cafm.training.experiment import Experiment
from cafm.training.health import Health
from cafm.training.interrupts import deferred_signals
from cafm.training.logs import Logs, Meter, NoLogs
from cafm.training.outputs import Outputs
from cafm.training.trainer import Trainer

logger = logging.getLogger(__name__)


def run_loop(
    experiment: Experiment, trainer: Trainer, checkpoints: Checkpoints, progress: Progress, folder: Path
) -> None:
    """Train from `progress` to the last step, or until a signal asks to stop."""
    run, data, execution, world = experiment.run, experiment.data, experiment.execution, trainer.world
    cursor = Cursor(run.seed, data.batch, progress.step, world.rank, world.size, progress.data)
    meter, health = Meter(world), Health(experiment, trainer.players, progress.step)
    outputs = Outputs(experiment, trainer, folder)

    with ExitStack() as stack:
        stack.enter_context(threads_for(step_work(experiment, world.size)))
        batches = stack.enter_context(closing(data.source.batches(cursor)))
        signalled = stack.enter_context(deferred_signals(world))
        logs = Logs(folder, progress.step, run.steps, data.batch) if world.first else NoLogs()
        stack.callback(logs.close)
        if progress.step == 0 and outputs.evaluates_at(0):
            logs.write(0, outputs.evaluate(0))

        for step in range(progress.step, run.steps):
            started = time.perf_counter()
            player, numbers = trainer.step(step, trainer.micro_batches(step, next(batches)))
            meter.add(player, numbers)
            logs.advance()

            done, signal = step + 1, signalled()
            saving = bool(signal) or done == run.steps or done % execution.checkpoint_every == 0
            logged = saving or outputs.evaluates_at(done) or done % execution.log_every == 0
            row = meter.flush() if logged else {}
            progress.step, progress.seconds = done, progress.seconds + time.perf_counter() - started
            if outputs.evaluates_at(done):
                row |= outputs.evaluate(done)
            if logged:
                logs.write(done, row)
                health.check(done, row)
                checkpoints.wait(only_if_done=True)
            if saving and not health.stumbling():
                logs.flush()
                progress.data = world.gather(batches.state())
                checkpoints.save(progress, trainer.state(), trainer.layout.shards, outputs.model_writer())
            if signal:
                break
            if outputs.previews_at(done):
                logs.picture(done, outputs.preview(done))

        checkpoints.wait()
        saved = checkpoints.step == progress.step
        if (signal := signalled()) and saved:
            logger.warning(f"Saved at step {progress.step} and stopped. Repeat the command to resume.")
        if signal:
            raise Interrupted(signal)
    outputs.finish(progress, model_written=saved)
