"""A set of subtask numbers, kept as runs."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import chain


class SubtaskSet:
    def __init__(self, among: range, without: Iterable[int] = ()) -> None:
        """The numbers of the range, less those of `without`, which must rise."""
        runs, start = [], among.start
        for missing in chain(without, [among.stop]):
            if missing > start:
                runs.append(range(start, missing))
            start = missing + 1
        # Highest first, so that taking the lowest pops from the end.
        self._runs = runs[::-1]
        self._size = sum(map(len, runs))

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(reversed(self._runs))

    def __contains__(self, subtask: object) -> bool:
        return isinstance(subtask, int) and self._find(subtask) is not None

    def take(self, count: int) -> list[int]:
        """Removes and returns the lowest numbers, `count` at most."""
        taken: list[int] = []
        while self._runs and len(taken) < count:
            run, wanted = self._runs.pop(), count - len(taken)
            taken += run[:wanted]
            if run[wanted:]:
                self._runs.append(run[wanted:])
        self._size -= len(taken)
        return taken

    def discard(self, subtask: int) -> bool:
        """Removes a number, and says whether it was there."""
        at = self._find(subtask)
        if at is None:
            return False
        run = self._runs[at]
        self._runs[at : at + 1] = filter(None, (range(subtask + 1, run.stop), range(run.start, subtask)))
        self._size -= 1
        return True

    def _find(self, subtask: int) -> int | None:
        at = bisect_right(self._runs, -subtask - 1, key=lambda run: -run.stop) - 1
        return at if at >= 0 and subtask in self._runs[at] else None
