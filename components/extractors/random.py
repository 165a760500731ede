"""An extractor that needs neither labels nor a download."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

import cafm
from cafm.evaluation import cache
from cafm.evaluation.samples import Samples
from cafm.utils.errors import require
from cafm.utils.precision import CPU, arithmetic
from cafm.utils.randomness import seeded
from cafm.utils.windows import MOST_AXES, principal_axes, windows

FITTED_VALUES = 1 << 21  # how many of the reference's numbers set the scales
AT_ONCE = 1 << 19  # values of samples; this bounds the memory of their windows
SMALLEST_SIDE = 4
DETAIL_GAIN = 16


@cafm.register("extractor")
@dataclass
class RandomFeatures:
    """The mean responses of random filters at every scale, for vectors, signals, images and clips.

    Each scale's windows are whitened as the reference's are, so noise, blur and seams count as much as contrast.
    It knows nothing of what a picture shows. `filters` is their number at each scale.
    """

    filters: int = 32
    metrics = ("Frechet", "PrecisionRecall")

    def __post_init__(self) -> None:
        require(self.filters >= 1, "RandomFeatures.filters must be at least 1.")

    def fit(self, reference: Samples) -> None:
        """Draw the filters, and scale them and the features to some of the reference."""
        count = max(16, min(2048, FITTED_VALUES // math.prod(reference.shape)))
        samples = reference.subset(count, lambda x: x).x
        with seeded(CPU, "random features"), arithmetic(CPU):
            self.banks = [self._draw_filters(x) for x in _scales(samples)]
            features = self._features(samples)
        spread = features.std(0)
        self.centre, self.spread = features.mean(0), spread.clamp(min=0.01 * float(spread.mean()) or 1.0)
        self.digest = cache.digest(self, samples)

    def __call__(self, samples: Tensor) -> dict[str, Tensor]:
        require(hasattr(self, "banks"), "RandomFeatures has not been fitted. Use it through an Evaluation.")
        features = self._features(samples)
        return {"vectors": (features - self.centre.to(features)) / self.spread.to(features)}

    def _draw_filters(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weights (values, filters) and the biases of one scale."""
        mean, axes, variances = principal_axes(windows(x).flatten(0, -2))
        weights = torch.randn(len(mean), self.filters) / len(mean) ** 0.5
        # Whitening returns to the windows' own axes, since those of nearly equal variance are arbitrary.
        weights = (
            weights / variances.sqrt()[:, None]
            if axes is None
            else (axes / variances.sqrt()) @ axes.T @ weights
        )
        bias = torch.randn(self.filters) - mean @ weights
        if x.ndim > 2:  # half of the filters ignore flat areas, and so notice the faintest noise there
            detail = weights.unflatten(0, (x.shape[1], -1))[..., ::2]
            detail.sub_(detail.mean(1, keepdim=True)).mul_(DETAIL_GAIN)
            bias[::2] = 0
        return weights, bias

    def _features(self, samples: Tensor) -> Tensor:
        rows = []
        for part in samples.split(max(1, AT_ONCE // samples[0].numel())):
            responses = []
            for x, bank in zip(_scales(part), self.banks, strict=True):
                weights, bias = (tensor.to(x.device) for tensor in bank)
                response = (windows(x) @ weights + bias).abs().log1p()
                responses.append(response.reshape(len(x), -1, len(bias)).mean(1))
            rows.append(torch.cat(responses, dim=1))
        return torch.cat(rows)


def _scales(samples: Tensor) -> list[Tensor]:
    """Return the samples as floats, then halved again and again, and last as vectors, which show their layout."""
    scales = [samples / 127.5 - 1 if samples.dtype == torch.uint8 else samples.float()]
    scales[0] = scales[0].flatten(1, max(1, samples.ndim - 1 - MOST_AXES))
    while (x := scales[-1]).ndim > 2:
        sides = [math.ceil(side / 2) if side > SMALLEST_SIDE else side for side in x.shape[2:]]
        pooled = getattr(functional, f"adaptive_avg_pool{len(sides)}d")(x, sides)
        scales.append(pooled if max(sides) > SMALLEST_SIDE else pooled.flatten(1))
    return scales
