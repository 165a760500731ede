"""A model with its optimizer, gradient clipping and EMA."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from cafm.core.state_dicts import plain_name, tensors_of
from cafm.parallel.layout import Layout
from cafm.parallel.sharded import local
from cafm.training.optimization import Optimization
from cafm.training.settings import Optimizer


class Player:
    """Trains one model, and updates its `ema` if it has one."""

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, layout: Layout, ema: nn.Module | None, ema_decay: float
    ) -> None:
        self.model, self.clip, self.layout = model, optimizer.clip, layout
        self.ema, self.ema_decay = ema, ema_decay
        self.parameters = {plain_name(name): p for name, p in model.named_parameters() if p.requires_grad}
        # Wrapped now, since DDP never synchronises parameters that are frozen when it wraps them.
        self.trained, self.accumulating = layout.for_training(model)
        self.optimization = Optimization(optimizer, self.parameters)
        self.counts = torch.zeros(1, dtype=torch.int64, device=layout.world.device)  # of applied updates
        self.skipped = torch.zeros(1, device=layout.world.device)  # how many updates in a row were skipped

        ema_parameters = {plain_name(name): p for name, p in ema.named_parameters()} if ema else {}
        self.ema_parameters = {name: p for name, p in ema_parameters.items() if name in self.parameters}

    def set_trainable(self, trainable: bool) -> None:
        """Freeze or unfreeze the parameters that this player trains."""
        for parameter in self.parameters.values():
            parameter.requires_grad_(trainable)

    @torch.no_grad()
    def update(self, step: int, micro_batches: int) -> dict[str, Tensor]:
        """Apply the gradients summed over `micro_batches`, unless one is not finite."""
        for parameter in self.parameters.values():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        gradients = [local(parameter.grad) for parameter in self.parameters.values()]
        squares = torch.stack(torch._foreach_norm(gradients)).square().sum()
        norm = self.layout.sum_over_shards(squares).sqrt() / micro_batches
        finite = norm.isfinite()
        skip = (~finite).float()
        if self.clip or micro_batches > 1:
            excess = (norm / self.clip).clamp(min=1) if self.clip else 1
            torch._foreach_div_(gradients, micro_batches * excess)
        self.optimization.step(step, skip)
        for parameter in self.parameters.values():
            parameter.grad = None
        self.counts.add_(finite)
        self.skipped.add_(1).mul_(skip)
        if self.ema:
            torch._foreach_lerp_(_shards(self.ema_parameters), _shards(self.parameters), 1 - self.ema_decay)
            for ours, theirs in zip(self.ema.buffers(), self.model.buffers(), strict=True):
                ours.copy_(theirs)
        return {"gradient_norm": norm, "skipped": skip}

    def state(self) -> dict[str, Tensor]:
        """Return the live tensors of a checkpoint, under names that no layout changes."""
        groups = {"weights": tensors_of(self.model), "average": tensors_of(self.ema) if self.ema else {}}
        own = flattened(groups) | {"updates": self.counts, "failures": self.skipped}
        return self.optimization.tensors() | own


def flattened(groups: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Join groups of tensors under the names "group/name"."""
    return {f"{group}/{name}": tensor for group, named in groups.items() for name, tensor in named.items()}


def _shards(tensors: Mapping[str, Tensor]) -> list[Tensor]:
    """Return this rank's parts. Do not cache them: FSDP moves an uneven shard at its first forward pass."""
    return [local(tensor) for tensor in tensors.values()]
