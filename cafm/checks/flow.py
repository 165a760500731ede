"""Checks of interpolants, time samplers, networks and samplers."""

import copy
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from cafm.checks.expect import expect, expect_derivative, expect_repeatable, expect_tensor, relative_error
from cafm.checks.options import check_options
from cafm.core.blocks import listed_blocks
from cafm.core.contracts.options import NetworkOptions
from cafm.core.registry import Component, make
from cafm.derivatives import forward_mode, reverse_mode
from cafm.derivatives.staged import prepare
from cafm.utils.errors import require
from cafm.utils.precision import CPU

BATCH = 3


def check_interpolant(interpolant: Any) -> None:
    """Check an interpolant's shapes, derivatives and end points."""
    t = torch.linspace(0.02, 0.98, 25, dtype=torch.float64)
    values = interpolant(t)
    expect(len(values) == 4, "it must return α, σ, α′ and σ′.")
    for name, value in zip(("α", "σ", "α′", "σ′"), values, strict=True):
        expect_tensor(value, t.shape, name)
    expect_derivative(values[2], lambda h: interpolant(t + h)[0], "α′", 1e-5)
    expect_derivative(values[3], lambda h: interpolant(t + h)[1], "σ′", 1e-5)
    alpha, sigma, *_ = interpolant(t.new_tensor([0, 1]))
    expect(
        (torch.stack([alpha, sigma]) - torch.eye(2)).abs().max() < 0.1,
        f"t = 0 must be data and t = 1 noise, but there α is {alpha.tolist()} and σ is {sigma.tolist()}.",
    )


def check_time_sampler(sampler: Any) -> None:
    """Check that times have the right shape and range, and follow the seed."""

    def draw() -> tuple[Tensor, ...]:
        drawn = sampler(500, CPU)
        return drawn if isinstance(drawn, tuple) else (drawn,)

    times = draw()
    for t in times:
        expect_tensor(t, (500,), "500 times")
        expect(t.is_floating_point() and 0 <= t.min() <= t.max() <= 1, "times must be floats from 0 to 1.")
    expect((times[-1] <= times[0]).all(), "a target time cannot lie after its source time.")
    expect_repeatable(lambda: torch.stack(draw()), "its times")


def check_network(network: Any, **arguments: Any) -> None:
    """Check a network instance, or a registered class both as a generator and as a discriminator."""
    if not isinstance(network, Component):
        known = {**(network._spec.arguments if hasattr(network, "_spec") else {}), **arguments}
        require("shape" in known, "Say what one sample looks like: cafm.check(network, shape=(3, 32, 32)).")
        _check_instance(network, known)
        return
    for output in ("field", "scalar") if "output" in network.parameters else (None,):
        known = {"shape": (3, 32, 32), "classes": 2, "output": output, **arguments}
        context = {name: value for name, value in known.items() if name in network.parameters}
        own = {name: value for name, value in arguments.items() if name not in ("shape", "classes")}
        _check_instance(network.build(**context | own), known)


def _check_instance(network: nn.Module, known: dict[str, Any]) -> None:
    expect(isinstance(network, nn.Module), "it must be a torch.nn.Module.")
    check_options(network, "network")
    table = NetworkOptions(network).label_table
    expect(
        table is None or table in network.state_dict(),
        f"its `label_table`, {table}, is not in its state dict.",
    )
    network = perturbed(copy.deepcopy(network).to(CPU, torch.float64).requires_grad_())
    x = torch.randn(BATCH, *known["shape"], dtype=torch.float64)
    t = torch.linspace(0.2, 0.8, BATCH, dtype=torch.float64)
    condition, example = known.get("condition"), NetworkOptions(network).example_condition
    if condition is None:
        labels = torch.arange(BATCH) % (known.get("classes", 0) + 1)
        condition = example(BATCH) if example else TensorDict(label=labels, batch_size=[BATCH])
    output = network(x, t, condition, t / 2) if known.get("target_time") else network(x, t, condition)
    scalar = known["output"] == "scalar" if known.get("output") else getattr(output, "ndim", 2) < 2
    hint = "" if known.get("output") else f" (or ({BATCH},), as a discriminator's)"
    expect_tensor(output, x.shape[:1] if scalar else x.shape, f"the output{hint}")
    if scalar:
        _check_discriminator(network, x, t, condition)


def _check_discriminator(network: nn.Module, x: Tensor, t: Tensor, condition: TensorDict) -> None:
    potential = network(x, t, condition)
    expect(
        potential.equal(network(x, t, condition)), "a discriminator must be deterministic. Turn dropout off."
    )
    others_changed = network(torch.cat([x[:1], 1 - x[1:]]), torch.cat([t[:1], t[1:] / 2]), condition)
    expect(
        relative_error(others_changed[0], potential[0]) < 1e-6,
        "one sample's value depends on the others in its batch, which reverse mode cannot separate. "
        "Replace BatchNorm and the like, or use JVP.mode = 'forward'.",
    )
    w = torch.randn_like(x)
    parameters = list(network.parameters())
    directions = [torch.randn_like(parameter) / parameter.numel() ** 0.5 for parameter in parameters]

    def along_weights(h: float) -> Tensor:
        torch._foreach_add_([p.data for p in parameters], directions, alpha=h)
        with torch.no_grad():
            logits = reverse_mode(network, x, t, condition, w[None]).logits
        torch._foreach_add_([p.data for p in parameters], directions, alpha=-h)
        return logits.sum()

    def along_velocity(h: float) -> Tensor:
        return network(x + h * w, t + h, condition)

    def check_derivatives(differentiate: Any, how: str) -> None:
        logits = differentiate(network, x, t, condition, w[None]).logits[0]
        expect_derivative(logits, along_velocity, f"its derivative {how}", 0.01)
        gradients = torch.autograd.grad(logits.sum(), parameters, materialize_grads=True)
        slope = torch.stack([(g * d).sum() for g, d in zip(gradients, directions, strict=True)]).sum()
        expect_derivative(slope, along_weights, f"the gradient of its derivative {how}", 0.01)

    check_derivatives(reverse_mode, "in reverse mode")
    check_derivatives(forward_mode, "in forward mode")
    if listed_blocks(network):
        prepare(network, recompute=False, compiled=False)
        check_derivatives(reverse_mode, "block by block")


@torch.no_grad()
def perturbed(module: nn.Module, std: float = 0.1) -> nn.Module:
    """Give random values to the parameters that are all zero, since they would hide whatever lies behind them."""
    for parameter in module.parameters():
        if not parameter.any():
            parameter.normal_(std=std)
    return module


class _ToOnePoint:
    """The exact field for data that is always 2."""

    def __init__(self) -> None:
        self.interpolant = make("Linear")

    def __call__(self, x: Tensor, t: float, target: float | None = None) -> Tensor:
        expect(
            isinstance(t, int | float) and 0 <= t <= 1,
            f"the field's time is one number from 0 to 1, not {t}.",
        )
        return (x - 2) / max(t, 1e-3)


def check_sampler(sampler: Any) -> None:
    """Check that a sampler follows a known field to its end."""
    noise = torch.randn(200, 2)
    result = sampler(_ToOnePoint(), noise.clone(), lambda: torch.randn_like(noise))
    expect_tensor(result, noise.shape, "the result")
    expect(
        (result - 2).abs().mean() < 0.25,
        f"on a field that leads to 2 it ends near {result.mean():.2f} ± {result.std():.2f}. It must go from "
        "t = 1 to t = 0, and the field is dx/dt.",
    )
