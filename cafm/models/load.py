"""`cafm.load`."""

import re
from pathlib import Path
from typing import Any

import torch

from cafm.core.contracts.flow import Interpolant
from cafm.core.generator import Generator
from cafm.core.registry import find_stored, make, rebuild, spec_of, written
from cafm.core.state_dicts import allocate, construct, require_match, tensors_of
from cafm.models.files import PARTS, Stored, read_weights, relocated
from cafm.models.model import Model
from cafm.models.probe import check_behaviour
from cafm.models.sampling import named_protocol
from cafm.parallel.sharded import assign
from cafm.utils.errors import UsageError, require
from cafm.utils.imagenet import imagenet_synsets


def load(
    path: str | Path,
    device: torch.device | str = "cpu",
    pipeline: str | Path | None = None,
    interpolant: Interpolant | None = None,
    **network_arguments: Any,
) -> Model:
    """A model from a run's folder, a model file, a public SiT or JiT checkpoint, or a Z-Image folder or Hub name.

    `network_arguments` give what a public checkpoint's shapes cannot tell for a size of one's own:
    `heads` for SiT, `context_start` for JiT. `pipeline` says where a Z-Image run's VAE and text encoder now are.
    `interpolant` is the path of a bare state dict, if that is not the linear one.
    """
    stored = relocated(read_weights(path), pipeline)
    description = generator_description(stored)
    if description is None:
        raise UsageError(f"{stored.path} is neither a cafm model nor a checkpoint of SiT or JiT.")
    component = find_stored(description)
    try:
        network = construct(component.cls, lambda: rebuild(description, **network_arguments))
    except UsageError as error:
        asked = re.search(r"\.(\w+) must be given", error.message)
        hint = f" Add --network {asked[1]}=N, or in Python {asked[1]}=N to cafm.load." if asked else ""
        raise UsageError(f"{stored.path}: {error.message}{hint}") from None
    require_match(stored.path, stored.tensors, tensors_of(network), f"a {component.name}")
    interpolant = _interpolant(stored, interpolant)
    remedy = 'Name its path as --interpolant NAME, or in Python as interpolant=cafm.make("NAME").'
    check_behaviour(stored, type(interpolant).__name__, remedy, **network_arguments)
    allocate(network, torch.device(device))
    for name, tensor in tensors_of(network).items():
        assign(tensor, stored.tensors[name])
    network.eval().requires_grad_(False)

    generator = Generator(network, interpolant)
    if card := stored.card:
        return Model(generator, tuple(card["shape"]), *(rebuild(card[part]) for part in PARTS))
    shape, classes = (description["arguments"][name] for name in ("shape", "classes"))
    codec = make("VAE" if shape[0] == 4 else "Pixels")  # four channels are Stable Diffusion's latents
    sampling = named_protocol(component.name.lower(), shape)
    sampling = sampling.replace(noise_scale=stored.training.noise_scale or sampling.noise_scale)
    labels = make("Labels", classes=classes, class_names=imagenet_synsets() if classes == 1000 else ())
    return Model(generator, shape, codec, labels, sampling)


def trained_interpolant(stored: Stored) -> dict[str, Any] | None:
    """The path that the weights were trained on, as `Spec.to_json`; None if their file does not say."""
    if stored.card:
        return stored.card["interpolant"]
    return spec_of(make(stored.training.interpolant)).to_json() if stored.training.interpolant else None


def _interpolant(stored: Stored, given: Interpolant | None) -> Interpolant:
    if (trained := trained_interpolant(stored)) is None:
        return given or make("Linear")
    require(
        given is None or written(given) == written(rebuild(trained)),
        f"{stored.path} was trained on the interpolant {trained['component']}. Leave the interpolant out.",
    )
    return rebuild(trained)


def generator_description(stored: Stored) -> dict[str, Any] | None:
    output = stored.network and stored.network["arguments"].get("output")
    require(output != "scalar", f"{stored.path} holds a discriminator, where a generator is needed.")
    return stored.network
