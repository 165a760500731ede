"""Optimizers. The rate, the weight decay and the clipping are settings of `Optimizer`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

import cafm
from cafm.core.contracts.options import OptimizerOptions
from cafm.core.contracts.training import GENERATOR, OUTPUT_CHANGE, OptimizerMethod
from cafm.core.registry import supply
from cafm.parallel.sharded import assign, is_sharded, local
from cafm.utils.errors import require

Betas = tuple[float, float]
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # the coefficients of Jordan et al.'s quintic iteration


@cafm.register("optimizer")
class AdamW:
    """The default optimizer. With β₁ = 0 it keeps no first moment, which saves a quarter of the training state."""

    def __call__(
        self, parameters: dict[str, nn.Parameter], betas: Betas, weight_decay: float, epsilon: float
    ) -> "FusedAdamW":
        return FusedAdamW(list(parameters.values()), betas, weight_decay, epsilon)

    def state_size(self, parameter: Tensor, betas: Betas) -> int:
        return parameter.numel() * (2 if betas[0] > 0 else 1)


class FusedAdamW:
    """torch's fused AdamW kernel, behind the interface of a `torch.optim.Optimizer`.

    It is no subclass, since that would import the compiler, which takes longer than many small runs.
    """

    _step_supports_amp_scaling = True  # torch's name for: `step` does nothing if `found_inf` is set

    def __init__(self, parameters: list[Any], betas: Betas, weight_decay: float, epsilon: float) -> None:
        self.betas, self.weight_decay, self.epsilon = betas, weight_decay, epsilon
        moments = ["second_moment", "first_moment"] if betas[0] > 0 else ["second_moment"]
        self.state = {p: {moment: torch.zeros_like(p) for moment in moments} for p in parameters}
        steps = torch.zeros(len(parameters), device=parameters[0].device)
        self.param_groups: list[dict[str, Any]] = [{"params": parameters, "lr": 0.0, "steps": steps}]
        self.found_inf: Tensor | None = None
        self._steps = list(steps)

    def step(self) -> None:
        """Update the weights, without waiting for a GPU."""
        (group,), states = self.param_groups, self.state.values()
        # Shards are not cached, because FSDP moves an uneven one at its first forward pass.
        gradients = [local(parameter.grad) for parameter in group["params"]]
        adam(
            [local(parameter) for parameter in group["params"]],
            gradients,
            [local(state["first_moment"]) for state in states] if self.betas[0] > 0 else gradients,
            [local(state["second_moment"]) for state in states],
            [],
            self._steps,
            fused=True,
            found_inf=self.found_inf,
            decoupled_weight_decay=True,
            amsgrad=False,
            beta1=float(self.betas[0]),
            beta2=float(self.betas[1]),
            lr=group["lr"],
            weight_decay=self.weight_decay,
            eps=self.epsilon,
            maximize=False,
        )


@cafm.register("optimizer")
@dataclass
class Muon:
    """Orthogonalised momentum for the hidden layers' matrices and kernels, and AdamW for all other weights.

    Its steps are scaled to the usual size of AdamW's, so one `Optimizer.rate` serves both.

    momentum: the decay of Nesterov's momentum. `Optimizer.betas` apply only to AdamW's share.
    iterations: the number of Newton-Schulz iterations that orthogonalise a step.
    exclude: patterns for the names of matrices that AdamW trains: by default embeddings, and the input and
        output layers.
    """

    momentum: float = 0.95
    iterations: int = 5
    exclude: Sequence[str] = (
        *("*embed*", "*label*", "*token*", "*input_layer*", "*conv_in*", "*proj_in*"),
        *("*final*", "*readout*", "*output_layer*", "*conv_out*", "*proj_out*"),
    )

    def __post_init__(self) -> None:
        require(0 <= self.momentum < 1, "Muon.momentum must be at least 0 and below 1.")
        require(self.iterations >= 1, "Muon.iterations must be at least 1.")

    def __call__(
        self, parameters: dict[str, nn.Parameter], betas: Betas, weight_decay: float, epsilon: float
    ) -> "MuonWithAdamW":
        matrices: list[Tensor] = []
        others: list[Tensor] = []
        for name, parameter in parameters.items():
            is_matrix = parameter.ndim > 1 and 1 < len(parameter) < parameter.numel()
            excluded = any(fnmatchcase(name, pattern) for pattern in self.exclude)
            (matrices if is_matrix and not excluded else others).append(parameter)
        require(matrices, "Muon finds no matrix to train. Shorten Muon.exclude, or use AdamW.")
        rest = FusedAdamW(others, betas, weight_decay, epsilon) if others else None
        return MuonWithAdamW(matrices, self, weight_decay, rest)


class MuonWithAdamW:
    """Muon's step. Unlike `torch.optim.Muon`, it takes convolutions' kernels, and gathers sharded matrices."""

    def __init__(self, matrices: list[Any], muon: Muon, weight_decay: float, rest: FusedAdamW | None) -> None:
        self.muon, self.weight_decay, self.rest = muon, weight_decay, rest
        self.state = {matrix: {"momentum": torch.zeros_like(matrix)} for matrix in matrices}
        self.param_groups: list[dict[str, Any]] = [{"params": matrices, "lr": 0.0}]
        if rest:
            self.state |= rest.state
            self.param_groups += rest.param_groups

    @torch.no_grad()
    def step(self) -> None:
        """Update the weights."""
        group, decay = self.param_groups[0], self.muon.momentum
        for weight in group["params"]:
            momentum = self.state[weight]["momentum"].lerp_(weight.grad, 1 - decay)
            direction = weight.grad.lerp(momentum, decay)
            whole = (direction.full_tensor() if is_sharded(direction) else direction).flatten(1)
            assign(direction, orthogonalized(whole, self.muon.iterations).reshape(weight.shape))
            size = 0.2 * max(whole.shape) ** 0.5  # gives the root mean square 0.2, as is usual for AdamW
            local(weight).mul_(1 - group["lr"] * self.weight_decay)
            local(weight).add_(local(direction), alpha=-group["lr"] * size)
        if self.rest:
            self.rest.step()


def orthogonalized(matrix: Tensor, iterations: int) -> Tensor:
    """Return a matrix with the same singular vectors, and with singular values near 1."""
    if len(matrix) > matrix.shape[1]:  # the smaller Gram matrix is cheaper
        return orthogonalized(matrix.T, iterations).T
    a, b, c = NEWTON_SCHULZ
    x = matrix / matrix.norm().clamp(min=1e-20)
    for _ in range(iterations):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


@cafm.register("optimizer")
class Bounded:
    """For G: another optimizer, at the rate at which a step moves G's output by `change`.

    The change is measured after every step, as a share of G's error u − v, and sets the next rate. The rate starts
    tiny and at most doubles in a step. `Optimizer.rate` is only its upper limit.

    method: the optimizer; by default AdamW.
    """

    watches_output = True
    FIRST_RATE, LEAST_RATE = 1e-7, 1e-9

    def __init__(self, change: float = 0.007, method: OptimizerMethod | None = None) -> None:
        require(change > 0, "Bounded.change must be positive.")
        self.change, self.method = change, method or AdamW()
        self.rate = self.FIRST_RATE

    def __call__(
        self, parameters: dict[str, nn.Parameter], betas: Betas, weight_decay: float, epsilon: float
    ) -> Any:
        offered = {"betas": betas, "weight_decay": weight_decay, "epsilon": epsilon}
        return supply(partial(self.method, parameters), **offered)

    def limit_rate(self, rate: float) -> float:
        if rate:  # a curve may pass through 0
            self.rate = min(self.rate, rate)
        return min(self.rate, rate)

    def state_size(self, parameter: Tensor, betas: Betas) -> int:
        state_size = OptimizerOptions(self.method).state_size
        return state_size(parameter, betas) if state_size else 2 * parameter.numel()

    def observe(self, step: int, player: str, statistics: Mapping[str, float]) -> None:
        if player != GENERATOR or statistics["skipped"]:
            return
        measured = statistics.get(OUTPUT_CHANGE, math.nan)
        # The root damps the noise of measuring on a few samples.
        factor = 0.5 if math.isnan(measured) else (self.change / max(measured, self.change / 4)) ** 0.5
        self.rate = max(self.rate * factor, self.LEAST_RATE)

    def state_dict(self) -> dict[str, float]:
        return {"rate": self.rate}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        self.rate = state["rate"]
