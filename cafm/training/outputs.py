"""What a run makes of its averaged generator: model files, scores and previews. All ranks take part."""

import json
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

from PIL import Image

from cafm.contracts.training import DISCRIMINATOR
from cafm.evaluation import Scores
from cafm.files import replacing
from cafm.randomness import seeded
from cafm.threads import threads_for
from cafm.training.checkpoints import Progress
from cafm.training.experiment import Experiment
from cafm.training.folder import BEST_MODEL_FILE, BEST_SCORES_FILE, SCORES_FILE, preview_path, write_summary
from cafm.training.logs import Row
from cafm.training.previews import Previews, load_decoder
from cafm.training.trainer import Trainer
from cafm.weights.files import MODEL_FILE, card_of, write_model
from cafm.weights.tensors import gathered


class Outputs:
    def __init__(self, experiment: Experiment, trainer: Trainer, folder: Path) -> None:
        self.experiment, self.trainer, self.folder = experiment, trainer, folder
        self.run, self.world, self.model = experiment.run, trainer.world, trainer.model
        self.previews = Previews(experiment.data, self.model, experiment.execution.previews)
        self.card = card_of(self.model)
        json.dumps(self.card)  # a component that cannot be stored must fail now, not at the first save
        self.evaluation = experiment.evaluation
        self.scores: dict[int, Scores] = {}
        if self.evaluation:
            self.evaluation.prepare(self.model)
        if experiment.execution.preview_every:
            load_decoder(self.model.decoder, self.model.shape, self.world.device)

    def evaluates_at(self, step: int) -> bool:
        every = self.evaluation and self.evaluation.every
        return bool(every and (step % every == 0 or step == self.run.steps))

    def evaluate(self, step: int) -> Row:
        """Score the model, and keep it as `best.safetensors` if none has been better."""
        assert self.evaluation
        with threads_for(math.inf):  # an extractor may be far larger than G
            scores = self.evaluation.score(self.model)
        self.scores = {step: scores}
        record = self.folder / BEST_SCORES_FILE
        best = self.world.on_first(lambda: Scores.load(record) if step and record.exists() else None)
        if best is None or self.evaluation.badness(scores) < self.evaluation.badness(best):
            self.world.on_first(self.model_writer(BEST_MODEL_FILE))
            self.world.on_first(partial(scores.save, record))
        return {f"evaluation/{name}": value for name, value in scores.values.items()}

    def previews_at(self, step: int) -> bool:
        every = self.experiment.execution.preview_every
        return bool(every and (step % every == 0 or step == self.run.steps))

    def preview(self, step: int) -> Image.Image:
        self.trainer.activate(None)
        judge = self.trainer.players.get(DISCRIMINATOR)
        with seeded(self.world.device, self.run.seed, "preview"), threads_for(math.inf):
            picture = self.previews.draw(step, judge.model if judge else None)
        self.world.on_first(partial(self._save_preview, step, picture))
        return picture

    def model_writer(self, name: str = MODEL_FILE) -> Callable[[], None]:
        """Copy the weights now. The result writes them, and may do so in the background."""
        tensors = gathered(self.model.generator.network, keep=self.world.first)
        return partial(write_model, self.folder / name, tensors, self.card)

    def finish(self, progress: Progress, model_written: bool) -> None:
        """Complete the folder, also where an earlier job was killed after its last checkpoint."""
        step = progress.step
        if not model_written:
            self.world.on_first(self.model_writer())
        if self.previews_at(step) and not self.world.on_first(preview_path(self.folder, step).exists):
            self.preview(step)
        if self.evaluation:
            scores = self.scores.get(step) or self.evaluation.score(self.model)
            self.world.on_first(partial(scores.save, self.folder / SCORES_FILE))
        summary = {
            "steps": step,
            "updates": dict(self.experiment.updates),
            "seconds": round(progress.seconds, 1),
        }
        self.world.on_first(partial(write_summary, self.folder, summary))

    def _save_preview(self, step: int, picture: Image.Image) -> None:
        path = preview_path(self.folder, step)
        with replacing(path) as file:
            picture.save(file)
        if overview := self.previews.overview(sorted(path.parent.glob("step-*.png"))):
            overview.save(path.with_name("overview.png"))
