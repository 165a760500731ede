"""The published feature extractors. Missing weights are an error: no other network replaces them."""

import io
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

import cafm
from cafm.evaluation import cache
from cafm.utils.errors import UsageError, import_extra, require
from cafm.utils.files import require_not_url

BATCH = 32


class _Pretrained:
    """Runs a subclass's `outputs` on 8-bit RGB images, a few at a time."""

    network: Any
    weights: Any
    size: int  # of the images that the network sees

    @cached_property
    def digest(self) -> str:
        """Identifies the weights and the image size."""
        return cache.digest(type(self).__name__, self.size, *self.network.state_dict().values())

    def __post_init__(self) -> None:
        require_not_url(self.weights or "")

    def __call__(self, samples: Tensor) -> dict[str, Tensor]:
        require(
            samples.dtype == torch.uint8 and samples.ndim == 4 and samples.shape[1] in (1, 3),
            f"{type(self).__name__} scores 8-bit grey or RGB images, not {samples.dtype} of the shape "
            f"{tuple(samples.shape[1:])}. Use the extractor Identity or Classifier.",
        )
        self.network.to(samples.device)
        parts = [self.outputs(images) for images in samples.expand(-1, 3, -1, -1).split(BATCH)]
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def outputs(self, images: Tensor) -> dict[str, Tensor]:
        """Compute the features of uint8 images (B, 3, H, W)."""
        raise NotImplementedError


@cafm.register("extractor")
@dataclass
class Inception(_Pretrained):
    """torch-fidelity's port of the TensorFlow Inception graph. `weights` is a local copy of its download."""

    weights: str | None = None
    size = 299
    distance = "fid"
    metrics = ("Frechet", "SpatialFrechet", "InceptionScore", "PrecisionRecall", "KernelDistance")

    @cached_property
    def network(self) -> nn.Module:
        """The network, loaded on first use."""
        fidelity = import_extra(
            "torch_fidelity.feature_extractor_inceptionv3",
            "evaluation",
            "Inception is the default extractor for images. --extractor Classifier (in gin, "
            "Evaluation.extractor = @Classifier()) needs no install, but gives no FID.",
        )
        url = fidelity.URL_INCEPTION_V3
        remedy = (
            f"Fetch {url} and give its path as --extractor Inception=PATH, or as Inception.weights in gin."
        )
        try:
            if self.weights is None:
                with redirect_stdout(sys.stderr):  # torch announces its download in the midst of --json
                    tensors = torch.hub.load_state_dict_from_url(url, map_location="cpu", weights_only=True)
            else:
                tensors = torch.load(Path(self.weights).expanduser(), "cpu", weights_only=True)
            # torch-fidelity would unpickle a path without restriction, so it only gets what was read safely.
            torch.save(tensors, checked := io.BytesIO())
            checked.seek(0)
            return fidelity.FeatureExtractorInceptionV3(
                "inception-v3-compat", ["2048", "logits_unbiased"], checked
            )
        except OSError as error:
            failure = f"{self.weights} could not be read" if self.weights else "could not be downloaded"
            raise UsageError(
                f"Inception's weights {failure} ({error.strerror or error}). {remedy}"
            ) from error
        except Exception as error:  # a foreign or cut file fails in many ways
            raise UsageError(
                f"{self.weights or 'The download'} is not torch-fidelity's Inception. {remedy}"
            ) from error

    def outputs(self, images: Tensor) -> dict[str, Tensor]:
        """Compute the pooled features, the logits, and the spatial features of sFID."""
        seen: list[Tensor] = []
        layer = self.network.get_submodule("Mixed_6d.branch1x1")  # TensorFlow's mixed_6/conv
        with layer.register_forward_hook(lambda _layer, _inputs, output: seen.append(output)):
            vectors, logits = self.network(images)
        return {
            "vectors": vectors,
            "logits": logits,
            "spatial": seen[0][:, :7].permute(0, 2, 3, 1).flatten(1),
        }


@cafm.register("extractor")
@dataclass
class DINOv2(_Pretrained):
    """DINOv2's class token, as dgm-eval takes it. `weights` is a folder or a Hugging Face name.

    Images are resized to `size`. Published scores use 224; less is faster, and enough for tiny images.
    """

    weights: str = "facebook/dinov2-large"
    size: int = 224
    distance = "fd_dinov2"
    metrics = ("Frechet", "PrecisionRecall", "KernelDistance")

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.size > 0 and self.size % 14 == 0, "DINOv2.size must be a multiple of its patch, 14.")

    @cached_property
    def network(self) -> nn.Module:
        """The network, loaded on first use."""
        transformers = import_extra("transformers", "evaluation")
        transformers.logging.disable_progress_bar()
        remedy = (
            "Fetch https://huggingface.co/facebook/dinov2-large and give its folder as "
            "--extractor DINOv2=FOLDER, or as DINOv2.weights in gin."
        )
        try:
            network, report = transformers.Dinov2Model.from_pretrained(
                Path(self.weights).expanduser(),
                use_safetensors=True,
                dtype=torch.float32,
                output_loading_info=True,
            )
        except Exception as error:  # the hub's client has many errors of its own
            reason = str(error).partition("\n")[0]
            raise UsageError(
                f"DINOv2's weights {self.weights} could not be loaded ({reason}). {remedy}"
            ) from error
        fits = network.config.model_type == "dinov2" and not report["missing_keys"]
        require(
            fits, f"{self.weights} does not hold a whole DINOv2. {remedy}"
        )  # what it lacks would be random
        return network.eval()

    def outputs(self, images: Tensor) -> dict[str, Tensor]:
        """Resize and normalize the images, and compute their class tokens."""
        pictures = (Image.fromarray(pixels) for pixels in images.permute(0, 2, 3, 1).cpu().numpy())
        size = (self.size, self.size)
        resized = np.stack(
            [np.asarray(picture.resize(size, Image.Resampling.BICUBIC)) for picture in pictures]
        )
        x = torch.from_numpy(resized).to(images.device) / 255
        x = (x - x.new_tensor([0.485, 0.456, 0.406])) / x.new_tensor([0.229, 0.224, 0.225])
        return {"vectors": self.network(x.permute(0, 3, 1, 2)).pooler_output}
