"""The aggregations of a stream, which take one record at a time."""

from typing import cast

from slotyard.runner.operators.base import Function
from slotyard.runner.operators.tables import Binary, addable
from slotyard.runner.stateful.keyed_state import detached


class Accumulator:
    merges = True
    """Whether two values can be made into one."""
    keeps_records = False
    """Whether a value may hold a record, or its function change one."""

    def first(self, record: object) -> object:
        raise NotImplementedError

    def add(self, so_far: object, record: object) -> object:
        return self.merge(so_far, self.first(record))

    def merge(self, earlier: object, later: object) -> object:
        raise NotImplementedError


class Sum(Accumulator):
    keeps_records = True

    def __init__(self, value: Function | None = None) -> None:
        self._value = value

    def first(self, record: object) -> object:
        term = self._value(record) if self._value else record
        return term if type(term) is int or type(term) is float else addable([term])[0]

    def merge(self, earlier: object, later: object) -> object:
        return cast("int", earlier) + cast("int", later)


class Count(Sum):
    keeps_records = False

    def first(self, record: object) -> object:
        return 1

    def add(self, so_far: object, record: object) -> object:
        return cast("int", so_far) + 1


class Reduce(Accumulator):
    keeps_records = True

    def __init__(self, function: Binary) -> None:
        self._function = function

    def first(self, record: object) -> object:
        return record

    def merge(self, earlier: object, later: object) -> object:
        return self._function(earlier, later)


class Fold(Accumulator):
    merges = False
    keeps_records = True

    def __init__(self, initial: object, function: Binary) -> None:
        self._initial = initial
        self._function = function

    def first(self, record: object) -> object:
        return self._function(detached(self._initial), record)

    def add(self, so_far: object, record: object) -> object:
        return self._function(so_far, record)
