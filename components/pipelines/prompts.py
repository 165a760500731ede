"""Prompts as a diffusers pipeline encodes them."""

import inspect
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.nn import functional

import cafm
from cafm.components.text import PREVIEWS, PretrainedText
from cafm.models.families import pipeline_family
from cafm.models.pipelines import INDEX, pipeline_config
from cafm.utils.errors import import_extra, require


@cafm.register("conditioner")
class PipelinePrompts(PretrainedText):
    """A pipeline's own `encode_prompt`. The condition also has "pooled" (B, pooled_width), if that is not 0.

    model: the pipeline's folder or name on the Hugging Face Hub. Only its text encoders load, on first use.
    pipeline: its class.
    length: its `max_sequence_length`.
    The other parameters are those of `Prompts`.
    """

    inherited = ("model", "pipeline", "width", "pooled_width", "length")
    locations = ("model",)

    def __init__(
        self,
        model: str,
        pipeline: str,
        width: int,
        pooled_width: int = 0,
        length: int = 512,
        rounding: int | None = None,
        previews: Sequence[str] = PREVIEWS,
        class_prompts: Sequence[str] = (),
    ) -> None:
        self.family = pipeline_family(pipeline, "PipelinePrompts.pipeline")
        super().__init__(model, width, length, rounding, previews, class_prompts)
        self.pooled_width = pooled_width
        # Shards store one matrix for each caption, so the pooled vector fills its first rows.
        self._pooled_rows = -(-pooled_width // width)
        self._pipeline: Any = None

    def __call__(self, fields: TensorDict, drop: Tensor) -> TensorDict:
        return self._split(super().__call__(fields, drop))

    def padded(self, condition: TensorDict) -> TensorDict:
        """Pad captions as `Prompts` does, unless the pipeline gives them all one length."""
        return super().padded(condition) if self.family.masks_text else condition

    def placeholder(self, count: int) -> TensorDict:
        """Make captions of the greatest length, for an estimate of memory."""
        tokens = self._pooled_rows + self.length + self.family.extra_tokens
        return self._split(self._blank(count, tokens))

    def folders(self) -> list[str]:
        """List the pipeline's folders of text encoders and tokenizers."""
        index = sorted(pipeline_config(self.model, INDEX).items())
        return [name for name, entry in index if name.startswith(("text_encoder", "tokenizer")) and entry[0]]

    def _identifying_files(self, folder: Path) -> list[Path]:
        patterns = ("text_encoder*/*.safetensors", "tokenizer*/tokenizer.json", "tokenizer*/vocab.json")
        return [path for pattern in patterns for path in sorted(folder.glob(pattern))]

    def _load(self, dtype: torch.dtype) -> nn.Module:
        transformers, index, parts = (
            import_extra("transformers", "text"),
            pipeline_config(self.model, INDEX),
            {},
        )
        for folder in self.folders():
            library, name = index[folder]
            require(
                library == "transformers" and hasattr(transformers, name),
                f"The {folder} of {self.model} is {library}.{name}, which is no class of the installed "
                "transformers. cafm runs no code from a model's folder.",
            )
            is_encoder = folder.startswith("text_encoder")
            parts[folder] = self._load_part(
                getattr(transformers, name), folder, dtype if is_encoder else None
            )
        cls = getattr(import_extra("diffusers", "text"), self.family.pipeline)
        needed = [name for name, p in inspect.signature(cls).parameters.items() if p.default is p.empty]
        options = {name: index[name] for name in self.family.text_options if name in index}
        self._pipeline = cls(**dict.fromkeys(needed) | parts | options)
        return nn.ModuleList(part for part in parts.values() if isinstance(part, nn.Module))

    def _unload(self) -> None:
        super()._unload()
        self._pipeline = None

    def _run(self, prompts: list[str], device: torch.device) -> list[Tensor]:
        encoded = {}
        with _quietly():
            if given := [prompt for prompt in prompts if prompt]:
                features = self.family.encode(self._pipeline, given, self, device)
                encoded = dict(zip(given, self._rows(*features), strict=True))
            if "" in prompts:
                (encoded[""],) = self._rows(*self.family.encode_empty(self._pipeline, self, device))
        return [encoded[prompt] for prompt in prompts]

    def _rows(self, text: Tensor, mask: Tensor | None, pooled: Tensor | None) -> list[Tensor]:
        """Make each caption's matrix: its pooled vector, and then the features of its tokens."""
        found = (text.shape[-1], 0 if pooled is None else pooled.shape[-1])
        require(
            found == (self.width, self.pooled_width),
            f"The text encoders in {self.model} give features of the widths {found}, but the network takes "
            f"{(self.width, self.pooled_width)}. Use the pipeline that it was trained with.",
        )
        rows = (
            list(text) if mask is None else [row[kept.bool()] for row, kept in zip(text, mask, strict=True)]
        )
        if pooled is None:
            return rows
        pooled = functional.pad(pooled, (0, -self.pooled_width % self.width)).unflatten(1, (-1, self.width))
        return [torch.cat(pair) for pair in zip(pooled, rows, strict=True)]

    def _split(self, condition: TensorDict) -> TensorDict:
        if rows := self._pooled_rows:
            text, mask = condition["text"], condition["mask"]
            pooled = text[:, :rows].flatten(1)[:, : self.pooled_width]
            condition.update({"text": text[:, rows:], "mask": mask[:, rows:], "pooled": pooled})
        return condition


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide the libraries' warnings inside the block. They would print every long caption, at every step."""
    levels = {logger: logger.level for logger in map(logging.getLogger, ("diffusers", "transformers"))}
    for logger in levels:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
