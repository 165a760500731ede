"""Draw docs/method.png from a run of gin/toy/cafm.gin: python tools/draw_method.py"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from safetensors.torch import load_file
from torch import Tensor

sys.path.insert(0, str(Path(__file__).parents[1]))

import cafm

TITLES = ("1. Pairs of noise and data", "2. After D's warm-up", "3. After training")
REACH = 3.0  # of the x axis
HEIGHT = 0.6  # of D at the ends of the colour scale


def data(count: int) -> Tensor:
    """Samples of the toy file's two Gaussians, from each in turn."""
    mixture = cafm.make("Mixture")
    means = torch.tensor(mixture.means, dtype=torch.float32).flatten()
    return means[torch.arange(count) % len(means)] + mixture.std * torch.randn(count)


def draw_pairs(axes: Axes) -> None:
    """Straight paths between random pairs of noise and data."""
    axes.plot([1, 0], torch.stack([torch.randn(60), data(60)]).numpy(), color="0.6", linewidth=0.6)


def draw_trajectories(axes: Axes, model: Any, steps: int = 100) -> None:
    """Follow G's velocity from evenly spread noise, with Euler steps."""
    times = torch.linspace(1, 0, steps + 1)
    points = [torch.special.ndtri((torch.arange(30) + 0.5) / 30)[:, None]]
    for t in times[:-1]:
        points.append(points[-1] - model.velocity(points[-1], t) / steps)
    axes.plot(times.numpy(), torch.stack(points)[..., 0].numpy(), color="black", linewidth=0.6)


def draw_discriminator(axes: Axes, run: Path, model: Any) -> Any:
    """Colour the plane by the D of the run's last checkpoint."""
    (file,) = max((run / "checkpoints").glob("step-*")).glob("*.safetensors")
    prefix = "discriminator/weights/network."
    weights = {name.removeprefix(prefix): t for name, t in load_file(file).items() if name.startswith(prefix)}
    network = cafm.make("MLP", shape=(1,), output="scalar", width=32).requires_grad_(False)
    network.load_state_dict(weights)
    x, t = torch.meshgrid(torch.linspace(-REACH, REACH, 120), torch.linspace(0, 1, 120), indexing="ij")
    values = network(x.reshape(-1, 1), t.flatten(), model.condition([None] * x.numel())).view(x.shape)
    grids = t.numpy(), x.numpy(), values.numpy()
    return axes.pcolormesh(*grids, cmap="RdBu_r", vmin=-HEIGHT, vmax=HEIGHT, shading="gouraud")


def draw_histogram(axes: Axes, samples: Tensor, **style: Any) -> None:
    edges = torch.linspace(-REACH, REACH, 61).tolist()
    axes.hist(samples.flatten().numpy(), edges, density=True, orientation="horizontal", **style)
    axes.set_axis_off()


def draw(out: Path, warmup: int = 500, steps: int = 3500, samples: int = 20_000) -> None:
    """Train the toy model, and draw it after the warm-up and at the end."""
    torch.manual_seed(0)
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    panels = figure.subplots(1, 6, sharey=True, width_ratios=[4, 1] * 3)
    planes, margins = panels[::2], panels[1::2]
    for plane, margin, title in zip(planes, margins, TITLES, strict=True):
        plane.set(title=title, xlim=(1, 0), ylim=(-REACH, REACH), xlabel="t (1 is noise, 0 is data)")
        draw_histogram(margin, data(50_000), color="0.75", label="data")
    planes[0].set_ylabel("x")
    draw_pairs(planes[0])

    stops = (warmup + 5, steps)  # the first is at G's first update, since a run without one is refused
    with tempfile.TemporaryDirectory() as folder:
        for plane, margin, stop in zip(planes[1:], margins[1:], stops, strict=True):
            run = cafm.train("gin/toy/cafm.gin", {"WARMUP": warmup, "STEPS": stop}, out=folder)
            model = cafm.load(run)
            colours = draw_discriminator(plane, run, model)
            draw_trajectories(plane, model)
            draw_histogram(margin, model.sample([None] * samples), histtype="step", color="black", label="G")
    margins[-1].legend(loc="center", frameon=False, handlelength=1)
    figure.colorbar(colours, ax=margins[-1], label="D(x, t)", fraction=0.2)
    figure.savefig(out, dpi=110)


if __name__ == "__main__":
    draw(Path(__file__).parents[1] / "docs" / "method.png")
