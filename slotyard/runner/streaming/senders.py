"""The operators that end a chain at an edge. Each says which subpartitions get a batch's records."""

from itertools import compress
from typing import Final, TypeVar

from slotyard.runner.streaming.base import Batch, StreamOperator, StreamPlace
from slotyard.runner.streaming.groups import groups_of, owner

_T = TypeVar("_T")
_FEW_SUBPARTITIONS: Final = 4
"""Up to this many, a pass in C for each is quicker than one pass in Python."""
_MASKS: Final = [bytes(each == wanted for each in range(256)) for wanted in range(_FEW_SUBPARTITIONS)]
_ROUTES_KEPT: Final = 131_072
_LONGEST_KEPT_KEY: Final = 64


class Sender(StreamOperator):
    def __init__(self, edge: int, place: StreamPlace) -> None:
        super().__init__(place)
        self.outlet = place.outlets[edge]

    def put(self, subpartition: int, batch: Batch) -> None:
        with self.blame(batch.origin):  # For packing. What breaks in the exchange is no `Exception`.
            self.outlet.put(subpartition, batch)

    def advance(self, watermark: float) -> None:
        self.outlet.advance(watermark)

    def set_idle(self, is_idle: bool) -> None:
        self.outlet.set_idle(is_idle)


class Broadcast(Sender):
    def push(self, batch: Batch) -> None:
        for subpartition in range(self.outlet.width):
            self.put(subpartition, batch)


class Rebalance(Sender):
    """Deals records out in turn."""

    def __init__(self, edge: int, place: StreamPlace) -> None:
        super().__init__(edge, place)
        self._turn = place.index * self.outlet.width // place.parallelism

    def push(self, batch: Batch) -> None:
        width = self.outlet.width
        for offset in range(min(width, len(batch.records))):
            self.put((self._turn + offset) % width, sliced(batch, slice(offset, None, width)))
        self._turn += len(batch.records)


class Forward(Rebalance):
    """Its edge has one subpartition."""


class Keyed(Sender):
    def __init__(self, edge: int, place: StreamPlace) -> None:
        super().__init__(edge, place)
        self._routes: dict[object, int] = {}

    def push(self, batch: Batch) -> None:
        assert batch.keys
        with self.blame(batch.origin):
            places = self._places(batch.keys)
        if (width := self.outlet.width) == 1:
            self.put(0, batch)
        elif width <= _FEW_SUBPARTITIONS:
            packed = bytes(places)
            for subpartition in range(width):
                if subpartition in packed:
                    self.put(subpartition, _masked(batch, packed.translate(_MASKS[subpartition])))
        else:
            members: dict[int, list[int]] = {}
            for position, subpartition in enumerate(places):
                members.setdefault(subpartition, []).append(position)
            for subpartition, positions in members.items():
                self.put(subpartition, _picked(batch, positions))

    def _places(self, keys: list[object]) -> list[int]:
        routes, width, count = self._routes, self.outlet.width, self.place.key_groups
        try:
            return list(map(routes.__getitem__, keys))
        except KeyError:
            new = list(set(keys).difference(routes))
        routes.update(zip(new, [owner(group, width, count) for group in groups_of(new, count)], strict=True))
        places = list(map(routes.__getitem__, keys))
        if len(routes) > _ROUTES_KEPT:
            routes.clear()
        else:
            for key in new:
                if not (type(key) is int or (type(key) is str and len(key) <= _LONGEST_KEPT_KEY)):
                    del routes[key]  # It may be large.
        return places


def sliced(batch: Batch, part: slice) -> Batch:
    records = batch.records[part]
    keys = records if batch.keys is batch.records else batch.keys and batch.keys[part]
    return Batch(records, batch.origin, batch.times and batch.times[part], keys)


def _masked(batch: Batch, mask: bytes) -> Batch:
    records = list(compress(batch.records, mask))
    keys = records if batch.keys is batch.records else batch.keys and list(compress(batch.keys, mask))
    return Batch(records, batch.origin, batch.times and list(compress(batch.times, mask)), keys)


def _picked(batch: Batch, positions: list[int]) -> Batch:
    def pick(column: list[_T]) -> list[_T]:
        return list(map(column.__getitem__, positions))

    records = pick(batch.records)
    keys = records if batch.keys is batch.records else batch.keys and pick(batch.keys)
    return Batch(records, batch.origin, batch.times and pick(batch.times), keys)
