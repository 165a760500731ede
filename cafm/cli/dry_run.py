"""`cafm check`: everything that a run or a study does before its first step, and what it will cost."""

from collections.abc import Iterator
from contextlib import closing

from cafm.config.config import Config
from cafm.core.contracts.data import Cursor
from cafm.parallel.world import World
from cafm.studies.plan import Plan, is_study
from cafm.training.branch import Branch, branch_of, continuing, pin_init
from cafm.training.costs import outline
from cafm.training.experiment import Experiment, assemble
from cafm.training.inputs import identify
from cafm.training.memory import estimate, estimate_storage, in_units
from cafm.training.previews import load_decoder
from cafm.training.start import starting_values
from cafm.utils.errors import counted
from cafm.utils.precision import CPU


def dry_run(config: Config, ranks: int) -> Iterator[str]:
    """Build a run or a study as for `ranks` devices, and yield what was found, a paragraph at a time."""
    missing: dict[str, None] = {}  # an ordered set of the settings that still need a value
    if is_study(config):
        plan, shown = Plan(config), set()
        for job, experiment in plan.rehearse():
            missing |= dict.fromkeys(str(binding.key) for binding in job.starting_from(None).missing)
            if job.group not in shown:  # its other seeds cost the same
                shown.add(job.group)
                start = f" (from {job.parent.group})" if job.parent else ""
                yield f"{job.group}{start}: {_check_run(experiment, ranks, 'DATA' not in missing)}"
        yield f"{len(plan.jobs)} runs in all."
    elif location := branch_of(config):
        branch = Branch.find(location)
        config = continuing(config, branch.config)
        missing = dict.fromkeys(str(binding.key) for binding in config.missing)
        experiment = assemble(config, branch.config)
        inputs = identify(experiment, experiment.usage.effective(), World(CPU))
        pin_init(experiment, branch.inputs, inputs)
        branch.begin(experiment, inputs)
        yield _check_run(experiment, ranks, "DATA" not in missing)
    else:
        missing = dict.fromkeys(str(binding.key) for binding in config.missing)
        yield _check_run(assemble(config), ranks, "DATA" not in missing)
    yield f"Still to be set: {', '.join(missing)}." if missing else "Ready to train."


def _check_run(experiment: Experiment, ranks: int, has_data: bool) -> str:
    lines = [outline(experiment, ranks)]
    if has_data:
        info = experiment.data.info
        cursor = Cursor(experiment.run.seed, experiment.micro_batch(ranks))
        with closing(experiment.data.source.batches(cursor)) as batches:
            fields = next(batches)
        count = counted(info.count, "sample") if info.count else "size unknown"
        lines.append(
            f"data: {count}, {counted(info.classes, 'class')}; read a batch of {tuple(fields['x'].shape)}"
        )
        shape = tuple(experiment.data.round_trip(fields[:1]).shape[1:])
        if info.buckets:  # the model draws squares, whatever this batch's shape
            shape = (shape[0], *info.shape[1:])
        if evaluation := experiment.evaluation:
            lines.append(f"reference: {evaluation.check(shape, CPU, experiment.data.arrays)}")
        if experiment.execution.preview_every:
            load_decoder(experiment.run.sampling.decoding(experiment.data.codec), experiment.data.shape, CPU)
    starting_values(experiment)
    storage = estimate_storage(experiment, ranks)
    lines += [
        f"memory on each device: about {estimate(experiment, ranks)}",
        f"host memory while saving: about {in_units(storage.host)} more on a node",
        f"disk: up to {in_units(storage.disk)}, with checkpoints of {in_units(storage.checkpoint)} each",
    ]
    return "\n  ".join(lines)
