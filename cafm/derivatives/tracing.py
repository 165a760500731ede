"""Turns a function and its pullback into two ordinary forward computations.

`autograd.grad(create_graph=True)` neither compiles nor crosses a sharded block. A traced pullback is a
plain graph of operators, so one ordinary `backward` differentiates it again.
"""

import operator
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from cafm.core.network import Carry
from cafm.utils.errors import require

Function = Callable[..., Sequence[Tensor]]


class Halves(NamedTuple):
    """A function and its pullback as two graphs."""

    up: Function  # (*weights, *inputs) → (*outputs, *residuals)
    down: Function  # (*weights, *residuals, *cotangents) → a cotangent for each active input
    outputs: int


def pull(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], cotangents: Sequence[Tensor], **options: bool
) -> Carry:
    """Call `autograd.grad` with these options, allowing outputs that are constant and inputs that are unused."""
    varying = [output.requires_grad for output in outputs]
    if not any(varying):
        return tuple(torch.zeros_like(x) for x in inputs)
    outputs, cotangents = list(compress(outputs, varying)), list(compress(cotangents, varying))
    return torch.autograd.grad(outputs, inputs, cotangents, materialize_grads=True, **options)


def trace(function: Function, tensors: Sequence[Tensor], for_backward: bool = False) -> fx.GraphModule:
    """Record `function` for tensors of these shapes, without computing anything.

    Unless it expects a backward pass, a GPU's fused attention is recorded without what that pass needs.
    """
    examples = [
        tensor.detach().requires_grad_(for_backward and tensor.is_floating_point()) for tensor in tensors
    ]
    with torch.enable_grad():
        module = make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)(*examples)
    # Autograd detaches what it saves, which here would cut the second derivative.
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.detach.default):
        node.replace_all_uses_with(node.args[0])
        module.graph.erase_node(node)
    module.recompile()
    return module


def trace_halves(
    function: Function, weights: Carry, inputs: Carry, active: Sequence[bool], second_order: bool
) -> Halves:
    """Trace `function(*weights, *inputs)` with its pullback, and cut where that first needs a cotangent."""

    def joint(*tensors: Tensor) -> Carry:
        varying = [t.requires_grad_() for t, on in zip(tensors[len(weights) :], active, strict=True) if on]
        outputs = function(*tensors)
        cotangents = [torch.empty_like(output) for output in outputs]
        return (*outputs, *cotangents, *pull(outputs, varying, cotangents, create_graph=second_order))

    module = trace(joint, (*weights, *inputs))
    _refuse_writes_to_views(module.graph)
    placeholders = module.graph.find_nodes(op="placeholder")
    weight_nodes, input_nodes = placeholders[: len(weights)], placeholders[len(weights) :]
    results: Any = module.graph.output_node().args[0]
    count = (len(results) - sum(active)) // 2
    outputs, cotangents, pulled = results[:count], results[count : 2 * count], results[2 * count :]

    # What depends on the weights alone is redone on the way down: a sharded block frees them in between.
    upward = _ancestors(outputs, stop=set()) | set(input_nodes)
    upward |= {user for node in upward for user in node.users if user.target is operator.getitem}
    available = upward & _descendants(module.graph, input_nodes)
    needed = _ancestors(pulled, stop=available | set(cotangents))
    residuals = [node for node in module.graph.nodes if node in needed & available]
    return Halves(
        _extract(module, placeholders, [*outputs, *residuals]),
        _extract(module, [*weight_nodes, *residuals, *cotangents], pulled),
        count,
    )


def _refuse_writes_to_views(graph: fx.Graph) -> None:
    """Refuse `x[:, 0] = y` and the like. No edge leads from such a write to x, so the halves would lose it."""
    for node in graph.nodes:
        schema = getattr(node.target, "_schema", None)
        require(
            not (schema and schema.is_mutable and not node.users),
            f"A block of D changes part of a tensor in place ({node.target}), which cannot be traced. Build a new "
            "tensor there, or set Execution.compile=False and Execution.recompute=True.",
        )


def _ancestors(nodes: Sequence[fx.Node], stop: set[fx.Node]) -> set[fx.Node]:
    found: set[fx.Node] = set()
    pending = list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += [] if node in stop else node.all_input_nodes
    return found


def _descendants(graph: fx.Graph, nodes: Sequence[fx.Node]) -> set[fx.Node]:
    found = set(nodes)
    for node in graph.nodes:
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _extract(module: fx.GraphModule, inputs: Sequence[fx.Node], outputs: Sequence[fx.Node]) -> fx.GraphModule:
    """Return the part of a graph that computes `outputs` from `inputs`."""
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"input_{index}") for index, node in enumerate(inputs)}
    needed = _ancestors(outputs, stop=set(inputs))
    for node in module.graph.nodes:
        if node in needed and node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    return fx.GraphModule(module, graph)
