"""CAFM's logits and losses for plain modules, in a training loop of your own. Here too, t = 0 is data."""

from collections.abc import Callable, Sequence
from typing import Any, get_args

import torch
from torch import Tensor, nn

from cafm.components.contrastives import LeastSquares
from cafm.components.interpolants import Linear
from cafm.components.objectives.cafm import CAFM
from cafm.components.regularizers import Centering
from cafm.core.contracts import KINDS
from cafm.core.contracts.flow import Interpolant, Prediction, TimeSampler
from cafm.core.contracts.options import NetworkOptions, RegularizerOptions
from cafm.core.contracts.training import DISCRIMINATOR, GENERATOR, Batch, Contrastive, Regularizer, Verdict
from cafm.core.generator import Generator
from cafm.derivatives.callables import Mode, fresh_casts, judge
from cafm.utils.errors import require

Network = Callable[..., Tensor]  # called as f(x, t), or as f(x, t, condition) if there is a condition


def jvp_logits(
    D: Network,
    x_t: Tensor,
    t: Tensor | float,
    velocities: Tensor | Sequence[Tensor],
    condition: Any = None,
    *,
    mode: Mode = "reverse",
) -> Verdict:
    """Return the logit ⟨∇ₓD, w⟩ + ∂D/∂t of each velocity w, as (K, B), and D's own value, as (B,).

    D: any callable that gives one number for each sample.
    x_t: (B, ...).
    t: (B,), or one number for all.
    velocities: (K, B, ...), or a list of K tensors in the shape of `x_t`.
    mode: "forward" is slower, and allows a D whose samples interact.

    Both results are differentiable by everything that they depend on.
    """
    stacked = velocities if isinstance(velocities, Tensor) else torch.stack(list(velocities))
    require(
        stacked.shape[1:] == x_t.shape,
        f"velocities must have the shape (K, {', '.join(map(str, x_t.shape))}), not {tuple(stacked.shape)}. "
        "Give a single one as [velocity].",
    )
    x_t = _widened(x_t)
    t = _times(t, x_t)
    trained = not _is_frozen(D) or x_t.requires_grad or t.requires_grad
    return judge(D, x_t, t, stacked.to(x_t.dtype), condition, mode, trained)


def discriminator_loss(G: Network, D: Network, x: Tensor, condition: Any = None, **options: Any) -> Tensor:
    """Return D's loss on the real samples x (B, ...), as a scalar whose `backward` reaches D alone.

    G gives the velocity dx/dt at x_t, which is noise − x on the default path. D gives one number for each sample.
    These keywords choose other components than the paper's:

    interpolant: the path; by default `Linear`.
    prediction: "data" or "noise", if G's output is that and not the velocity.
    times: a time sampler; by default t is uniform.
    t, noise: the times (B,) and the noise (B, ...) themselves, in place of random ones.
    contrastive: by default `LeastSquares`.
    regularizers: by default `Centering`. Each applies to its own player.
    step: the training step, for a regularizer whose weight is a curve.
    mode: as for `jvp_logits`.
    """
    return _loss(DISCRIMINATOR, G, D, x, condition, **options)


def generator_loss(G: Network, D: Network, x: Tensor, condition: Any = None, **options: Any) -> Tensor:
    """Return G's loss on the real samples x (B, ...), as a scalar whose `backward` reaches G alone.

    It takes the keywords of `discriminator_loss`.
    """
    return _loss(GENERATOR, G, D, x, condition, **options)


def _loss(
    player: str,
    G: Any,
    D: Network,
    x: Tensor,
    condition: Any,
    *,
    interpolant: Interpolant | None = None,
    prediction: Prediction | None = None,
    times: TimeSampler | None = None,
    t: Tensor | float | None = None,
    noise: Tensor | None = None,
    contrastive: Contrastive | None = None,
    regularizers: Sequence[Regularizer] | None = None,
    step: int = 0,
    mode: Mode = "reverse",
) -> Tensor:
    _require_components(interpolant=interpolant, time_sampler=times, contrastive=contrastive)
    require(isinstance(regularizers, Sequence | None), "regularizers must be a list.")
    for regularizer in regularizers or ():
        _require_components(regularizer=regularizer)
        require(
            not RegularizerOptions(regularizer).models,
            "Only `cafm train` builds a regularizer's frozen models.",
        )
    require(prediction in (None, *get_args(Prediction)), f"prediction must be one of {get_args(Prediction)}.")
    trained = G if player == GENERATOR else D
    require(
        not (_is_frozen(trained) and torch.is_grad_enabled()),
        f"The {player} has no trainable weights. Call its requires_grad_() first.",
    )
    x = _widened(x).detach()
    require(t is None or times is None, "Give either t or times.")
    drawn: Any = t
    if t is None:
        drawn = times(len(x), x.device) if times else torch.rand(len(x), device=x.device)
    noise = torch.randn_like(x) if noise is None else noise.detach().to(x)
    require(
        noise.shape == x.shape, f"noise must have the shape of x, {tuple(x.shape)}, not {tuple(noise.shape)}."
    )

    def discriminator(x_t: Tensor, t: Tensor, condition: Any, velocities: Tensor) -> Verdict:
        return judge(D, x_t, t, velocities, condition, mode, trained=player == DISCRIMINATOR)

    objective = CAFM(
        nn.Module, contrastive or LeastSquares(), [Centering()] if regularizers is None else regularizers
    )
    models = {GENERATOR: _generator(G, interpolant, prediction), DISCRIMINATOR: discriminator}
    with fresh_casts(x.device):
        losses = objective(player, models, Batch(x, noise, _times(drawn, x).detach(), condition), step)
    return torch.stack(list(losses.terms.values())).sum()


def _require_components(**given: Any) -> None:
    for kind, value in given.items():
        require(
            value is None or (isinstance(value, KINDS[kind]) and not isinstance(value, type)),
            f'{value!r} is no {kind.replace("_", " ")}. Build one with cafm.make("NAME").',
        )


def _is_frozen(network: Network) -> bool:
    return isinstance(network, nn.Module) and not any(p.requires_grad for p in network.parameters())


def _generator(G: Any, interpolant: Interpolant | None, prediction: Prediction | None) -> Generator:
    """Wrap a user's G, which may be inside DDP, and may be the `generator` of a model that cafm has loaded."""
    inner = G.module if isinstance(G, nn.parallel.DistributedDataParallel) else G
    inner = getattr(inner, "_orig_mod", inner)  # compiled
    if not isinstance(inner, Generator):
        options = NetworkOptions(inner)
        declared = options.prediction if isinstance(options.prediction, str) else "velocity"  # else a layer
        return Generator(_Called(G, prediction or declared, options.floor), interpolant or Linear())
    require(not (interpolant or prediction), "A cafm generator has its own interpolant and prediction.")
    generator = Generator(_Called(G, "velocity"), inner.interpolant)
    generator.damped = inner.damped  # type: ignore[method-assign]
    return generator


class _Called(nn.Module):
    """Calls a user's G as a network."""

    def __init__(self, function: Network, prediction: Prediction, floor: float = 0.0) -> None:
        super().__init__()
        self.function, self.prediction, self.floor = function, prediction, floor

    def forward(self, x: Tensor, t: Tensor, condition: Any) -> Tensor:
        output = self.function(x, t) if condition is None else self.function(x, t, condition)
        require(isinstance(output, Tensor), f"G must return a tensor, not a {type(output).__name__}.")
        require(
            output.shape == x.shape,
            f"G must return the shape of x, {tuple(x.shape)}, not {tuple(output.shape)}.",
        )
        return output


def _widened(x: Tensor) -> Tensor:
    """Under autocast, keep samples and times in float32, since bf16 has only 128 numbers between 0.5 and 1."""
    require(x.is_floating_point(), f"Samples must be floats, for images in about [−1, 1], and not {x.dtype}.")
    require(
        x.ndim > 1, f"Samples must have the shape (B, ...), as in (B, 1) for numbers, not {tuple(x.shape)}."
    )
    return (
        x.to(torch.promote_types(x.dtype, torch.float32)) if torch.is_autocast_enabled(x.device.type) else x
    )


def _times(t: Any, x: Tensor) -> Tensor:
    require(not isinstance(t, tuple), "CAFM needs one time for each sample, not the pairs of AFM.")
    times = torch.as_tensor(t, dtype=x.dtype, device=x.device)
    require(times.shape in ((), (len(x),)), f"t must have the shape ({len(x)},), not {tuple(times.shape)}.")
    return times.expand(len(x)).contiguous()
