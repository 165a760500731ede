"""Finds the bindings that had no effect. Gin accepts them in silence, and an ablation then runs the baseline."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import gin

from cafm.config.config import Config
from cafm.config.syntax import Binding, Key, Macro, Reference, links, read_bindings
from cafm.core.contracts.training import DISCRIMINATOR, GENERATOR
from cafm.core.registry import components
from cafm.utils.errors import suggest

DEFAULT = "default"  # the origin of a value that no file set


class Usage:
    """Records which bindings gin has used. Construct it while `config` is applied, once everything is built."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.operative = [b for b in read_bindings(gin.operative_config_str(), DEFAULT) if b.key.parameter]
        self.used: set[Key] = set()
        self.defaults: list[Binding] = []
        self.causes: dict[Key, str] = {}  # of the bindings that gin has passed on in vain
        self.shadowed_by: dict[Key, list[Key]] = defaultdict(list)
        for entry in self.operative:
            enclosing = (entry.key._replace(scope=scope) for scope in _prefixes(entry.key.scope))
            matches = [key for key in enclosing if key in config.bindings]
            if matches:
                self.used.add(matches[0])
                for key in matches[1:]:
                    self.shadowed_by[key].append(matches[0])
            else:
                self.defaults.append(replace(entry, key=entry.key._replace(scope="")))
        macros = self._reachable((config.bindings[key].value for key in self.used), through_components=False)
        self.used |= {binding.key for name, binding in config.macros.items() if name in macros}

    def discount(self, key: Key, cause: str) -> None:
        """Count a binding or a default as unused, although gin has passed it on."""
        self.used.discard(key)
        self.defaults = [binding for binding in self.defaults if binding.key != key]
        self.causes[key] = cause

    def effective(self) -> Config:
        """Return the bindings that were used, with every default written out. That is enough to repeat the run."""
        config = Config(imports=self.config.imports)
        config.update(self.defaults)
        config.update(binding for key, binding in self.config.bindings.items() if key in self.used)
        return config

    def complaints(self) -> dict[str, str]:
        """Return a message for each unused binding that its author will expect to work, by the binding's origin."""
        unused = (binding for key, binding in self.config.bindings.items() if key not in self.used)
        found = ((binding, self._complaint(binding)) for binding in unused)
        return {b.origin: f"{b.origin}: {b.key} has no effect: {cause}" for b, cause in found if cause}

    def shadowed(self) -> set[str]:
        """Return the origins of the bindings that lost to a more specific one."""
        return {self.config.bindings[key].origin for key in self.shadowed_by}

    def _complaint(self, binding: Binding) -> str | None:
        """Explain why a binding is unused, or return None if that is harmless."""
        key = binding.key
        written = [*self.config.bindings.values(), *(old for old, _ in self.config.replaced)]
        mentioned = [link for other in written for link in links(other.value)]
        if key.parameter:
            scopes = {GENERATOR, DISCRIMINATOR, *(entry.key.scope for entry in self.operative)}
            scopes |= {link.scope for link in mentioned if isinstance(link, Reference)}
            if key.scope and not any(key.scope in _prefixes(scope) for scope in scopes):
                return f"nothing is built in the scope {key.scope}.{suggest(key.scope, scopes)}"
        elif Macro(str(key)) not in mentioned:
            known = [link.name for link in mentioned if isinstance(link, Macro)]
            return f"nothing refers to it.{suggest(str(key), known)}"
        if binding.included or self._was_overridden(key):
            return None
        return self._cause(key) if key.parameter else "it feeds only settings that this run does not use."

    def _cause(self, key: Key) -> str:
        if key in self.causes:
            return self.causes[key]
        if key in self.shadowed_by:
            winners = " and ".join(dict.fromkeys(map(str, self.shadowed_by[key])))
            return f"it is outranked by {winners}. Set that instead."
        built = [entry.key for entry in self.operative if entry.key.name == key.name]
        if same := [other for other in built if other.parameter == key.parameter]:
            return f"{key.name} is not built in that scope. Did you mean {same[0]}?"
        if built:
            return "the run supplies this value itself."
        kind = components()[key.name].kind if key.name in components() else None
        for other in self.config.bindings.values():
            names = [link.name for link in links(other.value) if link.name in components(kind)]
            if other.key in self.used and names:
                return f"this run has no {key.name}. It has {other.key} = {other.value!r}."
        return f"this run has no {key.name}."

    def _was_overridden(self, key: Key) -> bool:
        """Whether something set later displaced this binding, or the component that it belongs to."""
        order = {other: index for index, other in enumerate(self.config.bindings)}
        if key in self.shadowed_by:
            return all(order[other] > order[key] for other in self.shadowed_by[key])
        displaced = [old.value for old, new in self.config.replaced if order[new.key] > order[key]]
        names = self._reachable(displaced, through_components=True)
        lost_player = key.scope == DISCRIMINATOR and not names.isdisjoint(components("objective"))
        return lost_player or (key.name if key.parameter else str(key)) in names

    def _reachable(self, values: Iterable[Any], through_components: bool) -> set[str]:
        """Return the names that `values` lead to, through macros and perhaps through components' bindings."""
        names: set[str] = set()
        pending = list(values)
        while pending:
            for link in links(pending.pop()):
                if link.name not in names and (through_components or isinstance(link, Macro)):
                    names.add(link.name)
                    pending += [b.value for key, b in self.config.bindings.items() if key.name == link.name]
        return names


def _prefixes(scope: str) -> list[str]:
    """List the scopes whose bindings reach `scope`, in gin's order of precedence: "a/b", "a", "" for "a/b"."""
    parts = scope.split("/") if scope else []
    return ["/".join(parts[:length]) for length in range(len(parts), -1, -1)]
