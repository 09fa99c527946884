"""The containers that keep the core's costs independent of how much is waiting."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterator, Mapping, Sequence
from heapq import heapify, heappop, heappush, heapreplace
from itertools import count
from typing import Generic, TypeVar

_T = TypeVar("_T")
Key = tuple[object, ...]

_tie_breakers = count()


class Tally(dict[str, int]):
    """A running total by resource name. A name that is not there counts as zero, and no zero is kept."""

    __slots__ = ()

    def __missing__(self, name: str) -> int:
        return 0

    def add(self, amounts: Mapping[str, int], times: int = 1) -> None:
        add_to((self,), amounts, times)


def add_to(tallies: Sequence[Tally], amounts: Mapping[str, int], times: int) -> None:
    for name, amount in amounts.items():
        change = amount * times
        for tally in tallies:
            if total := tally.get(name, 0) + change:
                tally[name] = total
            else:
                tally.pop(name, None)


class Highest:
    """The highest of some priorities that come and go."""

    __slots__ = ("_counts", "value")

    def __init__(self) -> None:
        self._counts: dict[int, int] = {}
        self.value: int | None = None

    def replace(self, old: int | None, new: int | None) -> None:
        """None stands for no priority."""
        counts = self._counts
        if new is not None:
            counts[new] = counts.get(new, 0) + 1
            if self.value is None or new > self.value:
                self.value = new
        if old is not None:
            counts[old] -= 1
            if not counts[old]:
                del counts[old]
                if old == self.value:
                    self.value = max(counts, default=None)


class Line(Generic[_T]):
    """Items by a key that may change, lowest first. It is a heap whose outdated entries are passed over."""

    __slots__ = ("_entries", "_heap")

    def __init__(self) -> None:
        self._entries: dict[_T, tuple[Key, int, _T]] = {}
        self._heap: list[tuple[Key, int, _T]] = []

    def __len__(self) -> int:
        return len(self._entries)

    def put(self, item: _T, key: Key) -> None:
        heap, entries = self._heap, self._entries
        old = entries.get(item)
        if old is not None and old[0] == key:
            return
        entries[item] = entry = (key, next(_tie_breakers), item)
        if old is None:
            heappush(heap, entry)
            return
        if heap[0] is old:
            heapreplace(heap, entry)
        else:
            heappush(heap, entry)
        if len(heap) != len(entries):
            self._tidy()

    def discard(self, item: _T) -> None:
        old = self._entries.pop(item, None)
        if old is not None:
            if self._heap[0] is old:
                heappop(self._heap)
            if len(self._heap) != len(self._entries):
                self._tidy()

    def first(self) -> _T:
        return self._heap[0][2]

    def first_key(self) -> Key:
        return self._heap[0][0]

    def in_order(self) -> Iterator[_T]:
        """Costs as much as is read. The line must not change meanwhile."""
        heap = self._heap
        frontier = [(heap[0], 0)] if heap else []
        while frontier:
            entry, at = heappop(frontier)
            if self._entries.get(entry[2]) is entry:
                yield entry[2]
            for child in range(2 * at + 1, min(2 * at + 3, len(heap))):
                heappush(frontier, (heap[child], child))

    def _tidy(self) -> None:
        heap, entries = self._heap, self._entries
        if len(heap) > 2 * len(entries) + 16:
            heap[:] = entries.values()
            heapify(heap)
        while heap and entries.get(heap[0][2]) is not heap[0]:
            heappop(heap)


class Thresholds(Generic[_T]):
    """Items that each wait for some amount of one resource. Waking costs as much as it wakes."""

    __slots__ = ("_by_name", "_entries")

    def __init__(self) -> None:
        self._by_name: dict[str, list[tuple[int, int, _T]]] = {}
        self._entries: dict[_T, tuple[str, int, int]] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def put(self, item: _T, name: str, amount: int) -> None:
        serial = next(_tie_breakers)
        self._entries[item] = (name, -amount, serial)
        insort(self._by_name.setdefault(name, []), (-amount, serial, item))

    def discard(self, item: _T) -> None:
        if entry := self._entries.pop(item, None):
            waiting = self._by_name[entry[0]]
            del waiting[bisect_left(waiting, entry[1:])]
            if not waiting:
                del self._by_name[entry[0]]

    def take(self, room: Callable[[str], float]) -> list[_T]:
        """Removes and returns the items whose amount there is room for."""
        taken = []
        for name, waiting in list(self._by_name.items()):
            least = -room(name)
            while waiting and waiting[-1][0] >= least:
                taken.append(waiting.pop()[2])
                del self._entries[taken[-1]]
            if not waiting:
                del self._by_name[name]
        return taken
