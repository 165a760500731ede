import numpy as np
import pytest
import torch

import cafm
from cafm.utils.pictures import GAP, grid


def test_tiny_images_are_enlarged_without_smoothing():
    samples = torch.tensor([-1.0, 0, 1]).view(3, 1, 1, 1).repeat(1, 1, 14, 14)
    samples[0, 0, 0, 1] = 1
    pixels = np.asarray(grid(samples, 2))
    assert pixels.shape == (2 * 56 + GAP, 2 * 56 + GAP)
    assert pixels[0, :9].tolist() == [0] * 4 + [255] * 4 + [0]
    assert (pixels[0, -1], pixels[-1, 0]) == (128, 255)


def test_large_images_keep_their_pixels():
    samples = torch.randint(
        256, (1, 3, 60, 80), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    assert np.array_equal(grid(samples, 8), samples[0].permute(1, 2, 0))


def test_vectors_are_refused():
    with pytest.raises(cafm.UsageError, match="no image"):
        grid(torch.zeros(4, 2))
