"""Keeping stored latents and caption features in agreement with the components that read them."""

from typing import Any

from cafm.core.contracts.data import Codec, Conditioner, DataInfo
from cafm.core.contracts.options import EncoderOptions
from cafm.core.registry import options_of, spec_of
from cafm.utils.errors import require
from cafm.utils.files import is_gone


def signature_of(component: Codec | Conditioner) -> dict[str, Any]:
    """Describe a component by its name and by the arguments that decide what it stores."""
    spec = spec_of(component).to_json()
    signature = EncoderOptions(component).signature
    arguments = signature() if signature else spec["arguments"]
    return {"component": spec["component"], "arguments": arguments}


def check_codec(info: DataInfo, codec: Codec) -> None:
    """Refuse stored latents that another codec made."""
    if info.codec:
        ours = signature_of(codec)
        if ours != info.codec:
            _require_present(codec)
        require(
            ours == info.codec,
            f"The shards in DATA were packed with {describe(info.codec)}, but the run uses {describe(ours)}. "
            f"Set Data.codec=@{info.codec['component']}() with those values, or pack the images again.",
        )


def check_conditioner(info: DataInfo, conditioner: Conditioner) -> None:
    """Refuse stored features that another conditioner made. One without a signature ignores them."""
    if info.conditioner and EncoderOptions(conditioner).signature:
        ours = signature_of(conditioner)
        if ours != info.conditioner:
            _require_present(conditioner)
        require(
            ours == info.conditioner,
            f"The captions in DATA were encoded by {describe(info.conditioner)}, but the run uses "
            f"{describe(ours)}. Pack with the run's INIT as --pipeline, or without --encode-captions.",
        )


def describe(signature: dict[str, Any]) -> str:
    """Write a signature as a call, for messages."""
    arguments = ", ".join(f"{name}={value!r}" for name, value in signature["arguments"].items())
    return f"{signature['component']}({arguments})"


def _require_present(component: Codec | Conditioner) -> None:
    """Refuse a component whose folder is gone, since that alone changes its signature."""
    spec = spec_of(component)
    for name in options_of(spec.name).locations:
        place = spec.arguments[name]
        require(not is_gone(place), f"{place} is gone. Give its new place as --set {spec.name}.{name}=PATH.")
