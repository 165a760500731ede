"""What another project's checkpoint says about its training. Several projects' files have SiT's very tensors."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from cafm.core.generator import FLOOR
from cafm.utils.errors import UsageError, require

SIT_PATHS = ("Linear", "GVP", "VP")
OTHER_PROJECTS = {
    "DiT": "which predicts noise on a DDPM schedule of 1,000 steps",
    "REPA": "whose time and velocity run the other way",
    "AFM": "whose networks jump in a few steps and read time in another way",
}
_RELEASE_NAMES = {"DiT": r"(?<![A-Za-z])DiT-(S|B|L|XL)-\d", "AFM": r"^(b|m|l|xl)2_.*\dnfe"}


@dataclass(frozen=True)
class Training:
    """How a public checkpoint was trained. None stands where its file does not say."""

    interpolant: str | None = None
    noise_scale: float | None = None


def interpret(
    path: Path,
    names: list[str],
    arguments: dict[str, Any],
    tensors: dict[str, Tensor],
    network: dict[str, Any],
) -> Training:
    """Apply a trainer's `arguments` to `network` and `tensors`, or refuse a model that cafm cannot compute.

    `names` are the file's: the present one, and the one that it was saved under.
    """
    component = network["component"]
    if component not in ("SiT", "JiT"):
        return Training()
    if component == "SiT":
        _refuse_other_projects(path, names, arguments, tensors)
    model = arguments.get("model")
    require(
        not isinstance(model, str) or model.startswith(component),
        f"{path} has the tensors of a {component}, but its trainer calls it {model}, which may compute "
        "something else. If it does not, save its state dict alone.",
    )
    if component == "JiT":
        return _jit(path, arguments)
    return _sit(path, arguments, tensors, network["arguments"])


def _refuse_other_projects(
    path: Path, names: list[str], arguments: dict[str, Any], tensors: dict[str, Tensor]
) -> None:
    modules = {name.partition(".")[0] for name in tensors}
    signs = {
        "DiT": str(arguments.get("model")).startswith("DiT"),
        "REPA": "projectors" in modules or "proj_coeff" in arguments or "enc_type" in arguments,
        "AFM": "t_tgt_embedder" in modules or ("t_embedder" not in modules and "dis_embed" not in modules),
    }
    for project, found in signs.items():
        if found:
            raise UsageError(
                f"{path} is no SiT but a model of {project}, {OTHER_PROJECTS[project]}. cafm cannot compute it."
            )
    if "path_type" in arguments:  # the trainer's word outranks a name
        return
    for project, pattern in _RELEASE_NAMES.items():
        if name := next((name for name in names if re.search(pattern, name)), None):
            raise UsageError(
                f"{path} was saved as {name}, like a model of {project}, {OTHER_PROJECTS[project]}. cafm "
                "cannot compute that. If it is a SiT after all, save its state dict under another name."
            )


def _sit(
    path: Path, arguments: dict[str, Any], tensors: dict[str, Tensor], network: dict[str, Any]
) -> Training:
    interpolant, prediction = arguments.get("path_type"), arguments.get("prediction", "velocity")
    require(
        interpolant in (None, *SIT_PATHS),
        f"{path} was trained on the path {interpolant!r}, but SiT's trainer has {', '.join(SIT_PATHS)}. "
        "It comes from another project, such as REPA, and cafm cannot compute it.",
    )
    require(
        prediction == "velocity" or (prediction, interpolant) == ("noise", "VP"),
        f"{path} has the prediction {prediction!r} on the path {interpolant or 'Linear'}. cafm computes SiT's "
        "velocity predictions, and its noise predictions on VP: on other paths they give no velocity at t = 1.",
    )
    if prediction == "noise":  # our SiT negates its output, as a velocity in reversed time needs
        network["prediction"] = "noise"
        tensors |= {
            name: -tensor for name, tensor in tensors.items() if name.startswith("final_layer.linear.")
        }
    return Training(interpolant, 1.0 if interpolant else None)


def _jit(path: Path, arguments: dict[str, Any]) -> Training:
    scale, floor = arguments.get("noise_scale"), arguments.get("t_eps", FLOOR)
    require(
        floor == FLOOR,
        f"{path} was trained with t_eps = {floor}, but cafm computes JiT's velocity with {FLOOR}. "
        "To accept that difference, remove t_eps from the file's args.",
    )
    require(
        scale is None or (isinstance(scale, int | float) and 0 < scale < math.inf),
        f"{path} gives its noise_scale as {scale!r}, where cafm needs a positive number.",
    )
    for name in ("prediction", "pred_type", "prediction_type"):  # JiT's own trainer has none of these
        require(
            arguments.get(name) in (None, "x", "x0", "data", "sample"),
            f"{path} was trained with {name} = {arguments.get(name)!r}, but JiT predicts the clean image. "
            "cafm cannot compute it.",
        )
    return Training("Linear" if arguments else None, scale and float(scale))
