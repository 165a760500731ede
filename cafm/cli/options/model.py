"""The command-line options shared by the commands that take a model."""

import argparse
from typing import TYPE_CHECKING, Any

from cafm.cli.options import add_import_argument, positive
from cafm.utils.errors import UsageError, require, suggest

if TYPE_CHECKING:
    import torch

    from cafm.models.model import Model

# The options that set the parameter of `Sampling` with their name.
SAMPLING_OPTIONS = ("interval", "channels", "noise_scale", "labels", "decoder", "gpu_precision")


def add_model_arguments(parser: argparse.ArgumentParser, several_scales: bool = False) -> None:
    """Add the options for loading and sampling a model. `several_scales` allows a list for `--guidance`."""
    group = parser.add_argument_group("loading a model")
    add_import_argument(group)
    group.add_argument(
        "--network",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a network setting that the checkpoint does not record, e.g. heads=2 or context_start=1",
    )
    group.add_argument(
        "--interpolant", metavar="NAME", help="what a bare state dict was trained with: Linear, GVP or VP"
    )
    group.add_argument(
        "--pipeline",
        metavar="MODEL",
        help="the new place of a run's VAE and text encoder",
    )
    group.add_argument(
        "--base", metavar="MODEL", help="the new place of the weights under a LoRA run's adapters"
    )
    group.add_argument("--device", help="by default a GPU if there is one")
    group.add_argument("--batch", type=positive, metavar="N", help="samples drawn at once by each process")

    group = parser.add_argument_group("sampling", "Each defaults to the setting stored with the model.")
    group.add_argument("--seed", type=int, default=0)
    group.add_argument(
        "--protocol",
        metavar="NAME",
        help="a named set of these settings, such as default",
    )
    group.add_argument("--sampler", metavar="NAME", help="e.g. Euler, Heun or 'EulerMaruyama(strength=0.5)'")
    group.add_argument("--steps", type=positive, metavar="N")
    group.add_argument("--shift", type=float, help="above 1, more of the steps are spent near the noise")
    group.add_argument(
        "--interval",
        type=float,
        nargs=2,
        metavar=("LOW", "HIGH"),
        help="guide only where LOW < t < HIGH; t = 1 is noise",
    )
    group.add_argument("--channels", type=positive, metavar="N", help="guide only the first N channels")
    group.add_argument(
        "--noise-scale", type=float, metavar="SCALE", help="the standard deviation of the starting noise"
    )
    group.add_argument("--labels", choices=["cycle", "sorted", "random"], help="the order of the classes")
    group.add_argument(
        "--decoder", metavar="VAE", help="decode with this VAE: a folder or a Hugging Face name"
    )
    group.add_argument("--gpu-precision", choices=["float32", "tf32", "bf16"])
    scales: dict = {"nargs": "+"} if several_scales else {}
    group.add_argument(
        "--guidance", type=float, metavar="SCALE", help="the guidance scale; 1 is unguided", **scales
    )


def chosen_device(options: argparse.Namespace, default: "torch.device") -> "torch.device":
    """Return the device that `--device` names, or else `default`."""
    import torch

    if options.device is None or options.device == default.type:
        return default
    try:
        return torch.empty(0, device=options.device).device
    except (RuntimeError, AssertionError) as error:
        raise UsageError(f"--device {options.device} cannot be used: {str(error).splitlines()[0]}") from error


def load_model(path: str, options: argparse.Namespace, device: "torch.device | str") -> "Model":
    """Load a model with the command line's sampling options, except for `--guidance`."""
    from cafm.config.syntax import read_override
    from cafm.core.contracts.options import SamplerOptions
    from cafm.core.registry import make, spec_of
    from cafm.models.load import load

    settings = [read_override(text, "--network") for text in options.network]
    interpolant = component("interpolant", options.interpolant) if options.interpolant else None
    arguments = {str(setting.key): setting.value for setting in settings}
    model = load(path, device, options.pipeline, interpolant, options.base, narrow=True, **arguments)
    discrete = SamplerOptions(model.sampling.sampler).discrete
    if options.protocol:
        trained = model.sampling.noise_scale_for(model.shape)  # it belongs to the weights, not to a protocol
        model.sampling = make("Sampling", protocol=options.protocol, noise_scale=trained)
    changes = {name: value for name in SAMPLING_OPTIONS if (value := getattr(options, name)) is not None}
    stepping = {name: value for name in ("steps", "shift") if (value := getattr(options, name)) is not None}
    if options.sampler or stepping:
        spec = spec_of(component("sampler", options.sampler) if options.sampler else model.sampling.sampler)
        changes["sampler"] = make(spec.name, **{**spec.arguments, **stepping})
    model = model.with_sampling(**changes)
    require(
        SamplerOptions(model.sampling.sampler).discrete == discrete,
        f"{path} works in {'discrete' if discrete else 'continuous'} time, "
        f"unlike the sampler {type(model.sampling.sampler).__name__}. Keep the model's own.",
    )
    return model


def sized(model: "Model", side: int | None) -> "Model":
    """Return the model for square images of this side, or of its own size if `side` is None."""
    return model if side is None or model.sample_shape[1:] == (side, side) else model.with_size(side, side)


def guided(model: "Model", scale: float | None) -> "Model":
    """Return the model with this guidance scale, or with its own if `scale` is None."""
    if scale is None:
        return model
    conditional = model.fields or model.conditioner.examples(1) != [None]
    require(scale == 1 or conditional, "This model is unconditional, so it cannot be guided.")
    return model.with_sampling(guidance=scale)


def component(kind: str, text: str) -> Any:
    """Build a component from the command line's text for it. `Name=VALUE` sets its first parameter."""
    from cafm.config.syntax import read_component
    from cafm.core.registry import components

    name, arguments = read_component(text)
    known = components(kind)
    require(name in known, f"There is no {kind} {name}.{suggest(name, known)} There are: {', '.join(known)}.")
    if "" in arguments:
        require(known[name].parameters, f"{name} takes no arguments.")
        arguments = {next(iter(known[name].parameters)): arguments[""]}
    return known[name].build(**arguments)
