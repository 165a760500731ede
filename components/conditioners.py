"""What the networks are told about each sample."""

from collections.abc import Sequence

import torch
from tensordict import TensorDict
from torch import Tensor

import cafm
from cafm.core.contracts.data import Condition
from cafm.utils import imagenet
from cafm.utils.errors import UsageError, abridged, require, suggest


@cafm.register("conditioner")
class Labels:
    """Class numbers, as condition["label"]. The number `classes` stands for "no class"."""

    takes_prompts = False

    def __init__(
        self, classes: int = 0, class_names: Sequence[str] = (), empty_classes: Sequence[int] = ()
    ) -> None:
        self.classes = classes
        self.class_names = list(class_names)
        self.drawn_classes = sorted(set(range(classes)) - set(empty_classes))  # those that the data has

    def __call__(self, fields: TensorDict, drop: Tensor) -> TensorDict:
        label = fields["label"] if self.classes else torch.zeros_like(drop, dtype=torch.long)
        label = label.to(drop.device, non_blocking=True).masked_fill(drop, self.classes)
        return TensorDict(label=label, batch_size=[len(drop)])

    def parse(self, conditions: Sequence[Condition]) -> TensorDict:
        labels = torch.tensor([self._number(condition) for condition in conditions], dtype=torch.long)
        return TensorDict(label=labels, batch_size=[len(labels)])

    def examples(self, count: int) -> list[Condition]:
        """Return the classes in turn, or evenly spread where there are more classes than examples."""
        if not self.classes:
            return [None] * count
        drawn = self.drawn_classes
        stride = max(1, len(drawn) // count)
        return [drawn[i * stride % len(drawn)] for i in range(count)]

    def _number(self, condition: Condition) -> int:
        if condition is None:
            return self.classes
        require(self.classes, f"This model is unconditional, so it has no class {condition!r}.")
        if isinstance(condition, str):
            if condition in self.class_names:
                return self.class_names.index(condition)
            if not condition.isdecimal():
                if (named := imagenet.number_of(condition, self.class_names)) is not None:
                    return named
                raise UsageError(
                    f"This model has no class named {condition!r}.{suggest(condition, self.class_names)} "
                    f"Its classes are {abridged(self.class_names, 10) or f'0 to {self.classes - 1}'}."
                )
        number = int(condition)
        # From Python, the number of classes is "no class", as in public checkpoints. As text, it is a mistake.
        last = self.classes - 1 if isinstance(condition, str) else self.classes
        require(0 <= number <= last, f"There is no class {number}: use 0 to {self.classes - 1}.")
        return number


@cafm.register("conditioner")
class Unconditional(Labels):
    """Ignores any labels that the data has."""

    def __init__(self) -> None:
        super().__init__()
