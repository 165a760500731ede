"""A model with its optimizer, gradient clipping and EMA."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from cafm.core.contracts.training import value_at
from cafm.core.state_dicts import plain_name, tensors_of
from cafm.parallel.layout import Layout
from cafm.parallel.sharded import local
from cafm.training.settings import Optimizer


class Player:
    """Trains one model with AdamW, and updates its `ema` if it has one.

    All state exists from the start, so a checkpoint is whole even before the player's first update.
    """

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, layout: Layout, ema: nn.Module | None, ema_decay: float
    ) -> None:
        self.model, self.optimizer, self.layout = model, optimizer, layout
        self.ema, self.ema_decay = ema, ema_decay
        self.parameters = {plain_name(name): p for name, p in model.named_parameters() if p.requires_grad}
        # Wrapped now, since DDP never synchronises parameters that are frozen when it wraps them.
        self.trained, self.accumulating = layout.for_training(model)

        # With β₁ = 0 the first moment is the gradient itself, which saves a quarter of the training state.
        kinds = ["second_moment", "first_moment"] if optimizer.betas[0] > 0 else ["second_moment"]
        self.moments = {k: {name: torch.zeros_like(p) for name, p in self.parameters.items()} for k in kinds}
        self.counts = torch.zeros(len(self.parameters), device=layout.world.device)  # Adam's step for each
        self.skipped = torch.zeros(1, device=layout.world.device)  # how many updates in a row were skipped

        self._counts = list(self.counts)
        ema_parameters = {plain_name(name): p for name, p in ema.named_parameters()} if ema else {}
        self.ema_parameters = {name: p for name, p in ema_parameters.items() if name in self.parameters}

    def set_trainable(self, trainable: bool) -> None:
        """Freeze or unfreeze the parameters that this player trains."""
        for parameter in self.parameters.values():
            parameter.requires_grad_(trainable)

    @torch.no_grad()
    def update(self, step: int, micro_batches: int) -> dict[str, Tensor]:
        """Apply the gradients summed over `micro_batches`, unless one is not finite. Never waits for a GPU."""
        settings, weights = self.optimizer, _shards(self.parameters)
        gradients = [
            local(torch.zeros_like(p) if p.grad is None else p.grad) for p in self.parameters.values()
        ]
        squares = torch.stack(torch._foreach_norm(gradients)).square().sum()
        norm = self.layout.sum_over_shards(squares).sqrt() / micro_batches
        skip = (~norm.isfinite()).float()
        if settings.clip or micro_batches > 1:
            excess = (norm / settings.clip).clamp(min=1) if settings.clip else 1
            torch._foreach_div_(gradients, micro_batches * excess)
        adam(
            weights,
            gradients,
            _shards(self.moments["first_moment"]) if "first_moment" in self.moments else gradients,
            _shards(self.moments["second_moment"]),
            [],
            self._counts,
            fused=True,
            found_inf=skip,
            decoupled_weight_decay=True,
            amsgrad=False,
            beta1=float(settings.betas[0]),
            beta2=float(settings.betas[1]),
            lr=value_at(settings.rate, step),
            weight_decay=settings.weight_decay,
            eps=settings.epsilon,
            maximize=False,
        )
        for parameter in self.parameters.values():
            parameter.grad = None
        self.skipped.add_(1).mul_(skip)
        if self.ema:
            torch._foreach_lerp_(_shards(self.ema_parameters), weights, 1 - self.ema_decay)
            for ours, theirs in zip(self.ema.buffers(), self.model.buffers(), strict=True):
                ours.copy_(theirs)
        return {"gradient_norm": norm, "skipped": skip}

    def state(self) -> dict[str, Tensor]:
        """Return the live tensors of a checkpoint, under names that no layout changes."""
        groups = {"weights": tensors_of(self.model), "average": tensors_of(self.ema) if self.ema else {}}
        return flattened(groups | self.moments) | {"updates": self.counts, "failures": self.skipped}


def flattened(groups: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Join groups of tensors under the names "group/name"."""
    return {f"{group}/{name}": tensor for group, named in groups.items() for name, tensor in named.items()}


def _shards(tensors: Mapping[str, Tensor]) -> list[Tensor]:
    """Return this rank's parts. Do not cache them: FSDP moves an uneven shard at its first forward pass."""
    return [local(tensor) for tensor in tensors.values()]
