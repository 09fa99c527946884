"""The times at which an operator wants to return to a key."""

from collections.abc import Iterator
from heapq import heappop, heappush
from math import inf


class Timers:
    """A key has at most one timer for each time."""

    def __init__(self) -> None:
        self._keys: dict[float, dict[object, None]] = {}
        self._heap: list[float] = []
        """It may hold times that no longer have a key."""

    def __iter__(self) -> Iterator[tuple[float, object]]:
        return ((time, key) for time, keys in self._keys.items() for key in keys)

    def add(self, time: float, key: object) -> None:
        if time not in self._keys:
            if len(self._heap) > 2 * len(self._keys) + 64:
                self._heap = sorted(self._keys)
            self._keys[time] = {}
            heappush(self._heap, time)
        self._keys[time][key] = None

    def remove(self, time: float, key: object) -> None:
        if keys := self._keys.get(time):
            keys.pop(key, None)
            if not keys:
                del self._keys[time]

    def earliest(self) -> float:
        while self._heap and self._heap[0] not in self._keys:
            heappop(self._heap)
        return self._heap[0] if self._heap else inf

    def take(self, until: float) -> Iterator[tuple[float, object]]:
        """Removes those that are due, in order of time. Others may be added and removed meanwhile."""
        while (time := self.earliest()) <= until and time != inf:
            key, _ = self._keys[time].popitem()
            if not self._keys[time]:
                del self._keys[time]
            yield time, key
