"""Extractors that need no download."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

import cafm
from cafm.data.statistics import ArrayStatistics
from cafm.evaluation import cache
from cafm.evaluation.samples import Samples
from cafm.parallel.share import Share
from cafm.utils.errors import require
from cafm.utils.precision import CPU, arithmetic
from cafm.utils.randomness import seeded


@cafm.register("extractor")
class Identity:
    """The samples themselves, for vectors and tiny images. Images are mapped to [−1, 1]."""

    digest = cache.digest("Identity")
    metrics = ("Frechet", "PrecisionRecall")

    def __call__(self, samples: Tensor) -> dict[str, Tensor]:
        return {"vectors": _floats(samples).flatten(1)}


@cafm.register("extractor")
@dataclass
class ZScores:
    """Tables and arrays, with each channel standardised by the reference, so that all count alike.

    A sample with more than `features` values is reduced to that many by a fixed random projection.
    """

    features: int = 512
    metrics = ("Frechet", "PrecisionRecall")

    def fit(self, reference: Samples) -> None:
        """Measure the reference's channels."""
        require(self.features >= 1, "ZScores.features must be at least 1.")
        self.standardize = _Standardizer(reference)
        count, random = math.prod(reference.shape), np.random.RandomState(0)
        self.order = torch.from_numpy(random.permutation(count))
        self.signs = torch.from_numpy(random.choice([-1, 1], count)).float()
        self.digest = cache.digest(self, self.standardize.mean.float(), self.standardize.std.float())

    def __call__(self, samples: Tensor) -> dict[str, Tensor]:
        require(hasattr(self, "order"), "ZScores has not been fitted. Use it through an Evaluation.")
        x = self.standardize(samples).flatten(1)
        if x.shape[1] > self.features:  # sums of values with random signs keep distances on average
            x = x[:, self.order.to(x.device)] * self.signs.to(x.device)
            x = functional.pad(x, (0, -x.shape[1] % self.features)).view(len(x), -1, self.features).sum(1)
        return {"vectors": x}


class _Standardizer:
    """Maps samples to (x − mean) / std with the reference's statistics, in float32 and with channels first."""

    def __init__(self, reference: Samples) -> None:
        batches = reference.read(Share(reference.count, min(reference.count, reference.batch)))
        statistics = ArrayStatistics(batch.x.numpy() for batch in batches)
        self.axis = 0 if len(reference.shape) == 1 else statistics.channel_axis()
        self.mean, self.std = map(torch.from_numpy, statistics.by_channel(self.axis))

    def __call__(self, samples: Tensor) -> Tensor:
        x = samples[..., None] if self.axis is None else samples.movedim(self.axis + 1, -1)
        x = (x - self.mean.to(x.device)) / self.std.where(self.std > 0, 1).to(x.device)
        return x.float().movedim(-1, 1)


@cafm.register("extractor")
@dataclass
class Classifier:
    """The last hidden layer of a small network, trained on up to `examples` of the labelled reference.

    Training takes seconds, always gives the same weights on one machine, and is cached by the data's content.
    Images are first reduced to at most `size` pixels a side, and other arrays are standardised.
    """

    features: int = 64
    steps: int = 600
    examples: int = 50_000
    size: int = 32
    metrics = ("Frechet", "UnitFrechet", "Accuracy", "PrecisionRecall")

    def __post_init__(self) -> None:
        least = min(self.features, self.steps, self.examples, self.size)
        require(least >= 1, "Classifier's features, steps, examples and size must be at least 1.")

    def fit(self, reference: Samples) -> None:
        """Train the network on the reference, or load it from the cache."""
        require(
            reference.labelled,
            f"Classifier learns from the reference's labels, but {reference.name} has none. "
            "Use labelled data, or the extractor Identity, Inception or DINOv2.",
        )
        places = (file.parts[-2:] for file in reference.files)  # an image's class is in its path
        key = cache.digest(self, reference.digest(), reference.labels, *places)
        self.standardize = _Standardizer(reference) if reference.arrays else _floats
        key = cache.digest(key, "standardised") if reference.arrays else key
        blank = self._downscaled(torch.zeros(1, *reference.shape))
        with seeded(CPU, "classifier"):
            if reference.cacheable and (stored := cache.load(key)):
                self.network = self._network(blank, classes=len(stored["1.bias"]))
                self.network.load_state_dict(stored)
            else:
                x, labels = reference.subset(self.examples, self._downscaled)
                assert labels is not None
                require(
                    labels.min() >= 0, f"{reference.name} has negative labels. Number the classes from 0."
                )
                self.network = self._network(blank, classes=int(labels.max()) + 1)
                self._train(x, labels)
                if reference.cacheable:
                    cache.save(key, self.network.state_dict())
        self.digest = cache.digest(self.size, *self.network.state_dict().values())

    def __call__(self, samples: Tensor) -> dict[str, Tensor]:
        require(hasattr(self, "network"), "Classifier has not been fitted. Use it through an Evaluation.")
        body, head = self.network.to(samples.device)
        vectors = body(self._downscaled(samples))
        logits = head(vectors)
        return {"vectors": vectors, "logits": logits, "predictions": logits.argmax(1)}

    def _downscaled(self, samples: Tensor) -> Tensor:
        x = self.standardize(samples)
        if x.ndim != 4:
            return x.flatten(1)
        if max(x.shape[2:]) > self.size:
            x = functional.adaptive_avg_pool2d(x, (min(x.shape[2], self.size), min(x.shape[3], self.size)))
        return x.to(memory_format=torch.channels_last)

    def _network(self, x: Tensor, classes: int) -> nn.Sequential:
        if x.ndim == 4:
            body = nn.Sequential(*_block(x.shape[1], 16), *_block(16, 32), nn.Flatten())
        else:
            body = nn.Sequential(nn.Linear(x.shape[1], 128), nn.ReLU())
        body += nn.Sequential(nn.Linear(body(x[:1]).shape[1], self.features), nn.ReLU())
        return nn.Sequential(body, nn.Linear(self.features, classes))

    @torch.enable_grad()
    def _train(self, x: Tensor, labels: Tensor) -> None:
        optimizer = torch.optim.Adam(self.network.parameters(), fused=True)
        with _one_thread(), arithmetic(CPU):
            for step in range(self.steps):
                optimizer.param_groups[0]["lr"] = 5e-3 * (1 - step / self.steps)
                chosen = torch.randint(len(x), (64,))
                functional.cross_entropy(self.network(x[chosen]), labels[chosen]).backward()
                optimizer.step()
                optimizer.zero_grad()


def _block(channels: int, width: int) -> list[nn.Module]:
    convolution = nn.Conv2d(channels, width, 3, padding=1).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return [convolution, nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()]


def _floats(samples: Tensor) -> Tensor:
    return samples / 127.5 - 1 if samples.dtype == torch.uint8 else samples.float()


@contextmanager
def _one_thread() -> Iterator[None]:
    """Use one thread. Sums split among several round differently, so weights would depend on the cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
