"""Applies compilation, activation checkpointing, FSDP and DDP to a model from outside."""

import os
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from cafm.core.network import StagedNetwork
from cafm.derivatives.staged import prepare
from cafm.parallel.world import World, timeout
from cafm.utils.errors import require

Parallel = Literal["ddp", "fsdp"]

# None of these concerns a user: the new name is unknown to torch 2.11, the strides differ only in axes of
# length 1, and no output is changed in place.
for _advice in ("`broadcast_buffers` is", "Grad strides do not", "FSDP2-wrapped module"):
    warnings.filterwarnings("ignore", _advice)


@dataclass
class Layout:
    """How a run's models are spread over its ranks, and whether their blocks are recomputed or compiled."""

    world: World
    parallel: Parallel = "ddp"
    shard_ranks: int | None = None
    recompute: bool = False
    compiled: bool = False

    @property
    def sharded(self) -> bool:
        """Whether FSDP is in use."""
        return self.parallel == "fsdp" and self.world.size > 1

    def arrange(self, model: nn.Module, trained: bool = True) -> None:
        """Wrap and shard a model in place, before it has memory, so that a rank allocates only its shards."""
        recompute, compiled = self.recompute and trained, self.compiled and trained
        if not (self.sharded or recompute or compiled):
            return
        runners = prepare(model, recompute, compiled, self.sharded)
        if self.sharded:
            from torch.distributed.fsdp import fully_shard

            scalars = [name for name, parameter in model.named_parameters() if not parameter.ndim]
            require(
                not scalars, f"FSDP cannot shard the scalars {scalars}. Give them the shape (1,), or use DDP."
            )
            # A root left unsharded after a pass without gradients goes wrong when requires_grad changes.
            for module in (*runners, model):
                fully_shard(module, mesh=self._mesh, reshard_after_forward=True)

    def for_training(self, model: nn.Module) -> tuple[nn.Module, Callable[[], AbstractContextManager[Any]]]:
        """Return the module to call when training `model`, and a context for all but a step's last micro-batch."""
        if self.sharded or self.world.size == 1:
            return model, nullcontext  # FSDP reduces every micro-batch, so that gradients stay sharded
        # Only a network without stages may leave weights unused.
        plain = not any(isinstance(module, StagedNetwork) for module in model.modules())
        replica = _Replica(
            model, broadcast_buffers=False, gradient_as_bucket_view=True, find_unused_parameters=plain
        )
        return replica, replica.no_sync

    def sum_over_shards(self, value: Tensor) -> Tensor:
        """Add up `value`, in place, over the ranks that share one copy of the state."""
        if self.sharded:
            distributed.all_reduce(value, group=self._mesh.get_group("shard"))
        return value

    @property
    def shards(self) -> int:
        """How many ranks share one copy of the state. Ranks that follow each other form such a group."""
        if not self.sharded:
            return 1
        return ranks_in_a_copy(self.shard_ranks, self.world.size, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))

    @cached_property
    def _mesh(self) -> Any:
        from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

        device, size = self.world.device.type, self.world.size
        if self.shards == size:
            return init_device_mesh(device, (size,), mesh_dim_names=("shard",))
        # `init_device_mesh` would give these groups torch's default timeout.
        ranks = torch.arange(size, dtype=torch.int).view(-1, self.shards)
        groups: list[Any] = [
            distributed.new_subgroups_by_enumeration(rows.tolist(), timeout=timeout())[0]
            for rows in (ranks.T, ranks)
        ]
        return DeviceMesh.from_group(groups, device, ranks, mesh_dim_names=("replicate", "shard"))


def ranks_in_a_copy(asked: int | None, ranks: int, ranks_per_node: int) -> int:
    """Return how many ranks share one copy under FSDP: by default a node's, since links between nodes are slow."""
    shards = asked or (ranks_per_node if ranks_per_node > 1 else ranks)
    require(ranks % shards == 0, f"Execution.shard_ranks must divide the {ranks} ranks, unlike {shards}.")
    return shards


class _Replica(DistributedDataParallel):
    """DDP that passes attributes on to its model, so that objectives need not know whether it is wrapped."""

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)
