"""The producer's end of a keyed edge: finds keys, combines where it can, and routes."""

from collections.abc import Iterator
from types import FunctionType
from typing import Final

from slotyard import limits
from slotyard.runner.operators.base import Blame, Function, Pairs, Place, pack_pairs
from slotyard.runner.operators.keys import routes, stable_hash
from slotyard.runner.operators.outputs import Sender
from slotyard.runner.operators.spill import scatter
from slotyard.runner.operators.tables import Aggregation, Table
from slotyard.runner.operators.weights import batch_length, estimate

_ROUTED_BYTES: Final = 2 * limits.MIB
"""This much is routed at once, so that frames are not tiny where there are many subpartitions."""


class KeyedSender(Sender):
    def __init__(self, edge: int, key_label: str, key: Function, place: Place) -> None:
        super().__init__(edge, place)
        self._key_label = key_label
        self._key = None if is_identity(key) else key

    def keys_of(self, records: list[object], origin: str) -> list[object]:
        key = self._key
        with Blame(self._key_label, origin):
            keys = records if key is None else [key(record) for record in records]
            # The rest are checked when they are routed, which may be much later.
            hash(keys[0])
            stable_hash(keys[0])
        return keys

    def send(self, pairs: Pairs, distinct: bool) -> None:
        with Blame(self._key_label):
            unique = pairs.keys if distinct else list(set(pairs.keys))
            places = routes(unique, self.subpartitions)
            if not distinct:
                places = list(map(dict(zip(unique, places, strict=True)).__getitem__, pairs.keys))
        with self.blame():
            frames = list(_frames(pairs, places))
        for subpartition, frame in frames:
            self.writer.write(subpartition, frame)


def is_identity(function: Function) -> bool:
    """`lambda x: x` is how records are made their own keys, and calling it costs half as much as counting."""
    if type(function) is not FunctionType:
        return False
    code, model = function.__code__, (lambda record: record).__code__
    return code.co_code == model.co_code and code.co_argcount == 1 and not code.co_kwonlyargcount


def _frames(pairs: Pairs, places: list[int]) -> Iterator[tuple[int, bytes]]:
    length = batch_length(len(places), estimate(pairs.keys) + estimate(pairs.values))
    for subpartition, (keys, values) in scatter(pairs, places).items():
        for at in range(0, len(keys), length):
            yield subpartition, pack_pairs(keys[at : at + length], values[at : at + length])


class Shuffle(KeyedSender):
    """Sends every record."""

    def __init__(self, edge: int, key_label: str, key: Function, place: Place) -> None:
        super().__init__(edge, key_label, key, place)
        self._waiting, self._size = Pairs([], []), 0

    def push(self, records: list[object], origin: str) -> None:
        keys = self.keys_of(records, origin)
        self._waiting.keys.extend(keys)
        self._waiting.values.extend(records)
        with self.blame(origin):
            self._size += estimate(keys) + estimate(records)
        if self._size >= min(_ROUTED_BYTES, self.place.budget):
            self.finish()

    def finish(self) -> None:
        self.send(self._waiting, distinct=False)
        self._waiting, self._size = Pairs([], []), 0


class Combine(KeyedSender):
    """Sends an accumulator for each key, whenever its table is full."""

    def __init__(
        self, aggregation: Aggregation, edge: int, key_label: str, key: Function, place: Place
    ) -> None:
        super().__init__(edge, key_label, key, place)
        self._combine = aggregation.combine
        self._table = Table(place.budget, aggregation.grows, least=1)

    def push(self, records: list[object], origin: str) -> None:
        rest = Pairs(self.keys_of(records, origin), records)
        while rest.keys:
            with self.blame(origin):
                rest = self._table.fill(self._combine, rest)
            if self._table.full:
                self.finish()

    def finish(self) -> None:
        for pairs in self._table.drain(_ROUTED_BYTES):
            self.send(pairs, distinct=True)
