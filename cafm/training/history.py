"""Compares what a run's folder already holds with the run that is asked for. Only the first rank does this."""

from collections.abc import Collection
from pathlib import Path

from cafm.config.config import Config
from cafm.config.differences import changes
from cafm.config.syntax import Key
from cafm.models.files import MODEL_FILE, is_whole
from cafm.training import folder as files
from cafm.training.branch import BRANCH
from cafm.training.inputs import DATA, INIT, REFERENCE, Inputs, changed_inputs
from cafm.training.length import keep_finished, rewind
from cafm.training.modules import copy_modules, require_room
from cafm.utils.errors import UsageError
from cafm.utils.files import remove_partial_files


class History:
    """The past of the run in `folder`. Constructing it refuses another run, or this one on other inputs."""

    def __init__(self, folder: Path, config: Config, current: Inputs, accept: Collection[str]) -> None:
        self.folder, self.config, self.current = folder, config, current
        saved, self.recorded = files.saved_config(folder), Inputs.read(folder, config)
        self.changed: list[str] = []  # the inputs that differ, all of which the user has accepted
        self.rescoring = False  # whether the settings of the scores differ
        if saved:
            files.require_same_run(folder, saved, config, self.recorded.location_keys(current.digests))
            if files.saved_checkpoints(folder) or (folder / MODEL_FILE).exists():  # else it starts afresh
                self.changed = changed_inputs(folder, self.recorded, current, accept)
                timing = (Key("", "Evaluation", "every"), *self.recorded.location_keys(current.digests))
                self.rescoring = REFERENCE in current.digests and any(
                    change.key not in timing for change in changes(saved, config, scoring=True)
                )
        require_room(folder, config, self.recorded.digests)

    def is_complete(self, steps: int, scored: bool) -> bool:
        """Whether the run has finished at `steps` on these inputs, and its model and any scores are whole."""
        summary = files.read_summary(self.folder)
        if not summary or not files.has_ended(summary, steps) or self.changed or self.rescoring:
            return False
        scores_are_whole = not scored or files.read_scores(self.folder / files.SCORES_FILE) is not None
        return scores_are_whole and is_whole(self.folder / MODEL_FILE)

    def make_resumable(self, steps: int, accept: Collection[str]) -> None:
        """Leave no checkpoint beyond `steps`, and refuse to train over a model that has no checkpoint."""
        folder, model = self.folder, self.folder / MODEL_FILE
        if files.saved_checkpoints(folder):
            rewind(folder, steps, accept)
        elif is_whole(model):
            raise UsageError(
                f"{folder} has a model but no checkpoint to continue from. To go on from its weights, set "
                f"INIT={folder} and choose another folder with --out."
            )
        elif model.exists():
            raise UsageError(
                f"{model} is damaged, and there is no checkpoint to rebuild it from. {files.ELSEWHERE}"
            )

    def begin(self, step: int, steps: int) -> None:
        """Make the folder describe the run that now goes on from `step` to `steps`."""
        folder, summary = self.folder, files.read_summary(self.folder)
        had_finished = summary and summary["steps"] == step
        remove_partial_files(folder)
        if had_finished and step < steps:
            keep_finished(folder, step)
        if not had_finished or step < steps or self.changed or self.rescoring:
            files.set_results_aside(folder)
        # The other inputs may all change how a model samples or scores.
        if self.rescoring or set(self.changed) - {DATA, INIT, BRANCH}:
            files.set_comparisons_aside(folder, step)
        files.write_config(folder, self.config)
        copy_modules(folder, self.config, step)
        resuming = files.saved_checkpoints(folder)
        inputs = self.recorded.continued(self.current, self.changed, step) if resuming else self.current
        inputs.write(folder)
