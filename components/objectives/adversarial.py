"""What CAFM and AFM share: turning logits and regularizers into one player's losses."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from cafm.core.contracts.options import RegularizerOptions
from cafm.core.contracts.training import (
    ADVANTAGE,
    DISCRIMINATOR,
    GENERATOR,
    Contest,
    Contrastive,
    Losses,
    NetworkBuilder,
    Regularizer,
    value_at,
)
from cafm.utils.errors import require

TIME_BINS = 4
_GAP_NAMES = [f"logit_gap/t{i / TIME_BINS:.2f}-{(i + 1) / TIME_BINS:.2f}" for i in range(TIME_BINS)]


class Adversarial:
    """The base of the adversarial objectives."""

    def __init__(self, contrastive: Contrastive, regularizers: Sequence[Regularizer]) -> None:
        self.contrastive = contrastive
        self.regularizers = {_term_name(regularizer): regularizer for regularizer in regularizers}
        require(len(self.regularizers) == len(regularizers), "A regularizer is listed twice.")
        for regularizer in regularizers:
            require(
                getattr(regularizer, "player", None) in (GENERATOR, DISCRIMINATOR)
                and hasattr(regularizer, "weight"),
                f"{type(regularizer).__name__} needs a weight, and a player: 'generator' or 'discriminator'.",
            )
        self.chance_loss = float(contrastive.discriminator(torch.zeros(2), torch.zeros(2)))

    def frozen_models(self, build: NetworkBuilder) -> dict[str, nn.Module]:
        """Build the frozen models that the regularizers declare."""
        declarations = (RegularizerOptions(regularizer).models for regularizer in self.regularizers.values())
        return {name: model for models in declarations if models for name, model in models(build).items()}

    def losses(self, player: str, contest: Contest, t: Tensor, step: int) -> Losses:
        """Return the player's adversarial and regularizing terms, with statistics of the logits at times t (B,)."""
        real, fake = contest.logits
        terms = {"adversarial": getattr(self.contrastive, player)(real, fake)}
        for name, regularizer in self.regularizers.items():
            if regularizer.player == player and (weight := value_at(regularizer.weight, step)):
                terms[name] = weight * regularizer(contest)
        with torch.no_grad():
            statistics = dict(zip(("logit_real", "logit_fake"), contest.logits.mean(1), strict=True))
            if player == DISCRIMINATOR:
                statistics[ADVANTAGE] = self.chance_loss - terms["adversarial"]
                statistics.update(zip(_GAP_NAMES, _mean_by_time(real - fake, t), strict=True))
        return Losses(terms, statistics)


def _mean_by_time(values: Tensor, t: Tensor) -> Tensor:
    """Average `values` (B,) in each bin of time. An empty bin gives NaN, which the logs skip."""
    bins = (t * TIME_BINS).long().clamp(max=TIME_BINS - 1)
    members = bins == torch.arange(TIME_BINS, device=t.device)[:, None]
    return (members * values).sum(1) / members.sum(1)


def _term_name(regularizer: Regularizer) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(regularizer).__name__).lower()
