"""The base class of networks that are compiled, checkpointed and sharded block by block."""

from cafm.core.network import Carry, Stage, StagedNetwork

__all__ = ["Carry", "Stage", "StagedNetwork"]
