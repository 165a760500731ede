"""The command-line options shared by the commands that take a model."""

import argparse
import ast
import sys
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cafm.utils.errors import UsageError, require, suggest

if TYPE_CHECKING:
    import torch

    from cafm.models.model import Model

CHOICES = ("interval", "channels", "noise_scale", "labels", "decoder", "gpu_precision")


def add_model_arguments(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("loading a model")
    add_import_argument(group)
    group.add_argument(
        "--network",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="what a checkpoint's shapes cannot tell, e.g. heads=2 or context_start=1",
    )
    group.add_argument(
        "--interpolant", metavar="NAME", help="the path of a bare state dict: Linear, GVP or VP"
    )
    group.add_argument("--pipeline", metavar="MODEL", help="where a run's VAE and text encoder now are")
    group.add_argument("--device", help="by default a GPU if there is one")
    group.add_argument("--batch", type=positive, metavar="N", help="samples at once on each rank")

    group = parser.add_argument_group("sampling", "Each defaults to what the model carries.")
    group.add_argument("--seed", type=int, default=0)
    group.add_argument("--protocol", metavar="NAME", help="start from these choices: default, or a family's")
    group.add_argument("--sampler", metavar="NAME", help="e.g. Euler, Heun or 'EulerMaruyama(strength=0.5)'")
    group.add_argument("--steps", type=positive, metavar="N")
    group.add_argument("--shift", type=float, help="above 1, more of the steps are spent near the noise")
    group.add_argument(
        "--interval",
        type=float,
        nargs=2,
        metavar=("LOW", "HIGH"),
        help="guide where LOW < t < HIGH; 1 is noise",
    )
    group.add_argument("--channels", type=positive, metavar="N", help="guide only the first N channels")
    group.add_argument(
        "--noise-scale", type=float, metavar="SCALE", help="the deviation of the starting noise"
    )
    group.add_argument("--labels", choices=["cycle", "sorted", "random"], help="the order of the classes")
    group.add_argument("--decoder", metavar="VAE", help="a folder or a Hugging Face name")
    group.add_argument("--gpu-precision", choices=["float32", "tf32", "bf16"])
    return group


def add_import_argument(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module or .py file that registers components of your own",
    )


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)


def import_modules(options: argparse.Namespace) -> None:
    for name in options.modules:
        file = Path(name).expanduser() if name.endswith(".py") else None
        sys.path.append(str(file.parent.resolve() if file else Path.cwd()))
        try:
            import_module(file.stem if file else name)
        except ModuleNotFoundError as error:
            raise UsageError(f"--import {name} failed: there is no module {error.name}.") from error


def chosen_device(options: argparse.Namespace, default: "torch.device") -> "torch.device":
    import torch

    if options.device is None or options.device == default.type:
        return default
    try:
        return torch.empty(0, device=options.device).device
    except (RuntimeError, AssertionError) as error:
        raise UsageError(f"--device {options.device} cannot be used: {str(error).splitlines()[0]}") from error


def load_model(path: str, options: argparse.Namespace, device: "torch.device | str") -> "Model":
    """With the sampling choices of the command line, except for the guidance scale."""
    from cafm.core.contracts.options import SamplerOptions
    from cafm.core.registry import make, spec_of
    from cafm.models.load import load

    pairs = (setting.partition("=") for setting in options.network)
    interpolant = component("interpolant", options.interpolant) if options.interpolant else None
    model = load(
        path, device, options.pipeline, interpolant, **{name: _literal(value) for name, _, value in pairs}
    )
    discrete = SamplerOptions(model.sampling.sampler).discrete
    if options.protocol:
        trained = model.sampling.noise_scale_for(model.shape)  # it belongs to the weights, not to a protocol
        model.sampling = make("Sampling", protocol=options.protocol, noise_scale=trained)
    changes = {name: value for name in CHOICES if (value := getattr(options, name)) is not None}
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


def guided(model: "Model", scale: float | None) -> "Model":
    if scale is None:
        return model
    conditional = model.conditioner.examples(1) != [None]
    require(scale == 1 or conditional, "This model is unconditional, so it cannot be guided.")
    return model.with_sampling(guidance=scale)


def component(kind: str, text: str) -> Any:
    """From `Name`, from `Name=VALUE`, which sets its first parameter, or from `Name(key=value, ...)`."""
    from cafm.core.registry import components

    name, _, first = (
        text.partition("=") if "(" not in text.partition("=")[0] else (text.partition("(")[0], "", "")
    )
    known = components(kind)
    require(name in known, f"There is no {kind} {name}.{suggest(name, known)} There are: {', '.join(known)}.")
    if first:
        require(known[name].parameters, f"{name} takes no arguments.")
        return known[name].build(**{next(iter(known[name].parameters)): _literal(first)})
    return known[name].build(**({} if text == name else _keywords(text)))


def _keywords(text: str) -> dict[str, Any]:
    try:
        call = ast.parse(text, mode="eval").body
        if isinstance(call, ast.Call) and not call.args:
            return {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError):
        pass
    raise UsageError(f"{text} cannot be read. Write it like Name(number=1, text='in quotes').")


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError):
        return text
