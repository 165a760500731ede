"""The best model that a run has scored: `best.safetensors`, and its scores."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor, nn

from cafm.core.state_dicts import tensors_of
from cafm.evaluation import Evaluation, Scores
from cafm.evaluation.scores import differences
from cafm.models.files import MODEL_FILE, is_whole
from cafm.parallel.sharded import assign, local
from cafm.parallel.world import World
from cafm.training import folder as files
from cafm.utils.files import copy_file
from cafm.utils.precision import CPU


class BestModel:
    """Keeps the best model in a run's folder. All ranks call its methods together, except `publish`."""

    def __init__(self, folder: Path, world: World) -> None:
        self.world, self.folder = world, folder
        self.path, self.record = folder / files.BEST_MODEL_FILE, folder / files.BEST_SCORES_FILE
        self.scores()  # a damaged record must fail now

    def scores(self) -> Scores | None:
        """Return its scores, if there is such a model."""
        exists = self.world.on_first(lambda: self.record.exists() and self.path.exists())
        return self.world.on_first(Scores.load, self.record) if exists else None

    def forget_if_damaged(self) -> None:
        """Drop the scores of a model that cannot be read, so that it is replaced and never published."""
        if not self.world.on_first(is_whole, self.path):
            self.world.on_first(lambda: self.record.unlink(missing_ok=True))

    def offer(
        self, scores: Scores, evaluation: Evaluation, writer: Callable[[str], Callable[[], None]], first: bool
    ) -> None:
        """Keep the model that `writer` saves under a name, if it is the `first` or none has been better."""
        best = None if first else self.scores()
        comparable = best and not differences({"best": best, "now": scores})
        if not (best and comparable) or evaluation.as_loss(scores) < evaluation.as_loss(best):
            self.world.on_first(writer(files.BEST_MODEL_FILE))
            self.world.on_first(scores.save, self.record)

    def publish(self) -> None:
        """Make it the run's model."""
        copy_file(self.path, self.folder / MODEL_FILE)


@contextmanager
def borrowed_weights(network: nn.Module, values: Mapping[str, Tensor]) -> Iterator[None]:
    """Give a network other weights inside the block."""
    tensors = tensors_of(network)
    kept = {name: local(tensor).to(CPU, copy=True) for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        assign(tensor, values[name])
    try:
        yield
    finally:
        for name, tensor in tensors_of(network).items():
            local(tensor).copy_(kept[name])
