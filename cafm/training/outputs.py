"""What a run makes of its EMA generator: model files, scores and previews."""

import json
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

from cafm.core.contracts.training import DISCRIMINATOR, GENERATOR
from cafm.core.state_dicts import tensors_of
from cafm.core.stored import StoredModel
from cafm.evaluation import Scores
from cafm.evaluation.cache import digest
from cafm.evaluation.identity import code_of_model
from cafm.models.files import EXTRAS, MODEL_FILE, card_of, digest_of, is_whole, read_weights, write_model
from cafm.parallel.sharded import gathered
from cafm.training import folder as files
from cafm.training.best_model import BestModel, borrowed_weights
from cafm.training.checkpoint_files import Progress
from cafm.training.experiment import Experiment
from cafm.training.inputs import INIT, Inputs
from cafm.training.meter import LogRow
from cafm.training.previews import Previews, load_decoder
from cafm.training.score_report import report_scores, write_comparison
from cafm.training.start import completed, generator_values
from cafm.training.trainer import Trainer
from cafm.utils.errors import UsageError
from cafm.utils.files import replacing
from cafm.utils.randomness import seeded
from cafm.utils.threads import threads_for

logger = logging.getLogger(__name__)


class Outputs:
    """Writes a run's model files, scores and previews. All ranks call its methods together."""

    def __init__(self, experiment: Experiment, trainer: Trainer, folder: Path) -> None:
        self.experiment, self.trainer, self.folder = experiment, trainer, folder
        self.run, self.world, self.model = experiment.run, trainer.world, trainer.model
        self.previews = Previews(experiment.data, self.model, experiment.execution.previews)
        self.card = card_of(self.model)
        json.dumps(self.card)  # a component that cannot be stored must fail now, not at the first save
        self.evaluation = experiment.evaluation
        self.scores: dict[int, Scores] = {}
        # Digests of how models are scored, and of how they are then ranked.
        self.scoring = self.evaluation.prepare(self.model) if self.evaluation else None
        self.ranking = digest(self.scoring, self.evaluation.best if self.evaluation else None)
        self.best, self.stopping = BestModel(folder, self.world), self.run.stopping
        if experiment.execution.preview_every:
            load_decoder(self.model.decoder, self.model.shape, self.world.device)

    @property
    def stopped(self) -> bool:
        """Whether the run's gains have ended, so that it stops before its last step."""
        return bool(self.stopping and self.stopping.reason)

    def evaluates_at(self, step: int) -> bool:
        """Whether the model is scored after `step` steps."""
        is_due = self._is_due(step, self.evaluation.every if self.evaluation else None)
        return is_due and (not self.stopping or self.stopping.changed)

    def score_start(self, step: int) -> LogRow:
        """Score the starting weights, to be compared with the result, and return what there is to log.

        Fresh weights are scored only for a curve. INIT's scores are reused if its own run measured them alike.
        """
        start = self.experiment.start
        if step:
            self._score_earlier_models(step)
            return {}
        if self.stopping:
            self.stopping.reset(self.ranking)
        if not self.evaluation or not (start or self.evaluation.every):
            return {}
        scores = self.world.on_first(self._known_start_scores) or self._score()
        self.world.on_first(scores.save, self.folder / files.START_SCORES_FILE)
        if self.stopping and self.previews_at(0):
            self.preview(0)
        return self._keep_if_best(scores, first=True) if self.evaluation.every else {}

    def evaluate(self, step: int) -> LogRow:
        """Score the model, and keep it as `best.safetensors` if none has been better."""
        self.scores = {step: self._score()}
        return self._keep_if_best(self.scores[step])

    def previews_at(self, step: int) -> bool:
        """Whether a preview is drawn after `step` steps."""
        return self._is_due(step, self.experiment.execution.preview_every)

    def preview(self, step: int) -> Image.Image:
        """Draw and save the preview of `step`."""
        self.trainer.activate(None)
        discriminator = self.trainer.players.get(DISCRIMINATOR)
        with seeded(self.world.device, self.run.seed, "preview"), threads_for(math.inf):
            picture = self.previews.draw(step, discriminator.model if discriminator else None)
        self.world.on_first(self._save_preview, step, picture)
        return picture

    def model_writer(self, name: str = MODEL_FILE) -> Callable[[], None]:
        """Copy the weights now, and return a function that writes them. It may be called in the background."""
        if self.stopping and name == MODEL_FILE:
            return self.best.publish
        tensors = gathered(self.model.generator.network, keep=self.world.first)
        tensors |= {EXTRAS + name: tensor for name, tensor in self.trainer.extras.items()}
        return partial(write_model, self.folder / name, tensors, self.card)

    def finish(self, progress: Progress, model_written: bool) -> None:
        """Complete the folder, also where an earlier job was killed after its last checkpoint."""
        step = progress.step
        if not model_written:
            self.world.on_first(self.model_writer())
        if self.stopping:
            self._show_best(step)
        elif self.previews_at(step) and not self.world.on_first(files.preview_path(self.folder, step).exists):
            self.preview(step)
        summary: dict[str, Any] = {"steps": step, "seconds": round(progress.seconds, 1)}
        if self.stopping and self.stopping.reason:
            summary["stopped"] = True
            logger.info(f"The run stopped at step {step:,}, since {self.stopping.reason}.")
        summary["updates"] = updates = self.trainer.updates()
        if self.experiment.updates is None or not updates[GENERATOR]:  # otherwise the outline has said it
            logger.info(
                f"Updates: {', '.join(f'{count:,} of the {name}' for name, count in updates.items())}."
            )
        if self.evaluation:
            kept = self.world.on_first(files.read_scores, self.folder / files.SCORES_FILE)
            best = self.best.scores() if self.stopping else None
            scores = kept or best or self.scores.get(step) or self._score()
            self.world.on_first(scores.save, self.folder / files.SCORES_FILE)
            self.world.on_first(report_scores, self.folder, scores, self.evaluation.best, bool(best))
            summary["scoring"] = None if kept else self.world.on_first(self._scoring_of)
        self.world.on_first(files.write_summary, self.folder, summary)

    def _is_due(self, step: int, every: int | None) -> bool:
        return bool(every and (step % every == 0 or step == self.run.steps))

    def _score(self) -> Scores:
        assert self.evaluation
        with threads_for(math.inf):  # an extractor may be far larger than G
            return self.evaluation.score(self.model)

    def _score_earlier_models(self, step: int) -> None:
        """Make up for scores that a continued run lacks, as a branch does, or one that is now scored in another way.

        Under `stopping`, INIT, the result so far and the latest weights then compete anew. Only a later checkpoint
        records that they have, so a run that is killed before it repeats this.
        """
        if not (evaluation := self.evaluation):
            return
        if self.stopping:
            self.best.forget_if_damaged()
            branch = self.world.on_first(self._inputs).branch
            origin = Path(branch["run"]) if branch and branch["step"] == step else None
            if origin or self.stopping.ranking != self.ranking or not self.best.scores():
                losses = []
                for scores in self._score_contestants(origin, step):
                    self.best.offer(scores, evaluation, self.model_writer, first=False)
                    losses.append(evaluation.as_loss(scores))
                self.stopping.reset(self.ranking)
                self.stopping.record(min(losses))
        if not self.world.on_first((self.folder / files.START_SCORES_FILE).exists):
            list(self._score_init())

    def _score_contestants(self, origin: Path | None, step: int) -> Iterator[Scores]:
        """Score INIT, the result so far and the latest weights. The model has those of each as it is yielded."""
        yield from self._score_init()
        run = origin or self.folder
        if self.world.on_first(_has_result_at, run, step):
            with borrowed_weights(self.model.generator.network, read_weights(run / MODEL_FILE).tensors):
                yield self._score()
        yield self._score()

    def _score_init(self) -> Iterator[Scores]:
        """Yield INIT's scores, if it still exists, while the model has its weights."""
        network, values = self.model.generator.network, self._init_values()
        if all(self.world.gather(values.keys() >= tensors_of(network).keys())):
            with borrowed_weights(network, values):
                self.world.on_first((scores := self._score()).save, self.folder / files.START_SCORES_FILE)
                if self.stopping and self.previews_at(0):
                    self.preview(0)
                yield scores

    def _inputs(self) -> Inputs:
        return Inputs.read(self.folder, self.experiment.usage.config)

    def _init_values(self) -> dict[str, Tensor]:
        """Read the weights that G began with, or none if INIT is gone or has changed."""
        with suppress(UsageError):
            if self.run.init:
                init, inputs = read_weights(self.run.init), self._inputs()
                was_replaced = any(entry["input"] == INIT for entry in inputs.accepted)
                if inputs.digests.get(INIT) == digest_of(init) and not was_replaced:
                    whole = completed(init, self.experiment)
                    return generator_values(whole, self.model.generator.network, self.experiment)
        return {}

    def _show_best(self, step: int) -> None:
        """Draw the best model as the last preview, and beside the start's samples from the same noise."""
        if not self.experiment.execution.preview_every:
            return
        with borrowed_weights(self.model.generator.network, read_weights(self.best.path).tensors):
            after = self.preview(step)
        self.world.on_first(write_comparison, self.folder, after)

    def _known_start_scores(self) -> Scores | None:
        """Return the final scores of INIT's run, if that is this very model and was scored in the same way."""
        start = self.experiment.start
        if not start or start.path.name != MODEL_FILE or start.card != json.loads(json.dumps(self.card)):
            return None
        if (files.read_summary(start.path.parent) or {}).get("scoring") != self._scoring_of(start):
            return None
        return files.read_scores(start.path.with_name(files.SCORES_FILE))

    def _scoring_of(self, model: StoredModel | None = None) -> str:
        """Return a digest of all that the scores of a model, by default this run's, depend on."""
        return digest(self.scoring, digest_of(model or read_weights(self.folder)), code_of_model(self.model))

    def _keep_if_best(self, scores: Scores, first: bool = False) -> LogRow:
        assert self.evaluation
        self.best.offer(scores, self.evaluation, self.model_writer, first)
        if self.stopping:
            self.stopping.record(self.evaluation.as_loss(scores))
        return {f"evaluation/{name}": value for name, value in scores.values.items()}

    def _save_preview(self, step: int, picture: Image.Image) -> None:
        path = files.preview_path(self.folder, step)
        with replacing(path) as file:
            picture.save(file)
        if overview := self.previews.overview(sorted(path.parent.glob("step-*.png"))):
            with replacing(path.with_name("overview.png")) as file:
                overview.save(file)


def _has_result_at(run: Path, step: int) -> bool:
    """Whether a run's model file is whole, and belongs to the checkpoint of `step`."""
    is_latest = files.saved_checkpoints(run)[-1:] == [files.checkpoint_path(run, step)]
    return is_latest and is_whole(run / MODEL_FILE)
