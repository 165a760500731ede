"""Previews of models whose samples are vectors."""

from collections.abc import Sequence
from typing import Any

import torch
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor, nn

from cafm.core.contracts.data import Condition
from cafm.core.generator import interpolate
from cafm.core.registry import spec_of
from cafm.evaluation.array_plots import rendered
from cafm.models.guidance import GuidedField
from cafm.models.model import Model

PATHS = 60
RESOLUTION = 64


def scatter(real: Tensor, generated: Tensor, step: int) -> Image.Image:
    """Plot the first two coordinates of real and generated samples."""
    figure = Figure(figsize=(3.6, 3.6), layout="constrained")
    limit = 1.25 * float(real.flatten(1)[:, :2].abs().max())
    axes = figure.add_subplot(
        title=f"step {step:,}", xlim=(-limit, limit), ylim=(-limit, limit), aspect="equal"
    )
    for points, color, label in ((real, "silver", "data"), (generated, "tab:blue", "generated")):
        axes.scatter(points.flatten(1)[:, 0], points.flatten(1)[:, 1], s=2, color=color, label=label)
    axes.legend(loc="upper right", markerscale=4, fontsize="small")
    return rendered(figure)


@torch.no_grad()
def flow_in_one_dimension(
    model: Model, discriminator: nn.Module | None, real: Tensor, conditions: Sequence[Condition], step: int
) -> Image.Image:
    """Plot the true flow, G's trajectories, D's potential and the samples, as in the paper's Figure 2."""
    limit = max(3.0, 1.2 * float(real.abs().max()))
    figure = Figure(figsize=(3.6, 10 if discriminator else 7.6), layout="constrained")
    figure.suptitle(f"step {step:,}")
    *maps, histogram = figure.subplots(4 if discriminator else 3)
    titles = ("flow: density of $x_t$", "G's trajectories", "D's potential")
    for axes, title in zip(maps, titles, strict=False):
        axes.set(title=title, xlim=(1, 0), ylim=(-limit, limit), xlabel="t (noise → data)")
    edges, times = torch.linspace(-limit, limit, RESOLUTION + 1), torch.linspace(0, 1, RESOLUTION)
    area: dict[str, Any] = {"extent": (0, 1, -limit, limit), "origin": "lower", "aspect": "auto"}

    data = real.repeat(10, 1)
    noise = torch.randn_like(data)
    noised = (interpolate(model.generator.interpolant, data, noise, t[None])[0] for t in times)
    density = torch.stack([x.histogram(edges).hist for x in noised], dim=1).sqrt()
    for axes, alpha in zip(maps, (1, 0.35), strict=False):
        axes.imshow(density.numpy(), cmap="Greys", alpha=alpha, **area)

    paths = _trajectories(model, conditions[:PATHS])
    positions = torch.stack(list(paths.values())).cpu().numpy()
    maps[1].plot(list(paths), positions, color="tab:blue", linewidth=0.5)
    if discriminator:
        potential = _potential(model, discriminator, (edges[1:] + edges[:-1]) / 2, times)
        bound = float(potential.abs().max())
        figure.colorbar(maps[2].imshow(potential.numpy(), cmap="coolwarm", vmin=-bound, vmax=bound, **area))

    histogram.hist(real[:, 0].numpy(), edges.numpy(), density=True, color="silver", label="data")
    generated = model.sample(conditions)[:, 0].nan_to_num().clamp(-limit, limit).cpu()
    histogram.hist(generated.numpy(), edges.numpy(), density=True, histtype="step", label="generated")
    histogram.set(title="samples", yticks=[])
    histogram.legend(fontsize="small")
    return rendered(figure)


def _trajectories(model: Model, conditions: Sequence[Condition]) -> dict[float, Tensor]:
    """Return, for each time, where the model's own sampler has taken evenly spread noise."""
    visited: dict[float, Tensor] = {}

    class Recording(GuidedField):
        def __call__(self, x: Tensor, t: float, target: float | None = None) -> Tensor:
            visited[t] = x[:, 0]
            return super().__call__(x, t, target)

    field = Recording(model.generator, model.sampling.replace(guidance=1), model.condition(conditions))
    like = next(model.generator.parameters())
    quantiles = (torch.arange(len(conditions), device=like.device, dtype=like.dtype) + 0.5) / len(conditions)
    start = torch.special.ndtri(quantiles)[:, None]
    visited[0.0] = model.sampling.sampler(field, start, lambda: torch.randn_like(start))[:, 0]
    return visited


def _potential(model: Model, discriminator: nn.Module, positions: Tensor, times: Tensor) -> Tensor:
    """Return D's value on the grid of `positions` × `times`."""
    like = next(model.generator.parameters())
    x, t = torch.cartesian_prod(positions, times).to(like.device, like.dtype).T.contiguous()
    inputs = x[:, None], t, model.condition([None] * len(x))
    if spec_of(discriminator).kind == "formulation":
        values = discriminator(*inputs, torch.zeros_like(x)[None, :, None]).potential
    else:
        values = discriminator(*inputs)
    return values.view(len(positions), len(times)).cpu()
