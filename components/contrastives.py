"""The functions that turn the logits of real and generated candidates into each player's loss."""

from torch import Tensor
from torch.nn.functional import relu, softplus

import cafm


@cafm.register("contrastive")
class LeastSquares:
    """Targets of ±1 (Eq. 22). A discriminator that knows nothing has the loss 2."""

    def discriminator(self, real: Tensor, fake: Tensor) -> Tensor:
        return ((real - 1).square() + (fake + 1).square()).mean()

    def generator(self, real: Tensor, fake: Tensor) -> Tensor:
        return (fake - 1).square().mean()


@cafm.register("contrastive")
class Hinge:
    """Margins of ±1. The paper names this loss without a formula; this is the standard form."""

    def discriminator(self, real: Tensor, fake: Tensor) -> Tensor:
        return (relu(1 - real) + relu(1 + fake)).mean()

    def generator(self, real: Tensor, fake: Tensor) -> Tensor:
        return -fake.mean()


@cafm.register("contrastive")
class NonSaturating:
    """The logistic loss. The paper names this loss without a formula; this is the standard form."""

    def discriminator(self, real: Tensor, fake: Tensor) -> Tensor:
        return (softplus(-real) + softplus(fake)).mean()

    def generator(self, real: Tensor, fake: Tensor) -> Tensor:
        return softplus(-fake).mean()


@cafm.register("contrastive")
class Relativistic:
    """The logistic loss on the difference within each pair, as in AFM."""

    def discriminator(self, real: Tensor, fake: Tensor) -> Tensor:
        return softplus(fake - real).mean()

    def generator(self, real: Tensor, fake: Tensor) -> Tensor:
        return softplus(real - fake).mean()
