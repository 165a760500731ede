"""Numbers that compare generated features with a reference's."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

import cafm
from cafm.core.contracts.evaluation import Features
from cafm.evaluation.frechet import frechet_distance, moments_of
from cafm.utils.errors import require

SEED = 2020  # torch-fidelity's, so that both draw the same subsets


@cafm.register("metric")
class Frechet:
    """The Fréchet distance: `fid` with Inception, `fd_dinov2` with DINOv2, otherwise `fd`."""

    needs = needs_reference = ("moments",)

    def __call__(self, generated: Features, reference: Features) -> dict[str, float]:
        assert generated.moments and reference.moments
        return {generated.distance: frechet_distance(generated.moments, reference.moments)}


@cafm.register("metric")
class SpatialFrechet:
    """`sfid`: the Fréchet distance in Inception's spatial features."""

    needs = needs_reference = ("spatial_moments",)

    def __call__(self, generated: Features, reference: Features) -> dict[str, float]:
        assert generated.spatial_moments and reference.spatial_moments
        return {"sfid": frechet_distance(generated.spatial_moments, reference.spatial_moments)}


@cafm.register("metric")
class UnitFrechet:
    """`unit_fd`: 100 × the Fréchet distance of features of length 1. Higher contrast does not improve it."""

    needs = needs_reference = ("vectors",)

    def __call__(self, generated: Features, reference: Features) -> dict[str, float]:
        first, second = (moments_of(normalize(rows.double())) for rows in _vectors(generated, reference))
        return {"unit_fd": 100 * frechet_distance(first, second)}


@cafm.register("metric")
class Accuracy:
    """`accuracy`: the share of samples that the extractor assigns to the class they were drawn for."""

    needs = ("predictions", "labels")
    higher_is_better = True

    def __call__(self, generated: Features, reference: Features) -> dict[str, float]:
        assert generated.predictions is not None and generated.labels is not None
        return {"accuracy": float((generated.predictions == generated.labels).double().mean())}


@cafm.register("metric")
@dataclass
class InceptionScore:
    """`is`: exp of the mean KL(p(y|x) ‖ p(y)), averaged over random splits. It ignores the samples' order."""

    splits: int = 10
    needs = ("logits",)
    higher_is_better = True

    def __call__(self, generated: Features, reference: Features) -> dict[str, float]:
        assert generated.logits is not None
        logits, count = generated.logits.double(), len(generated.logits)
        require(
            1 <= self.splits <= count, f"{count} samples cannot fill InceptionScore's {self.splits} splits."
        )
        by_content = logits[logits.logsumexp(1).argsort()]  # so that the samples' order has no effect
        log_p = by_content[np.random.RandomState(SEED).permutation(count)].log_softmax(1)
        scores = []
        for split in log_p.tensor_split([i * count // self.splits for i in range(1, self.splits)]):
            log_marginal = split.logsumexp(0) - np.log(len(split))
            scores.append((split.exp() * (split - log_marginal)).sum(1).mean().exp())
        return {"is": float(torch.stack(scores).mean())}


@cafm.register("metric")
@dataclass
class KernelDistance:
    """`kid`: the unbiased squared MMD under the kernel (x·y/d + 1)³, averaged over random subsets."""

    subsets: int = 100
    size: int = 1000
    needs = needs_reference = ("vectors",)

    def __post_init__(self) -> None:
        require(self.subsets >= 1 and self.size >= 2, "KernelDistance needs subsets ≥ 1 and size ≥ 2.")

    def __call__(self, generated: Features, reference: Features) -> dict[str, float]:
        sets = _vectors(generated, reference)
        size = min(self.size, *map(len, sets))
        subsets = 1 if all(len(rows) == size for rows in sets) else self.subsets
        random, total = np.random.RandomState(SEED), 0.0
        for _ in range(subsets):
            x, y = (rows[random.choice(len(rows), size, replace=False)].double() for rows in sets)
            within = sum(_kernel(rows, rows).fill_diagonal_(0).sum() for rows in (x, y))
            total += float(within / (size * (size - 1)) - 2 * _kernel(x, y).mean())
        return {"kid": total / subsets}


@cafm.register("metric")
@dataclass
class PrecisionRecall:
    """`precision` and `recall`: the share of samples near some real one, and of real ones near some sample.

    Near means no farther from a point than its `neighbours`-th nearest neighbour in its own set.
    """

    neighbours: int = 3
    needs = needs_reference = ("vectors",)
    higher_is_better = True

    def __call__(self, generated: Features, reference: Features) -> dict[str, float]:
        fake, real = _vectors(generated, reference)
        require(
            1 <= self.neighbours < min(len(fake), len(real)),
            f"Precision and recall need more than {self.neighbours} samples on each side.",
        )
        centre = real.mean(0)  # keeps float32 from cancelling in ‖x‖² + ‖y‖² − 2x·y
        fake, real = fake - centre, real - centre
        fake_radii, real_radii = self._radii(fake), self._radii(real)
        precise, recalled = [], torch.zeros_like(real_radii, dtype=torch.bool)
        for rows, distances in _squared_distances(fake, real):
            precise.append((distances - real_radii).amin(1) <= 0)
            recalled |= distances.sub_(fake_radii[rows, None]).amin(0) <= 0
        return {
            "precision": float(torch.cat(precise).double().mean()),
            "recall": float(recalled.double().mean()),
        }

    def _radii(self, points: Tensor) -> Tensor:
        blocks = _squared_distances(points, points)
        return torch.cat(
            [block.topk(self.neighbours + 1, largest=False).values[:, -1] for _, block in blocks]
        )


def _vectors(generated: Features, reference: Features) -> tuple[Tensor, Tensor]:
    assert generated.vectors is not None and reference.vectors is not None
    return generated.vectors, reference.vectors


def _kernel(x: Tensor, y: Tensor) -> Tensor:
    return (x @ y.T).div_(x.shape[1]).add_(1).pow_(3)


def _squared_distances(x: Tensor, y: Tensor, block: int = 512) -> Iterator[tuple[slice, Tensor]]:
    """‖x − y‖² in blocks of rows, so that memory grows with the sets and not with their product."""
    if x.shape[1] <= 16:  # in few dimensions, neighbours are closer than float32 resolves
        x, y = x.double(), y.double()
    lengths = y.square().sum(1)
    for start in range(0, len(x), block):
        rows = slice(start, start + block)
        distances = torch.addmm(lengths, x[rows], y.T, alpha=-2)
        yield rows, distances.add_(x[rows].square().sum(1, keepdim=True)).clamp_(min=0)
