"""One job at a time in a folder."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from cafm.parallel.world import World
from cafm.utils.errors import UsageError


@contextmanager
def exclusive(folder: Path, world: World) -> Iterator[None]:
    """Lock `folder` inside the block, or refuse if another job has. The lock ends with its process at the latest."""
    with ExitStack() as stack:

        def lock() -> None:
            folder.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(folder / ".lock", timeout=0))
            except Timeout:
                raise UsageError(
                    f"Another job is running in {folder}. Wait for it, or choose another folder with --out."
                ) from None

        world.on_first(lock)
        yield
