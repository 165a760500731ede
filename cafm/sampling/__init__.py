"""How samples are drawn from a generator."""

from cafm.sampling.protocols import Sampling, named_protocol

__all__ = ["Sampling", "named_protocol"]
