"""Finds a network's blocks: the repeated, costly modules that are checkpointed, compiled, sharded and adapted."""

import inspect
from collections import Counter
from collections.abc import Iterator

from torch import nn

from cafm.core.contracts.options import NetworkOptions
from cafm.utils.errors import require


def lists_blocks(module: nn.Module) -> bool:
    """Whether a module has our method `repeated()`, and not a layer or another method of that name."""
    repeated = NetworkOptions(module).repeated
    return inspect.ismethod(repeated) and not inspect.signature(repeated).parameters


def listed_blocks(model: nn.Module) -> list[nn.Module]:
    """Return the blocks that the networks in `model` list with `repeated()`."""
    found: dict[nn.Module, None] = {}
    for network in filter(lists_blocks, model.modules()):
        own, name = dict.fromkeys(network.repeated()), type(network).__name__  # type: ignore[operator]
        parts = set(network.modules()) - {network}
        require(own.keys() <= parts, f"{name}.repeated() must return modules that are parts of it.")
        found |= own
    blocks = list(found)
    nested = [part for block in blocks for part in block.modules() if part is not block and part in found]
    require(
        not nested, "repeated() lists a module that lies inside another of its list. Keep one of the two."
    )
    return blocks


def likely_blocks(model: nn.Module) -> list[nn.Module]:
    """Return the listed blocks or, if there are none, the composite members of `nn.ModuleList`s and `Sequential`s."""
    return listed_blocks(model) or unshared(model, list(dict.fromkeys(_members(model))))


def unshared(model: nn.Module, blocks: list[nn.Module]) -> list[nn.Module]:
    """Return the blocks none of whose parameters is also held elsewhere in `model`."""

    def holders(module: nn.Module) -> Counter[nn.Parameter]:
        return Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))

    everywhere = holders(model)
    uses = Counter(part for _, part in model.named_modules(remove_duplicate=False))
    return [b for b in blocks if all(everywhere[p] == uses[b] * n for p, n in holders(b).items())]


def _members(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        is_member = isinstance(module, nn.ModuleList | nn.Sequential)
        is_callable = type(child).forward is not nn.Module.forward
        has_layers = any(next(part.parameters(), None) is not None for part in child.children())
        if is_member and is_callable and has_layers:
            yield child
        else:
            yield from _members(child)
