"""The operators that keep no state between batches, and the fork in a chain.

They call users' functions from comprehensions, since `map` would take a StopIteration for the end of input.
"""

import pickle
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Final, cast

from slotyard.runner.operators.base import Blame, Emit, Function, Operator, Place, pack
from slotyard.runner.operators.weights import Batcher
from slotyard.runner.program import OperatorFailed
from slotyard.runner.values import ATOMS

Expand = Callable[[object], Iterable[object]]

_SPLIT_AT_ONCE: Final = 65_536


class Map(Operator):
    def __init__(self, function: Function, place: Place) -> None:
        super().__init__(place)
        self._function = function
        self._batcher = Batcher()

    def push(self, records: list[object], origin: str) -> None:
        function, done = self._function, 0
        while some := records[done : done + self._batcher.length]:
            with self.blame(origin):
                results = [function(record) for record in some]
                self._batcher.learn(results)
            done += len(some)
            self.place.emit(results, origin)


class Filter(Operator):
    def __init__(self, function: Function, place: Place) -> None:
        super().__init__(place)
        self._function = function

    def push(self, records: list[object], origin: str) -> None:
        function = self._function
        with self.blame(origin):
            kept = [record for record in records if function(record)]
        if kept:
            self.place.emit(kept, origin)


class Expanding(Operator):
    """An operator that may make any number of records from one."""

    def __init__(self, place: Place) -> None:
        super().__init__(place)
        self._batcher = Batcher()

    def emit_all(self, results: Iterable[object], origin: str = "") -> None:
        rest = iter(results)
        while True:
            with self.blame(origin):
                batch = self._batcher.take(rest)
            if not batch:
                return
            self.place.emit(batch, origin)


class FlatMap(Expanding):
    def __init__(self, function: Expand, place: Place) -> None:
        super().__init__(place)
        self._function = function

    def push(self, records: list[object], origin: str) -> None:
        function = self._function
        if function is str.split and (words := words_of(records)):
            self.place.emit(words, origin)
        else:
            self.emit_all(chain.from_iterable(function(record) for record in records), origin)


def words_of(lines: list[object]) -> list[object]:
    """One split for a small batch of text, which takes a seventh off a word count. Otherwise, nothing."""
    try:
        text = " ".join(cast("list[str]", lines))
    except TypeError:
        return []
    return cast("list[object]", text.split()) if len(text) <= _SPLIT_AT_ONCE else []


class MapBatches(Expanding):
    """Every batch but a subtask's last has `size` records."""

    def __init__(self, function: Function, size: int, arrow: bool, place: Place) -> None:
        super().__init__(place)
        self._function = function
        self._size = size
        self._arrow = arrow
        self._waiting: list[object] = []
        self._first = self._last = ""

    def push(self, records: list[object], origin: str) -> None:
        done = 0
        while some := records[done : done + self._size - len(self._waiting)]:
            done += len(some)
            self._first, self._last = self._first if self._waiting else origin, origin
            self._waiting += some
            if len(self._waiting) == self._size:
                self.finish()

    def finish(self) -> None:
        batch, self._waiting = self._waiting, []
        if not batch:
            return
        origin = " to ".join(filter(None, dict.fromkeys([self._first, self._last])))
        with self.blame(origin):
            results = iter(records_of(self._function(to_arrow(batch) if self._arrow else batch)))
        self.emit_all(results, origin)


def to_arrow(records: list[object]) -> object:
    import pyarrow

    if strays := [each for each in records if not isinstance(each, dict)]:
        raise OperatorFailed(f"an Arrow batch is made of dicts, and a record is a {type(strays[0]).__name__}")
    # `from_pylist` would drop the columns that the first record lacks.
    return pyarrow.RecordBatch.from_struct_array(pyarrow.array(records))


def records_of(result: object) -> Iterable[object]:
    if to_list := getattr(result, "to_pylist", None):
        return cast("Iterable[object]", to_list())
    # Iterating over these gives letters or the names of columns, which nobody means.
    if not isinstance(result, Iterable) or isinstance(result, str | bytes | dict) or hasattr(result, "iloc"):
        raise OperatorFailed(
            f"the function returned a {type(result).__name__}; return a list of records, or an Arrow batch"
        )
    return result


def fork(label: str, branches: Sequence[Operator]) -> Emit:
    """Feeds each branch records of its own, so that none sees another's changes."""
    *others, last = sorted(branches, key=lambda branch: not branch.only_packs)
    if not others:
        return last.push
    copies = not all(branch.only_packs for branch in others)

    def emit(records: list[object], origin: str) -> None:
        with Blame(label, origin):
            packed = pack(records) if copies and not ATOMS.issuperset(map(type, records)) else b""
        for branch in others:
            with Blame(label, origin):
                own = pickle.loads(packed) if packed and not branch.only_packs else records.copy()
            branch.push(own, origin)
        last.push(records, origin)

    return emit
