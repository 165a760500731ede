"""Counts each player's updates, in a time that does not grow with the length of the run."""

from collections import Counter
from typing import Any

from cafm.core.contracts.options import ScheduleOptions

WINDOWS, WINDOW = 200, 1000  # the stretches of steps that are looked at, in a run too long to count


def count_updates(schedule: Any, steps: int) -> Counter[str]:
    """Return the number of steps that each player gets. It is an estimate unless `is_exact`."""
    if updates := ScheduleOptions(schedule).updates:
        return Counter({player: count for player, count in updates(steps).items() if count > 0})
    if is_exact(schedule, steps):
        return Counter(map(schedule, range(steps)))
    starts = ((steps - WINDOW) * window // (WINDOWS - 1) for window in range(WINDOWS))
    seen = Counter(schedule(step) for start in starts for step in range(start, start + WINDOW))
    return Counter({player: round(count * steps / seen.total()) for player, count in seen.items()})


def is_exact(schedule: Any, steps: int) -> bool:
    """Whether the schedule counts its updates itself, or the run is short enough to count them all."""
    return bool(ScheduleOptions(schedule).updates) or steps <= WINDOWS * WINDOW
