"""A residual MLP for vectors and very small images."""

import math
from collections.abc import Sequence

from tensordict import TensorDict
from torch import Tensor, nn
from torch.nn import functional

import cafm
from cafm.components.networks.layers import FOURIER_FEATURES, Norm, fourier_features, make_norm
from cafm.core.contracts.flow import Output, Prediction
from cafm.core.generator import FLOOR
from cafm.core.network import Carry, Stage, StagedNetwork
from cafm.utils.errors import require


@cafm.register("network")
class MLP(StagedNetwork):
    """Residual blocks on the flattened sample, conditioned on the class and on sines and cosines of t."""

    readout = ("readout_layer.",)
    label_table = "label_embedding.weight"
    floor = FLOOR
    target_tensors = ("span_embedding.",)

    def __init__(
        self,
        shape: tuple[int, ...],
        classes: int = 0,
        output: Output = "field",
        target_time: bool = False,
        width: int = 64,
        depth: int = 2,
        norm: Norm = "rms",
        prediction: Prediction = "data",
    ) -> None:
        super().__init__()
        require(width > 0 and depth > 0, "MLP.width and MLP.depth must be at least 1.")
        self.prediction = prediction
        self.output_shape = shape if output == "field" else ()
        self.input_layer = nn.Linear(math.prod(shape), width)
        self.time_embedding = nn.Linear(FOURIER_FEATURES, width)
        self.label_embedding = nn.Embedding(classes + 1, width)
        self.span_embedding = nn.Linear(FOURIER_FEATURES, width, bias=False) if target_time else None
        self.blocks = nn.ModuleList(_Block(width, norm) for _ in range(depth))
        self.norm = make_norm(norm, width)
        self.readout_layer = nn.Linear(width, math.prod(self.output_shape))
        if self.span_embedding:
            nn.init.zeros_(self.span_embedding.weight)

    def stages(self) -> Sequence[Stage]:
        return [self._embed, *self.blocks, self._read]

    def _embed(self, x: Tensor, t: Tensor, condition: TensorDict, *target: Tensor) -> Carry:
        c = self.time_embedding(fourier_features(t)) + self.label_embedding(condition["label"])
        if self.span_embedding:
            c = c + self.span_embedding(fourier_features(t - target[0]))
        return self.input_layer(x.flatten(1)).to(x.dtype), c

    def _read(self, h: Tensor, c: Tensor) -> Tensor:
        return self.readout_layer(self.norm(h)).reshape(len(h), *self.output_shape)


class _Block(nn.Module):
    def __init__(self, width: int, norm: Norm) -> None:
        super().__init__()
        self.norm = make_norm(norm, width)
        self.expand = nn.Linear(width, 4 * width)
        self.contract = nn.Linear(4 * width, width)

    def forward(self, h: Tensor, c: Tensor) -> Tensor:
        return h + self.contract(functional.silu(self.expand(self.norm(h) + c)))
