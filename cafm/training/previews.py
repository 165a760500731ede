"""Pictures of a model in training, always from the same noise."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from tensordict import TensorDict
from torch import Tensor, nn
from torch.nn import functional

from cafm.core.contracts.data import ArrayInfo, Codec
from cafm.models.conditions import with_fields
from cafm.models.model import Model
from cafm.training.data import Data
from cafm.utils.errors import UsageError
from cafm.utils.pictures import grid

POINTS = 2000  # in a plot of vectors
ARRAYS = 8  # in a plot of signals, fields or clips
SEARCHED = 2000  # real samples among which examples of each class are sought


class Previews:
    """Draws a grid of images, or a plot of other data. `count` is the number of samples, or None for the default."""

    def __init__(self, data: Data, model: Model, count: int | None) -> None:
        self.data, self.model, self.count = data, model, count
        self._batches: dict[int, TensorDict] = {}

    def draw(self, step: int, discriminator: nn.Module | None) -> Image.Image:
        """Draw the model as it is now. One-dimensional data also shows the discriminator's value."""
        count = self.count or preview_count(self.data, self.model.device)
        conditions: Sequence[Any] = self.model.conditioner.examples(count)
        if self.model.fields:
            conditions = with_fields(self.model.conditioner, None, self._first(count))
        if self.data.has_images and self.model.fields:
            return self._beside_fields(self._first(count), conditions)
        if self.data.has_images:
            return grid(self.model.sample(conditions))
        if arrays := self.data.arrays:
            return self._plot_arrays(arrays, self._first(count), conditions, step)
        from cafm.training import plots  # matplotlib is slow to import

        if self.data.shape == (1,):
            return plots.flow_in_one_dimension(self.model, discriminator, self._real, conditions, step)
        return plots.scatter(self._real, self.model.sample(conditions).cpu(), step)

    def overview(self, paths: Sequence[Path]) -> Image.Image | None:
        """Put up to six previews of vectors side by side, from early in training to now. Other data gets none."""
        if self.data.has_images or self.data.arrays:
            return None
        chosen = sorted({round(i * (len(paths) - 1) / 5) for i in range(6)})
        panels = []
        for index in chosen:
            with suppress(OSError):  # a damaged preview must not stop the run
                panels.append(np.asarray(Image.open(paths[index])))
        return Image.fromarray(np.hstack(panels))

    def _beside_fields(self, batch: TensorDict, conditions: Sequence[Any]) -> Image.Image:
        """Show each sample between its images and masks, on the left, and the real sample, on the right."""
        real = self.data.round_trip(batch)
        model = self.model.with_size(*real.shape[2:]) if self.data.info.buckets else self.model
        maps = [name for name, field in model.fields.items() if field["kind"] != "array"]
        parts = [*(_as_picture(batch[name], real) for name in maps), model.sample(conditions).cpu(), real]
        channels = max(part.shape[1] for part in parts)
        tiles = torch.stack([part.expand(-1, channels, -1, -1) for part in parts], dim=1).flatten(0, 1)
        return grid(tiles, len(parts) * math.ceil(math.sqrt(len(batch) / len(parts))))

    def _plot_arrays(
        self, arrays: ArrayInfo, batch: TensorDict, conditions: Sequence[Any], step: int
    ) -> Image.Image:
        from cafm.evaluation.array_plots import plot_arrays  # matplotlib is slow to import

        if self.model.conditioner.classes and not self.model.fields:
            conditions = batch["label"].tolist()  # in the data's proportions
        sets = {"data": self.data.round_trip(batch), "generated": self.model.sample(conditions).cpu()}
        return plot_arrays({name: x.numpy() for name, x in sets.items()}, arrays, f"step {step:,}")

    def _first(self, count: int) -> TensorDict:
        if count not in self._batches:
            self._batches[count] = self.data.first_samples(count)
        return self._batches[count]

    @property
    def _real(self) -> Tensor:
        return self.data.round_trip(self._first(POINTS))


def _as_picture(x: Tensor, like: Tensor) -> Tensor:
    """Enlarge a field (B, C, h, w) to the size of `like`, with its values spread over [−1, 1]."""
    x = (x if x.shape[1] == 3 else x[:, :1]).float()
    x = 2 * (x - x.min()) / (x.max() - x.min()).clamp(min=1e-12) - 1
    return functional.interpolate(x, like.shape[2:])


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
    if not data.has_images:
        return ARRAYS if data.arrays and len(data.shape) > 1 else POINTS
    if math.prod(data.info.shape) <= 3 * 32 * 32:
        return 48 if data.info.fields else 100
    return 16 if device.type == "cuda" else 4


def real_picture(data: Data, count: int) -> Image.Image:
    """Arrange real images like a preview, class for class where there are few classes."""
    few_classes = data.info.classes and 0 < data.conditioner.classes <= count
    fields = data.first_samples(SEARCHED if few_classes and count >= 100 else count)
    unused = list(range(len(fields)))
    labels = fields["label"].tolist() if few_classes else [None] * len(fields)
    chosen = []
    for wanted in data.conditioner.examples(count):
        chosen.append(next((index for index in unused if labels[index] == wanted), unused[0]))
        unused.remove(chosen[-1])
    return grid(data.round_trip(fields[chosen]))
