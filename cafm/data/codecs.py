"""Keeping stored latents and the codec that reads them in agreement."""

from typing import Any

from cafm.contracts.data import Codec, DataInfo
from cafm.errors import require
from cafm.registry import spec_of


def signature_of(codec: Codec) -> dict[str, Any]:
    spec = spec_of(codec).to_json()
    arguments = codec.signature() if hasattr(codec, "signature") else spec["arguments"]
    return {"component": spec["component"], "arguments": arguments}


def check_codec(info: DataInfo, codec: Codec) -> None:
    if info.codec:
        ours = signature_of(codec)
        require(
            ours == info.codec,
            f"The shards in DATA were packed with {describe(info.codec)}, but the run uses {describe(ours)}. "
            f"Set Data.codec=@{info.codec['component']}() with those values, or pack the images again.",
        )


def describe(signature: dict[str, Any]) -> str:
    arguments = ", ".join(f"{name}={value!r}" for name, value in signature["arguments"].items())
    return f"{signature['component']}({arguments})"
