"""Stores nested state, such as a `state_dict`, as safetensors. Nothing is pickled."""

import json
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save
from tensordict import TensorDict
from torch import Tensor

from cafm.utils.errors import UsageError

KINDS = (
    "numbers, text, None, tensors, arrays and TensorDicts, in dictionaries, lists, tuples, sets and deques"
)


def to_bytes(state: Any) -> bytes:
    """Serialise `state`. Equal states give equal bytes."""
    tensors: dict[str, Tensor] = {}

    def keep(tensor: Tensor) -> str:
        name = str(len(tensors))
        tensors[name] = tensor.detach().to("cpu", copy=True).contiguous()
        return name

    def encode(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):  # first, since np.float64 is also a float
            return {"array": keep(torch.from_numpy(np.array(value))), "scalar": isinstance(value, np.generic)}
        if isinstance(value, bool | int | float | str | None):
            return value
        if hasattr(value, "placements"):
            raise UsageError(
                "A checkpoint cannot hold sharded tensors inside nested state. Use PARALLEL=ddp."
            )
        if isinstance(value, Tensor):
            return {"tensor": keep(value), "on_cpu": value.device.type == "cpu"}
        if isinstance(value, TensorDict):
            return {"tensordict": encode(dict(value.items())), "batch_size": list(value.batch_size)}
        if isinstance(value, Mapping):
            return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
        if isinstance(value, deque):
            return {"deque": list(map(encode, value)), "maxlen": value.maxlen}
        if type(value) is set:
            return {"set": list(map(encode, sorted(value, key=repr)))}
        if type(value) in (list, tuple, torch.Size):
            return {"list" if type(value) is list else "tuple": list(map(encode, value))}
        raise UsageError(f"A checkpoint cannot hold a {type(value).__name__}, only {KINDS}.")

    structure = json.dumps(encode(state))
    return save(tensors, {"structure": structure})


def read(path: Path, device: torch.device) -> Any:
    """Read a file of `to_bytes`. Tensors that were not on the CPU go to `device`."""
    with safe_open(path, "pt") as file:

        def decode(value: Any) -> Any:
            if not isinstance(value, dict):
                return value
            kind, content = next(iter(value.items()))
            match kind:
                case "array":
                    array = file.get_tensor(content).numpy().copy()
                    return array[()] if value["scalar"] else array
                case "tensor":
                    return file.get_tensor(content).to("cpu" if value["on_cpu"] else device, copy=True)
                case "tensordict":
                    return TensorDict(decode(content), batch_size=value["batch_size"])
                case "dict":
                    return {decode(key): decode(item) for key, item in content}
                case "deque":
                    return deque(map(decode, content), value["maxlen"])
            return {"list": list, "tuple": tuple, "set": set}[kind](map(decode, content))

        return decode(json.loads(file.metadata()["structure"]))
