"""Tests a bare state dict with SiT's tensors, whose file does not say what it was trained to predict.

At t = 1 the input is pure noise, so the best prediction is known. On the linear path the velocity is
x − E[data], which follows x with slope 1. On GVP and VP it does not depend on x. A network that predicts
noise, or whose time runs the other way, gives a negative slope.
"""

import logging
from typing import Any

import torch
from tensordict import TensorDict

from cafm.core.registry import rebuild, spec_of, written
from cafm.core.state_dicts import require_match, tensors_of
from cafm.models.files import Stored
from cafm.utils.errors import UsageError, require
from cafm.utils.files import CachedDigest
from cafm.utils.randomness import derive_seed

logger = logging.getLogger(__name__)


def check_behaviour(stored: Stored, interpolant: str, remedy: str, **network_arguments: Any) -> None:
    """Refuse weights that plainly predict no velocity on `interpolant`. `remedy` says how to name another."""
    if (
        stored.card
        or stored.training.interpolant
        or not stored.network
        or stored.network["component"] != "SiT"
    ):
        return
    try:
        with torch.device("meta"):
            network = rebuild(stored.network, **network_arguments)
        require_match(stored.path, stored.tensors, tensors_of(network), "a SiT")
    except UsageError:  # loading reports it, unless the run supplies what is missing
        return
    if network.prediction != "velocity":
        return
    # The test takes seconds for a large network, and a study reads its INIT once for each run.
    cached = CachedDigest(f"slope-{derive_seed(written(network))}", stored.files, form=r"-?\d+\.\d{3}")
    slope = float(cached.read() or cached.write(f"{_slope_at_pure_noise(network, stored):.3f}"))
    require(
        slope > -0.25,
        f"{stored.path} has SiT's tensors, but its output for pure noise is no velocity of SiT's. It may be a "
        "model of DiT or REPA, which cafm cannot compute. For a SiT that predicts noise, give its trainer's file.",
    )
    require(
        interpolant not in ("GVP", "VP") or slope < 0.5,
        f"{stored.path} behaves like a model of the Linear path, not of {interpolant}. {remedy}",
    )
    if interpolant == "Linear" and slope < 0.5:
        logger.warning(
            f"{stored.path} does not say how it was trained, and does not behave like a trained SiT on the "
            f"Linear path. If its path is GVP or VP: {remedy}"
        )


@torch.no_grad()
def _slope_at_pure_noise(network: Any, stored: Stored) -> float:
    """Of the velocity against x. It is 0 where the two are hardly related, as with random weights."""
    network.load_state_dict({name: tensor.float() for name, tensor in stored.tensors.items()}, assign=True)
    x = torch.randn(2, *spec_of(network).arguments["shape"], generator=torch.Generator().manual_seed(0))
    velocity = network(x, torch.ones(2), TensorDict(label=torch.zeros(2, dtype=torch.long), batch_size=[2]))
    step, change = (x[0] - x[1]).flatten(), (velocity[0] - velocity[1]).flatten()  # E[data] cancels
    related = torch.cosine_similarity(step, change, dim=0).abs() > 0.5
    return float(change @ step / (step @ step)) if related else 0.0
