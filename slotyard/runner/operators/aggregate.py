"""The consumer's end of an aggregation, which spills past its budget."""

from collections.abc import Iterator
from itertools import chain
from math import inf

from slotyard.runner.operators.base import Pairs, Place, unpack_pairs
from slotyard.runner.operators.spill import MAX_DEPTH, Buckets
from slotyard.runner.operators.tables import Absorb, Aggregation, Table, restore
from slotyard.runner.operators.transforms import Expanding
from slotyard.runner.operators.weights import BATCH_BYTES


class Aggregate(Expanding):
    def __init__(self, aggregation: Aggregation, place: Place) -> None:
        super().__init__(place)
        self._pass = _Pass(aggregation, place, 0)

    def receive(self, edge: int, frame: bytes) -> None:
        with self.blame():
            self._pass.add(unpack_pairs(frame))

    def finish(self) -> None:
        self.emit_all(chain.from_iterable(zip(*pairs, strict=True) for pairs in self._pass.results()))


class _Pass:
    """Aggregates in memory until that is full. Then its accumulators, and all later input, go to buckets.

    Each bucket gets a pass of its own, which resumes from those accumulators. So a key's records are taken in
    the order of their arrival, and two accumulators never have to be made into one.
    """

    def __init__(self, aggregation: Aggregation, place: Place, depth: int) -> None:
        self._aggregation = aggregation
        self._place = place
        self._depth = depth
        self._table = Table(place.budget if depth < MAX_DEPTH else inf, aggregation.grows, least=2)
        self._spilled: tuple[Buckets, Buckets] | None = None

    def add(self, pairs: Pairs) -> None:
        rest = self._fill(self._aggregation.merge, pairs)
        if self._spilled:
            self._spilled[1].add(rest)

    def resume(self, accumulators: Pairs) -> None:
        rest = self._fill(restore, accumulators)
        if self._spilled:
            self._spilled[0].add(rest)

    def results(self) -> Iterator[Pairs]:
        if not self._spilled:
            yield from self._table.drain(BATCH_BYTES)
            return
        for buckets in self._spilled:
            buckets.close()
        for accumulators, records in zip(*(buckets.files for buckets in self._spilled), strict=True):
            deeper = _Pass(self._aggregation, self._place, self._depth + 1)
            for file, take in ((accumulators, deeper.resume), (records, deeper.add)):
                for pairs in file:
                    take(pairs)
                file.remove()
            yield from deeper.results()

    def _fill(self, absorb: Absorb, pairs: Pairs) -> Pairs:
        if self._spilled:
            return pairs
        rest = self._table.fill(absorb, pairs)
        if self._table.full:
            self._spilled = Buckets(self._place.spill, self._depth), Buckets(self._place.spill, self._depth)
            for some in self._table.drain(BATCH_BYTES):
                self._spilled[0].add(some)
            self._spilled[0].close()
        return rest
