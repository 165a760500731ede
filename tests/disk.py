"""A stand-in for a full disk."""

import resource
from contextlib import contextmanager


@contextmanager
def file_size_limit(size):
    """Writing beyond `size` bytes fails. Python ignores the signal that would otherwise end the process."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
