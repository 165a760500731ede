"""What a run's folder already holds, compared with the run that is asked for. Only the first rank uses this."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from cafm.config.config import Config
from cafm.models.files import MODEL_FILE, is_whole
from cafm.training import folder as files
from cafm.training.checkpoints import saved_checkpoints
from cafm.training.inputs import DATA, INIT, Inputs, changed_inputs, continued
from cafm.training.length import abandon, checkpoints_past, keep_finished
from cafm.training.modules import copy_modules, require_room
from cafm.utils.errors import UsageError, require
from cafm.utils.files import remove_partial_files


@dataclass
class History:
    folder: Path
    config: Config
    recorded: Inputs
    current: Inputs
    changed: list[str]  # the inputs that differ, all of which the user has accepted

    @classmethod
    def read(cls, folder: Path, config: Config, current: Inputs, accept: Collection[str]) -> "History":
        """Refuses a folder that holds another run, or this one on other inputs."""
        saved, recorded, changed = files.saved_config(folder), Inputs.read(folder, config), []
        if saved:
            moved = recorded.location_keys(current.digests)
            files.require_same_run(folder, saved, config, moved)
        if saved and (saved_checkpoints(folder) or (folder / MODEL_FILE).exists()):  # else it starts afresh
            changed = changed_inputs(folder, recorded, current, accept)
        require_room(folder, config, recorded.digests)
        return cls(folder, config, recorded, current, changed)

    def is_complete(self, steps: int, scored: bool) -> bool:
        summary = files.read_summary(self.folder)
        if not summary or summary["steps"] != steps or self.changed:
            return False
        scores_are_whole = not scored or files.read_scores(self.folder / files.SCORES_FILE) is not None
        return scores_are_whole and is_whole(self.folder / MODEL_FILE)

    def make_resumable(self, steps: int, accept: Collection[str]) -> None:
        """Leave no checkpoint beyond `steps`. Refuses to train over a model that has no checkpoint."""
        folder, model = self.folder, self.folder / MODEL_FILE
        if model.exists() and not saved_checkpoints(folder):
            require(
                is_whole(model),
                f"{model} is damaged, and there is no checkpoint to rebuild it from. {files.ELSEWHERE}",
            )
            raise UsageError(
                f"{folder} has a model but no checkpoint to continue from. To go on from its weights, set "
                f"INIT={folder} and choose another folder with --out."
            )
        abandon(folder, checkpoints_past(folder, steps, accept))

    def begin(self, step: int, steps: int) -> None:
        """Make the folder describe the run that now goes on from `step` to `steps`."""
        folder, summary = self.folder, files.read_summary(self.folder)
        remove_partial_files(folder)
        if summary and summary["steps"] == step < steps:
            keep_finished(folder, step)
        if not (summary and summary["steps"] == step == steps) or self.changed:
            files.set_results_aside(folder)
        if set(self.changed) - {DATA, INIT}:  # the others may all change how a model samples or scores
            files.set_comparisons_aside(folder, step)
        files.write_config(folder, self.config)
        copy_modules(folder, self.config, step)
        inputs = continued(self.recorded, self.current, self.changed, step) if step else self.current
        inputs.write(folder)
