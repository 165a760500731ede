"""`cafm.load`."""

import re
from pathlib import Path
from typing import Any

import torch

from cafm.core.contracts.flow import Interpolant
from cafm.core.contracts.options import FamilyOptions
from cafm.core.generator import Generator
from cafm.core.registry import find_stored, written
from cafm.core.state_dicts import allocate, construct, require_match, tensors_of
from cafm.models.adapters import keep_narrow
from cafm.models.families import OWN_FAMILY, verify
from cafm.models.files import read_weights, relocated
from cafm.models.lora import restore_adapters, with_base_at
from cafm.models.model import Model
from cafm.parallel.sharded import assign
from cafm.utils.errors import UsageError, require


def load(
    path: str | Path,
    device: torch.device | str = "cpu",
    pipeline: str | Path | None = None,
    interpolant: Interpolant | None = None,
    base: str | Path | None = None,
    narrow: bool = False,
    **network_arguments: Any,
) -> Model:
    """Load a model for sampling, in evaluation mode and without gradients.

    path: a run's folder, a model file, or a checkpoint, pipeline folder or Hub name that a family knows.
    device: where the weights go.
    pipeline: where a run's VAE and text encoder now are, if their folder has moved.
    interpolant: the path of a bare state dict, such as `cafm.make("GVP")`, if it is not its family's usual one.
    base: where the weights under a LoRA run's adapters now are, if they have moved.
    narrow: keep in 16 bits the blocks' weights that a pipeline stores so. That saves memory and changes no sample,
        but such weights are too coarse to train.
    network_arguments: what a checkpoint's shapes cannot tell about a size of one's own, such as `heads=2`.

    A file never runs code, so import the module of a component of your own first.
    Raises `UsageError` if the file is damaged, or holds a model that cafm would compute wrongly.
    """
    stored = with_base_at(relocated(read_weights(path), pipeline), base)
    if stored.card is None:
        raise UsageError(
            f"{stored.path} is neither a cafm model nor a checkpoint of a family in `cafm list family`. {OWN_FAMILY}"
        )
    stored.require_generator()
    component = find_stored(stored.card["network"])
    try:
        network = construct(component.cls, lambda: stored.build("network", **network_arguments))
    except UsageError as error:
        asked = re.search(r"\.(\w+) must be given", error.message)
        hint = f" Add --network {asked[1]}=N, or in Python {asked[1]}=N to cafm.load." if asked else ""
        raise UsageError(f"{stored.path}: {error.message}{hint}") from None
    if stored.lora:
        restore_adapters(network, stored, torch.device(device))
    require_match(stored.path, stored.tensors, tensors_of(network), f"a {component.name}")

    usual = stored.build("interpolant")
    interpolant = interpolant or usual
    require(
        not stored.stated("interpolant") or written(interpolant) == written(usual),
        f"{stored.path} was trained on the interpolant {type(usual).__name__}. Leave the interpolant out.",
    )
    remedy = 'Name its path as --interpolant NAME, or in Python as interpolant=cafm.make("NAME").'
    verify(stored, type(interpolant).__name__, remedy, **network_arguments)

    if narrow and FamilyOptions(stored.family).narrow:
        keep_narrow(network, stored.tensors)
    allocate(network, torch.device(device))
    for name, tensor in tensors_of(network).items():
        assign(tensor, stored.tensors[name])
    generator = Generator(network, interpolant).eval().requires_grad_(False)
    parts = map(stored.build, ("codec", "conditioner", "sampling"))
    return Model(generator, tuple(stored.card["shape"]), *parts)
