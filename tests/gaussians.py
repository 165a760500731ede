"""A model whose exact velocity is known: class k is N(k, DEVIATION²) in every coordinate, "no class" N(−1, ·)."""

import numpy as np
import pytest
import torch
from torch import nn

import cafm
from cafm.core.generator import Generator, per_sample
from cafm.models.model import Model

DEVIATION = 0.5


class Exact(nn.Module):
    def __init__(self, interpolant, classes, spacing):
        super().__init__()
        self.interpolant = interpolant
        self.means = nn.Parameter(spacing * torch.tensor([*range(classes), -1.0]))
        self.calls = []  # the time and the batch of each

    def forward(self, x, t, condition):
        self.calls.append((float(t[0]), len(x)))
        alpha, sigma, d_alpha, d_sigma = self.interpolant(per_sample(t, x))
        mean = per_sample(self.means[condition["label"]], x)
        slope = (d_alpha * alpha * DEVIATION**2 + d_sigma * sigma) / ((alpha * DEVIATION) ** 2 + sigma**2)
        return d_alpha * mean + slope * (x - alpha * mean)


def gaussian_model(shape=(2,), classes=3, interpolant="Linear", spacing=1.0, **sampling):
    path = cafm.make(interpolant)
    generator = Generator(Exact(path, classes, spacing), path)
    labels = cafm.make("Labels", classes=classes)
    return Model(generator, shape, cafm.make("Pixels"), labels, cafm.make("Sampling", **sampling))


def quick_image_model(**sampling):
    return gaussian_model((3, 4, 4), 4, spacing=0.1, sampler=cafm.make("Euler", steps=2), **sampling)


@pytest.fixture
def mixture(tmp_path):
    """What `gaussian_model` samples, sorted by class."""
    labels = np.arange(3000) // 1000
    np.savez(
        tmp_path / "real.npz",
        labels[:, None] + DEVIATION * np.random.default_rng(0).normal(size=(3000, 2)),
        labels,
    )
    return str(tmp_path / "real.npz")
