"""Pictures of a model in training, always from the same noise."""

import math
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from tensordict import TensorDict
from torch import Tensor, nn

from cafm.core.contracts.data import Codec, Cursor
from cafm.models.model import Model
from cafm.training.data import Data
from cafm.utils.errors import UsageError
from cafm.utils.pictures import grid, is_image

POINTS = 2000  # in a plot of vectors
SEARCHED = 2000  # real samples among which examples of each class are sought


class Previews:
    """Draws a grid of images, or for vectors a plot. `count` is the number of samples, or None for the default."""

    def __init__(self, data: Data, model: Model, count: int | None) -> None:
        self.data, self.model, self.count = data, model, count

    def draw(self, step: int, discriminator: nn.Module | None) -> Image.Image:
        """Draw the model as it is now. One-dimensional data also shows the discriminator's value."""
        count = self.count or preview_count(self.data, self.model.device)
        conditions = self.model.conditioner.examples(count)
        if is_image(self.data.info.shape):
            return grid(self.model.sample(conditions))
        from cafm.training import plots  # matplotlib is slow to import

        if self.data.shape == (1,):
            return plots.flow_in_one_dimension(self.model, discriminator, self._real, conditions, step)
        return plots.scatter(self._real, self.model.sample(conditions).cpu(), step)

    def overview(self, paths: Sequence[Path]) -> Image.Image | None:
        """Put up to six previews of vectors side by side, from early in training to now. Images get none."""
        if is_image(self.data.info.shape):
            return None
        chosen = sorted({round(i * (len(paths) - 1) / 5) for i in range(6)})
        panels = []
        for index in chosen:
            with suppress(OSError):  # a damaged preview must not stop the run
                panels.append(np.asarray(Image.open(paths[index])))
        return Image.fromarray(np.hstack(panels))

    @cached_property
    def _real(self) -> Tensor:
        return self.data.round_trip(_first_samples(self.data, POINTS))


def load_decoder(decoder: Codec, shape: tuple[int, ...], device: torch.device) -> None:
    """Load the previews' decoder now. A node without it must fail before the first step, not hours after it."""
    try:
        with torch.no_grad():
            decoder.decode(torch.zeros(1, *shape, device=device))
    except UsageError as error:
        raise UsageError(
            f"{error.message}\nThe run's previews need this decoder. Download it beforehand, choose another "
            "as Sampling.decoder, or set Execution.preview_every=None."
        ) from None


def preview_count(data: Data, device: torch.device) -> int:
    """Return how many samples a preview shows by default: fewer of large ones."""
    if not is_image(data.info.shape):
        return POINTS
    if math.prod(data.info.shape) <= 3 * 32 * 32:
        return 100
    return 16 if device.type == "cuda" else 4


def real_picture(data: Data, count: int) -> Image.Image:
    """Arrange real images like a preview, class for class where there are few classes."""
    few_classes = data.info.classes and 0 < data.conditioner.classes <= count
    fields = _first_samples(data, SEARCHED if few_classes and count >= 100 else count)
    unused = list(range(len(fields)))
    labels = fields["label"].tolist() if few_classes else [None] * len(fields)
    chosen = []
    for wanted in data.conditioner.examples(count):
        chosen.append(next((index for index in unused if labels[index] == wanted), unused[0]))
        unused.remove(chosen[-1])
    return grid(data.round_trip(fields[chosen]))


def _first_samples(data: Data, count: int) -> TensorDict:
    with closing(data.source.batches(Cursor(seed=0, batch=count))) as batches:
        return next(batches)
