"""A model of diffusers as G or D. Its own `forward` runs unchanged."""

import math
from typing import Any, ClassVar

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.nn import functional

from cafm.components.networks.pooling import AttentionPool
from cafm.core.contracts.flow import Output
from cafm.utils.errors import import_extra, require

PREFIX = "model."  # before diffusers' names, in the state dict
HEAD_SIZE = 64  # of the attention in D's head
# Pretrained features change so fast along a path that a head of the usual scale starts with logits far
# beyond ±1. D would spend its warm-up on shrinking them, and G's gradients would have random signs.
HEAD_GAIN = 0.01


class DiffusersNetwork(nn.Module):
    """The base of the networks that hold one of diffusers' models as `model`.

    D has the same model without its last layer, and pools the features there with a new `head`.
    A subclass sets the attributes below, and gives `predict`.
    """

    architecture: ClassVar[str]  # the name of diffusers' class
    blocks: ClassVar[tuple[str, ...]]  # the classes of its repeated, costly modules
    last_layer: ClassVar[str] = "proj_out"
    extra: ClassVar[str] = "text"  # the extra that installs what it needs

    any_size = True
    patch = 1  # the side of the square of latents that makes one token

    def __init__(
        self, shape: tuple[int, ...], output: Output = "field", config: dict[str, Any] | None = None
    ) -> None:
        super().__init__()
        name = type(self).__name__
        require(len(shape) == 3, f"{name} needs images, but the samples have the shape {shape}.")
        architecture = getattr(import_extra("diffusers", self.extra), self.architecture)
        self.model = architecture.from_config(dict(config or {}))
        self.readout = (f"{PREFIX}{self.last_layer}.",)
        self.scalar = output == "scalar"
        self.adapt()
        require(
            shape[0] == self.channels,
            f"This {name} takes {self.channels} channels, but the samples have {shape[0]}.",
        )
        self._require_fitting(shape)
        if self.scalar:
            self._replace_last_layer()

    def adapt(self) -> None:
        """Finish the setup, once `model` is built."""

    @property
    def channels(self) -> int:
        """The number of channels of x."""
        return int(self.model.config.in_channels)

    def predict(self, x: Tensor, t: Tensor, condition: TensorDict) -> Tensor:
        """Call the model in its own conventions, and return its output as (B, channels, height, width)."""
        raise NotImplementedError

    def forward(self, x: Tensor, t: Tensor, condition: TensorDict) -> Tensor:
        self._require_fitting(x.shape)
        output = self.predict(x, t, condition)
        if not self.scalar:
            return output[:, : x.shape[1]]  # any further channels hold a learned variance
        features = functional.pixel_unshuffle(output, math.isqrt(self.head.width // output.shape[1]))
        return self.head(features.flatten(2).mT.to(x.dtype))

    def repeated(self) -> list[nn.Module]:
        """Return the modules to compile, checkpoint and shard."""
        return [module for module in self.model.modules() if type(module).__name__ in self.blocks]

    def initialize(self, name: str, tensor: Tensor) -> None:
        if name.endswith("bias"):
            nn.init.zeros_(tensor)
        elif name == "head.emb":
            nn.init.normal_(tensor, std=0.02)
        elif name == "head.proj.weight":
            nn.init.normal_(tensor, std=HEAD_GAIN / math.sqrt(tensor.shape[1]))
        elif tensor.ndim == 1:
            nn.init.ones_(tensor)
        else:
            nn.init.kaiming_uniform_(tensor, a=math.sqrt(5))  # as nn.Linear does

    def _replace_last_layer(self) -> None:
        width = getattr(self.model, self.last_layer).weight.shape[1]
        setattr(self.model, self.last_layer, nn.Identity())
        self.head = AttentionPool(width, width // math.gcd(width, HEAD_SIZE))
        for name, tensor in self.head.state_dict(prefix="head.").items():
            if not tensor.is_meta:
                self.initialize(name, tensor)
        for module in self.model.modules():
            if isinstance(module, nn.Dropout):  # D's derivative is that of one fixed function
                module.p = 0.0

    def _require_fitting(self, shape: tuple[int, ...]) -> None:
        height, width = shape[-2:]
        require(
            height % self.patch == 0 and width % self.patch == 0,
            f"{type(self).__name__} needs sides that are multiples of {self.patch} in its own space, "
            f"unlike {height} × {width}. Pack the images at another --size.",
        )


class TextToImage(DiffusersNetwork):
    """The base of those that take the condition of `PipelinePrompts`."""

    @classmethod
    def widths(cls, config: Any) -> tuple[int, int]:
        """Return the width of a caption's features, and that of its pooled vector, which may be 0."""
        return config["joint_attention_dim"], config.get("pooled_projection_dim", 0)

    def forward(self, x: Tensor, t: Tensor, condition: TensorDict) -> Tensor:
        width, _ = self.widths(self.model.config)
        require(
            "text" in condition and condition["text"].shape[-1] == width,
            f"{type(self).__name__} needs the text features of its own pipeline. Set Data.conditioner = %INIT.",
        )
        floats = {name: value.to(x.dtype) for name, value in condition.items() if value.is_floating_point()}
        return super().forward(x, t, condition.copy().update(floats))

    def example_condition(self, count: int) -> TensorDict:
        """Make captions of unequal lengths, for `cafm.check`."""
        width, pooled = self.widths(self.model.config)
        return TensorDict(
            text=torch.randn(count, count, width),
            mask=torch.arange(count) <= torch.arange(count)[:, None],
            pooled=torch.randn(count, pooled),
            batch_size=[count],
        )


def to_tokens(x: Tensor, patch: int) -> Tensor:
    """Pack latents (B, C, H, W) into a sequence (B, H·W / patch², C·patch²), row by row."""
    return functional.pixel_unshuffle(x, patch).flatten(2).mT


def from_tokens(tokens: Tensor, like: Tensor, patch: int) -> Tensor:
    """Undo `to_tokens`, for latents of the height and width of `like`."""
    return functional.pixel_shuffle(tokens.mT.unflatten(2, (like.shape[2] // patch, -1)), patch)


def grid_positions(x: Tensor, patch: int) -> Tensor:
    """Return the row and the column of each token of x, as (tokens, 2)."""
    return torch.cartesian_prod(*(torch.arange(side // patch, device=x.device) for side in x.shape[2:]))
