"""Estimates a run's memory and disk before it starts."""

import weakref
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cafm.core.blocks import likely_blocks, listed_blocks
from cafm.core.contracts.data import Conditioner
from cafm.core.contracts.options import ConditionerOptions, StateOptions
from cafm.core.contracts.training import GENERATOR, Batch
from cafm.core.state_dicts import allocate, cast
from cafm.derivatives import attention
from cafm.derivatives.staged import prepare
from cafm.models.conditions import blank_examples, raw_fields
from cafm.parallel.layout import ranks_in_a_copy
from cafm.training.checkpoints import FILE_BYTES
from cafm.training.costs import parameter_count
from cafm.training.experiment import Experiment
from cafm.training.stateful import training_components
from cafm.utils.precision import CPU, autocast, storage_type

RANKS_PER_NODE = 8
REAL_BATCH = 8  # networks that already hold their weights are run for real, on at most this many samples


class Memory(NamedTuple):
    """The bytes of tensors on one device. A GPU's own context and the allocator's slack come on top."""

    state: float  # weights, gradients, optimizer moments, the EMA, and what components keep
    activations: float

    def __str__(self) -> str:
        return f"{in_units(sum(self))} ({in_units(self.state)} of state, {in_units(self.activations)} of activations)"


class Storage(NamedTuple):
    """The bytes that saving takes."""

    host: float  # of memory on the first node, on top of what training itself holds
    checkpoint: float
    disk: float  # the most that the run's folder holds at once


def in_units(size: float) -> str:
    """Write a number of bytes in MiB or GiB."""
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


def estimate_storage(experiment: Experiment, ranks: int) -> Storage:
    """Estimate the host memory and the disk that checkpoints and model files need."""
    size = storage_type(experiment.run.precision).itemsize
    frozen = sum(parameter_count(entry.model) for entry in experiment.frozen.values())
    checkpoint: float = size * (_persistent_values(experiment) - frozen)
    model = size * parameter_count(experiment.models[GENERATOR])
    share, own = checkpoint / ranks, _components_bytes(experiment, ranks)
    # Serialising a rank's own state holds three copies of it.
    host = min(ranks, RANKS_PER_NODE) * (share + 2 * min(share, FILE_BYTES) + 3 * own) + model
    checkpoint += _components_bytes(experiment, ranks, saved=True)
    model_files = 2 if experiment.evaluation and experiment.evaluation.every else 1
    # A new checkpoint is whole before the oldest is removed, and is larger than a model file's next version.
    return Storage(host, checkpoint, (experiment.execution.keep + 1) * checkpoint + model_files * model)


def estimate(experiment: Experiment, ranks: int) -> Memory:
    """Estimate peak memory by running one step on fake tensors. The models cannot be trained afterwards."""
    execution = experiment.execution
    size = storage_type(experiment.run.precision).itemsize
    counts = [parameter_count(model) for model in experiment.models.values()]
    kept = _persistent_values(experiment)
    if sharded := execution.parallel == "fsdp" and ranks > 1:
        shards = ranks_in_a_copy(execution.shard_ranks, ranks, min(ranks, RANKS_PER_NODE))
        gathered = max(_gathered_at_once(model, execution.recompute) for model in experiment.models.values())
        state = (kept + max(counts)) / shards + gathered
    else:  # DDP keeps a buffer for every player's gradients
        state = kept + (sum(counts) if ranks > 1 else max(counts))
    base = experiment.lora.base_bytes if experiment.lora else 0  # whole on every device
    state = state * size + base + _components_bytes(experiment, ranks)
    return Memory(state, _activations(experiment, experiment.micro_batch(ranks), sharded))


def example_condition(conditioner: Conditioner, count: int, device: torch.device) -> TensorDict:
    """Make a condition for `count` samples, without loading a text encoder if the conditioner can avoid it."""
    if placeholder := ConditionerOptions(conditioner).placeholder:
        return placeholder(count).to(device)
    drop = torch.zeros(count, dtype=torch.bool, device=device)
    return conditioner(raw_fields(conditioner, blank_examples(conditioner, count)), drop)


def _persistent_values(experiment: Experiment) -> int:
    """Count the numbers that last from step to step: weights, the optimizers' state and G's EMA."""
    total = parameter_count(experiment.models[GENERATOR])
    for player, model in experiment.models.items():
        state_size = experiment.optimizers[player].state_size
        total += sum(p.numel() + (state_size(p) if p.requires_grad else 0) for p in model.parameters())
    return total + sum(map(parameter_count, experiment.separate_frozen.values()))


def _components_bytes(experiment: Experiment, ranks: int, saved: bool = False) -> float:
    """Add up the state that components declare, such as a buffer of samples: on one device, or `saved` by all."""
    parts = map(StateOptions, training_components(experiment).values())
    declared = [
        (part.state_bytes, ranks if saved and part.per_rank else 1) for part in parts if part.state_bytes
    ]
    if not declared:
        return 0
    run, data, count = experiment.run, experiment.data, experiment.micro_batch(ranks)
    x = torch.empty(count, *data.shape, dtype=storage_type(run.precision), device="meta")
    t, target = run.draw_times(count, CPU)
    batch = Batch(x, x, t, example_condition(data.conditioner, count, CPU), target)
    return sum(copies * state_bytes(batch, data.batch // ranks // count) for state_bytes, copies in declared)


def _gathered_at_once(model: nn.Module, recompute: bool) -> int:
    """Count what FSDP holds unsharded: all outside the blocks, and two blocks, each with its gradient."""
    blocks = list(map(parameter_count, likely_blocks(model) if recompute else listed_blocks(model)))
    return 2 * (parameter_count(model) - sum(blocks) + 2 * max(blocks, default=0))


def _activations(experiment: Experiment, micro_batch: int, sharded: bool) -> float:
    """Measure the peak bytes of a forward and backward pass, for the player that needs the most."""
    run, data, models = experiment.run, experiment.data, experiment.models | experiment.separate_frozen
    fake = all(p.is_meta for model in models.values() for p in model.parameters())
    count = micro_batch if fake else min(micro_batch, REAL_BATCH)
    dtype = storage_type(run.precision)
    t, target = run.draw_times(count, CPU)
    condition = example_condition(data.conditioner, count, CPU)
    for model in models.values():
        cast(model, dtype)
        if experiment.execution.recompute or sharded:
            prepare(model, experiment.execution.recompute, compiled=False, sharded=sharded)

    peaks = []
    with FakeTensorMode(allow_non_fake_inputs=True) if fake else nullcontext():
        x = torch.zeros(count, *data.shape, dtype=dtype)
        for model in models.values():
            allocate(model, CPU)
        if experiment.lora:
            experiment.lora.attach(CPU, values=False)
        trained = {
            name: [p for p in m.parameters() if p.requires_grad] for name, m in experiment.models.items()
        }
        for player in trained:
            for other, parameters in trained.items():
                for parameter in parameters:
                    parameter.requires_grad_(other == player)
            for parameter in trained[player]:
                parameter.grad = torch.empty_like(parameter)  # counted as state
            with _PeakMemory() as memory:
                with autocast(run.precision, CPU), attention.using(experiment.execution.attention):
                    terms = run.objective(player, models, Batch(x, x + 1, t, condition, target), 0).terms
                torch.stack(list(terms.values())).sum().backward()
            peaks.append(memory.peak)
    return max(peaks) * micro_batch / count


class _PeakMemory(TorchDispatchMode):
    """Records the most bytes that the tensors made inside its block hold at once."""

    def __init__(self) -> None:
        super().__init__()
        self.held = self.peak = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if get_proxy_mode():  # a trace keeps its stand-ins, which hold no data
            return result
        given = {id(x.untyped_storage()) for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)}
        for storage in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, Tensor)):
            if id(storage) not in given:  # views and in-place results own nothing
                self._change(storage.nbytes())
                weakref.finalize(storage, self._change, -storage.nbytes())
        return result

    def _change(self, size: int) -> None:
        self.held += size
        self.peak = max(self.peak, self.held)
