"""Conditioners on text. Each gives "text" (B, L, width), zero beyond a prompt's end, and its "mask" (B, L)."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorStack, TensorDict
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

import cafm
from cafm.core.contracts.data import Condition
from cafm.models.pipelines import fetch_part, variant_in
from cafm.utils.errors import UsageError, import_extra, require
from cafm.utils.randomness import derive_seed

PREVIEWS = (
    "A photograph of a red fox asleep in fresh snow.",
    "An old fisherman mending a net in a harbour at dawn.",
    "Three green apples and a blue cup on a wooden table.",
    "A busy street market at night, after rain.",
)


@dataclass(eq=False)
class _Text:
    """The base of the text conditioners. A subclass gives `encode`."""

    width: int
    length: int
    rounding: int | None = None
    previews: Sequence[str] = PREVIEWS
    class_prompts: Sequence[str] = ()

    adjustable = ("rounding",)
    incidental = ("rounding", "previews")
    takes_prompts = True

    def __post_init__(self) -> None:
        name = type(self).__name__
        self.multiple = self.length if self.rounding is None else self.rounding
        self.classes = len(self.class_prompts)
        smallest = min(self.width, self.length, self.multiple)
        require(smallest >= 1, f"{name}'s width, length and rounding must be at least 1.")
        require(self.previews, f"{name}.previews needs at least one prompt.")

    def encode(self, prompts: Sequence[str], device: torch.device) -> list[Tensor]:
        """Return each prompt's features (tokens, width)."""
        raise NotImplementedError

    def __call__(self, fields: TensorDict, drop: Tensor) -> TensorDict:
        require(
            "text" in fields,
            f"{type(self).__name__} needs captions. Pack the data with them, and set Shards.captions=True.",
        )
        features = self._features(fields, drop.tolist(), drop.device)
        text = pad_sequence(features, batch_first=True)
        mask = torch.arange(text.shape[1]) < torch.tensor([len(tokens) for tokens in features])[:, None]
        return TensorDict(text=text, mask=mask, batch_size=[len(drop)]).to(drop.device)

    def padded(self, condition: TensorDict) -> TensorDict:
        """Pad a condition to a multiple of `rounding` tokens, for networks that compile each length anew."""
        text, mask = condition["text"], condition["mask"]
        tokens = mask.shape[1]
        extra = min(-tokens % self.multiple, self.length - tokens)
        text, mask = functional.pad(text, (0, 0, 0, extra)), functional.pad(mask, (0, extra))
        return TensorDict(text=text, mask=mask, batch_size=condition.batch_size)

    def _features(self, fields: TensorDict, dropped: list[bool], device: torch.device) -> list[Tensor]:
        prompts = [
            "" if is_dropped else text for text, is_dropped in zip(fields["text"], dropped, strict=True)
        ]
        distinct = list(dict.fromkeys(prompts))
        encoded = dict(zip(distinct, self.encode(distinct, device), strict=True))
        return [encoded[prompt] for prompt in prompts]

    def parse(self, conditions: Sequence[Condition]) -> TensorDict:
        prompts = [self._prompt(condition) for condition in conditions]
        fields = TensorDict(text=NonTensorStack(*prompts), batch_size=[len(prompts)])
        if set(prompts) <= set(self.class_prompts):
            fields["label"] = torch.tensor([self.class_prompts.index(prompt) for prompt in prompts])
        return fields

    def _prompt(self, condition: Condition) -> str:
        if isinstance(condition, int):
            require(0 <= condition < self.classes, f"This model has no class {condition}. Give a prompt.")
            return self.class_prompts[condition]
        return condition or ""

    def examples(self, count: int) -> list[Condition]:
        shown: Sequence[Condition] = range(self.classes) or self.previews
        return [shown[i % len(shown)] for i in range(count)]

    def placeholder(self, count: int) -> TensorDict:
        """Make captions of the greatest length, for an estimate of memory."""
        return self._blank(count, self.length)

    def _blank(self, count: int, tokens: int) -> TensorDict:
        text = torch.zeros(()).expand(count, tokens, self.width)
        mask = torch.ones(count, tokens, dtype=torch.bool)
        return TensorDict(text=text, mask=mask, batch_size=[count])


class PretrainedText(_Text):
    """The base of the conditioners with pretrained encoders, which are on the device only while they are needed.

    A subclass gives `_load`, `_run` and `_identifying_files`.
    """

    def __init__(self, model: str, *settings: Any) -> None:
        super().__init__(*settings)
        self.model = self.weights_name = model
        self._network: Any = None
        self._dtype: torch.dtype | None = None
        self._device: torch.device | None = None
        self._cached: dict[str, Tensor] = {}  # the few prompts that a run on stored features needs

    def _load(self, dtype: torch.dtype) -> nn.Module:
        """Load the encoders, as one module."""
        raise NotImplementedError

    def _run(self, prompts: list[str], device: torch.device) -> list[Tensor]:
        """Return each prompt's features (tokens, width). The encoders are on `device`."""
        raise NotImplementedError

    def _identifying_files(self, folder: Path) -> list[Path]:
        """List the weights and the vocabularies in the model's folder."""
        raise NotImplementedError

    def encode(self, prompts: Sequence[str], device: torch.device) -> list[Tensor]:
        if all(prompt in self._cached for prompt in prompts):
            return [self._cached[prompt].to(device) for prompt in prompts]
        self._bring_to(device)
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            # JSON can hold half of an emoji, which a tokenizer refuses.
            return self._run([prompt.encode(errors="replace").decode() for prompt in prompts], device)

    def offload(self) -> None:
        """Move the encoders to the host's memory, until the next prompt needs them."""
        if self._network is not None and self._device and self._device.type != "cpu":
            with torch.inference_mode(False):
                self._network.cpu()
            self._device = None

    def signature(self) -> dict[str, Any]:
        """Identify the encoder. A folder is known by samples of its files, so that it may move but not change."""
        model = self.model
        if (folder := Path(model).expanduser()).is_dir():
            digest = hashlib.sha256()
            for path in self._identifying_files(folder):
                with path.open("rb") as file:  # all 8 GB would delay every start
                    for part in range(64):
                        file.seek(path.stat().st_size * part // 64)
                        digest.update(file.read(1 << 16))
            model = f"sha256:{digest.hexdigest()[:16]}"
        return {"model": model, "length": self.length}

    def _features(self, fields: TensorDict, dropped: list[bool], device: torch.device) -> list[Tensor]:
        if "features" not in fields:
            return super()._features(fields, dropped, device)
        if not self._cached:  # after these, the encoder can go
            prompts = ["", *(self.class_prompts or self.previews)]
            self._cached = dict(zip(prompts, self.encode(prompts, device), strict=True))
            self._unload()
        empty = self._cached[""].to(device)
        stored = zip(fields["features"].to(empty), fields["tokens"].tolist(), dropped, strict=True)
        return [empty if is_dropped else features[:tokens] for features, tokens, is_dropped in stored]

    def _bring_to(self, device: torch.device) -> None:
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        # Building the layers may draw random numbers, which must not disturb the step that needs them.
        with torch.random.fork_rng([]), torch.inference_mode(False):
            if self._network is None or self._dtype != dtype:
                self._network = self._load(dtype).eval().requires_grad_(False)
                self._dtype, self._device = dtype, None
            # A network on "cuda:0" would not pass for one on "cuda", so the device is kept as it was asked for.
            if self._device != device:
                self._network.to(device)
                self._device = device

    def _unload(self) -> None:
        self._network = None

    def _load_part(self, cls: Any, subfolder: str, dtype: torch.dtype | None = None) -> Any:
        """Load an encoder in `dtype`, or else a tokenizer, with the `from_pretrained` of transformers' `cls`."""
        import_extra(
            "transformers", "text"
        ).logging.disable_progress_bar()  # one on every rank, across the run's
        folder = fetch_part(self.model, subfolder)
        settings = folder / ("tokenizer_config.json" if dtype is None else "config.json")
        require(
            settings.is_file(), f"{settings} is missing. Download the whole model."
        )  # or defaults would act
        try:
            if dtype is None:
                return _with_vocabulary(cls.from_pretrained(folder, trust_remote_code=False), folder)
            options = {"dtype": dtype, "use_safetensors": True, "variant": variant_in(folder)}
            network, report = cls.from_pretrained(
                folder, trust_remote_code=False, output_loading_info=True, **options
            )
        except (OSError, ValueError) as error:
            raise UsageError(f"{folder} cannot be loaded: {str(error).strip().splitlines()[0]}") from error
        require(not report["missing_keys"], f"The text encoder in {self.model} lacks some of its weights.")
        return network


def _with_vocabulary(loaded: Any, folder: Path) -> Any:
    """Refuse the tokenizer that transformers makes up if a vocabulary is missing, to which all words are alike."""
    tokenizer = getattr(loaded, "tokenizer", loaded)  # a processor holds one
    words = tokenizer.get_vocab().keys() - {*tokenizer.get_added_vocab(), *tokenizer.all_special_tokens}
    require(len(words) > 1, f"The vocabulary in {folder} is missing. Download the whole model.")
    return loaded


@cafm.register("conditioner")
class Prompts(PretrainedText):
    """Z-Image's: a language model's last hidden state but one, for the prompt as a user's chat message.

    model: a folder or a name on the Hugging Face Hub. Its weights load on first use.
    subfolders: those of the encoder and the tokenizer; ('', '') for a plain language model.
    length: longer prompts are cut to this many tokens.
    rounding: compiled training pads captions to a multiple of this. By default it pads all to `length`.
    previews: the prompts that previews show.
    class_prompts: one for each class of a reference, in place of `previews`, so that accuracy can be scored.
    """

    inherited = ("model", "subfolders", "width", "length")
    locations = ("model", "subfolders")

    def __init__(
        self,
        model: str = "Tongyi-MAI/Z-Image",
        subfolders: tuple[str, str] = ("text_encoder", "tokenizer"),
        width: int = 2560,
        length: int = 512,
        rounding: int | None = None,
        previews: Sequence[str] = PREVIEWS,
        class_prompts: Sequence[str] = (),
    ) -> None:
        super().__init__(model, width, length, rounding, previews, class_prompts)
        self.subfolders = subfolders

    def _run(self, prompts: list[str], device: torch.device) -> list[Tensor]:
        chats = [
            self._tokenizer.apply_chat_template(
                [{"role": "user", "content": prompt}],
                tokenize=False,
                add_generation_prompt=True,
                enable_thinking=True,
            )
            for prompt in prompts
        ]
        # The model is causal, so padding on the right changes nothing, however long it is.
        tokens = self._tokenizer(
            chats,
            padding=True,
            padding_side="right",
            truncation=True,
            max_length=self.length,
            return_tensors="pt",
        )
        states = self._network(
            input_ids=tokens.input_ids.to(device),
            attention_mask=tokens.attention_mask.to(device),
            output_hidden_states=True,
            use_cache=False,
        ).hidden_states[-2]
        require(
            states.shape[-1] == self.width,
            f"The text encoder {self.model} has the width {states.shape[-1]}, not {self.width}. "
            "Set Prompts.width, or use the encoder that the network was trained with.",
        )
        lengths = tokens.attention_mask.sum(1).tolist()
        return [row[:length] for row, length in zip(states, lengths, strict=True)]

    def _identifying_files(self, folder: Path) -> list[Path]:
        weights, tokenizer = (folder / name for name in self.subfolders)
        return [*sorted(weights.glob("*.safetensors")), *tokenizer.glob("tokenizer.json")]

    def _load(self, dtype: torch.dtype) -> nn.Module:
        return self._load_part(import_extra("transformers", "text").AutoModel, self.subfolders[0], dtype)

    @cached_property
    def _tokenizer(self) -> Any:
        tokenizer = self._load_part(import_extra("transformers", "text").AutoTokenizer, self.subfolders[1])
        require(tokenizer.chat_template, f"The tokenizer in {self.model} has no chat template.")
        return tokenizer


@cafm.register("conditioner")
@dataclass(eq=False)
class Words(_Text):
    """A fixed random vector for each word, which needs no weights. For small vocabularies.

    The other parameters are those of `Prompts`.
    """

    width: int = 32
    length: int = 32

    inherited = ("width", "length")

    def encode(self, prompts: Sequence[str], device: torch.device) -> list[Tensor]:
        # An opening token keeps the empty prompt from being an empty sequence.
        words = (["", *re.findall(r"\w+", prompt.casefold())][: self.length] for prompt in prompts)
        return [torch.stack([_vector(word, self.width) for word in prompt]) for prompt in words]


@lru_cache(1 << 16)
def _vector(word: str, width: int) -> Tensor:
    # NumPy keeps RandomState's numbers the same in every release, and stored models rely on them.
    values = np.random.RandomState(derive_seed("word", word) % 2**32).standard_normal(width)
    return torch.from_numpy(values).float()
