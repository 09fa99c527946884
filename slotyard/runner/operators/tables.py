"""The aggregations, and the table of accumulators that knows when it has used up its memory."""

from collections import Counter
from collections.abc import Callable, Iterator
from copy import deepcopy
from itertools import islice
from typing import Final, cast

from slotyard.runner.operators.base import Function, Pairs
from slotyard.runner.operators.weights import batch_length, estimate, measure
from slotyard.runner.program import OperatorFailed
from slotyard.runner.values import ATOMS

Entries = dict[object, object]
Absorb = Callable[[Entries, Pairs], None]
Binary = Callable[[object, object], object]

ENTRY_BYTES: Final = 96
"""What a dict takes for a key at its worst, which is while it moves to a larger table."""
_NOT_ADDITION: Final = (None, tuple.__add__, list.__add__)


class Aggregation:
    """`combine` runs before the shuffle, on records, and `merge` after it, on what arrives."""

    grows = True
    """Whether an accumulator's size is unknown."""

    def combine(self, entries: Entries, pairs: Pairs) -> None:
        self.merge(entries, pairs)

    def merge(self, entries: Entries, pairs: Pairs) -> None:
        raise NotImplementedError


class Sum(Aggregation):
    def __init__(self, value: Function | None = None) -> None:
        self._value = value

    def combine(self, entries: Entries, pairs: Pairs) -> None:
        value = self._value
        terms = [value(record) for record in pairs.values] if value else pairs.values
        self.merge(entries, Pairs(pairs.keys, addable(terms)))

    def merge(self, entries: Entries, pairs: Pairs) -> None:
        totals = cast("dict[object, int]", entries)
        for key, term in zip(pairs.keys, cast("list[int]", pairs.values), strict=True):
            totals[key] = totals[key] + term if key in totals else term


def addable(terms: list[object]) -> list[object]:
    """Truths become 0 and 1, since a lone one would stay a truth, and NumPy adds them with `or`."""
    kinds = set(map(type, terms))
    for kind in kinds:
        if issubclass(kind, str | bytes | bytearray) or getattr(kind, "__add__", None) in _NOT_ADDITION:
            raise OperatorFailed(
                f"sum adds numbers, and got a {kind.__name__}; give it a function that returns one, as in "
                'sum(lambda row: float(row["price"]))'
            )
    if truths := {kind for kind in kinds if kind.__name__ in ("bool", "bool_")}:
        return [int(bool(term)) if type(term) in truths else term for term in terms]
    return terms


class Count(Sum):
    grows = False

    def combine(self, entries: Entries, pairs: Pairs) -> None:
        # It counts in C, into any dict.
        Counter.update(cast("Counter[object]", entries), pairs.keys)


class Reduce(Aggregation):
    def __init__(self, function: Binary) -> None:
        self._function = function

    def merge(self, entries: Entries, pairs: Pairs) -> None:
        function = self._function
        for key, record in zip(*pairs, strict=True):
            entries[key] = function(entries[key], record) if key in entries else record


class Fold(Aggregation):
    """Two accumulators cannot be made into one, so it only merges."""

    def __init__(self, initial: object, function: Binary) -> None:
        self._initial = initial
        self._function = function

    def merge(self, entries: Entries, pairs: Pairs) -> None:
        function, initial, shared = self._function, self._initial, type(self._initial) in ATOMS
        for key, record in zip(*pairs, strict=True):
            so_far = entries[key] if key in entries else initial if shared else deepcopy(initial)
            entries[key] = function(so_far, record)


def restore(entries: Entries, pairs: Pairs) -> None:
    """Absorbs accumulators whose keys are new."""
    entries.update(zip(*pairs, strict=True))


class Table:
    """Keys are weighed as they arrive. Accumulators are measured whenever they might have filled the room
    that was left, judging by the input since and by how fast they last grew.
    """

    def __init__(self, budget: float, grows: bool, least: int) -> None:
        """It is never full with fewer than `least` keys."""
        self.entries: Entries = {}
        self._budget = budget
        self._grows = grows
        self._least = least
        self._keys_size = self._values_size = 0
        self._input = self._input_measured = 0
        self._credit = 0.0

    @property
    def size(self) -> int:
        return self._keys_size + self._values_size

    @property
    def full(self) -> bool:
        """With a quarter to spare, or else measurements would come ever closer together."""
        return self.size > 0.75 * self._budget and len(self.entries) >= self._least

    def fill(self, absorb: Absorb, pairs: Pairs) -> Pairs:
        """Returns those that it had no room for."""
        if not self._grows:
            self._absorb(absorb, pairs)
            return Pairs([], [])
        done, each = 0, estimate(pairs.values) // len(pairs.keys)
        while done < len(pairs.keys) and not self.full:
            stop = min(done + 1 + int(max(self._credit, 0) // each), len(pairs.keys))
            self._absorb(absorb, Pairs(pairs.keys[done:stop], pairs.values[done:stop]))
            self._input += each * (stop - done)
            self._credit -= each * (stop - done)
            if self._credit <= 0:
                self._measure()
            done = stop
        return Pairs(pairs.keys[done:], pairs.values[done:])

    def drain(self, most_bytes: int) -> Iterator[Pairs]:
        """Its entries in pieces. Afterwards it is empty."""
        length = batch_length(len(self.entries), self.size, most_bytes)
        keys, accumulators = iter(self.entries), iter(self.entries.values())
        while some := list(islice(keys, length)):
            yield Pairs(some, list(islice(accumulators, length)))
        self.entries = {}
        self._keys_size = self._values_size = self._input = self._input_measured = 0
        self._credit = 0

    def _absorb(self, absorb: Absorb, pairs: Pairs) -> None:
        before = len(self.entries)
        absorb(self.entries, pairs)
        if added := len(self.entries) - before:
            size = estimate(list(islice(reversed(self.entries), added))) + added * ENTRY_BYTES
            self._keys_size += size
            self._credit -= size

    def _measure(self) -> None:
        before, self._values_size = self._values_size, measure(self.entries.values())
        growth = max(1, (self._values_size - before) / (self._input - self._input_measured))
        self._input_measured = self._input
        room = max(self._budget - self.size, self.size / 3)
        self._credit = min(room / growth, 3 * (self._input + self._keys_size))
