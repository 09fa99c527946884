"""Running aggregates and the join, which answer each record as it comes."""

from collections.abc import Iterator, Sequence
from typing import Final, Generic, TypeVar, cast

from slotyard.runner.stateful.accumulators import Accumulator
from slotyard.runner.stateful.guarded import Guarded, Timed, keys_of, times_of
from slotyard.runner.stateful.keyed_state import GroupIndex, detached, saved_entries
from slotyard.runner.streaming.base import Batch, State, StreamPlace

_V = TypeVar("_V")
_INDEXED_AT_ONCE: Final = 4096


class _Table(Guarded, Generic[_V]):
    """It keeps a value for each key."""

    def __init__(self, skips: bool, place: StreamPlace) -> None:
        super().__init__(skips, place)
        self.entries: dict[object, _V] = {}
        self._index = GroupIndex(self.entries, place.key_groups)

    def absorb(self, batch: Batch) -> None:
        raise NotImplementedError

    def push(self, batch: Batch) -> None:
        self.absorb(batch)
        if self._index.behind >= _INDEXED_AT_ONCE:
            with self.blame():
                self._index.catch_up()

    def restore(self, state: State) -> None:
        with self.blame():
            self.entries.update(cast("Iterator[tuple[object, _V]]", saved_entries(state)))

    def snapshot(self) -> State:
        with self.blame():
            return State(self._index.save())


class RunningCount(_Table[int]):
    def absorb(self, batch: Batch) -> None:
        results: list[object] = []
        counts, get, append = self.entries, self.entries.get, results.append
        for key in keys_of(batch):
            counts[key] = count = get(key, 0) + 1
            append((key, count))
        self.place.out.emit(Batch(results, batch.origin, batch.times))


class Running(_Table[object]):
    def __init__(self, accumulator: Accumulator, skips: bool, place: StreamPlace) -> None:
        super().__init__(skips, place)
        self._accumulator = accumulator

    def absorb(self, batch: Batch) -> None:
        self.emit_timed(self._totals(batch), batch.origin)

    def _totals(self, batch: Batch) -> Iterator[Timed]:
        entries, first, add = self.entries, self._accumulator.first, self._accumulator.add
        for key, record, time in zip(keys_of(batch), batch.records, times_of(batch), strict=True):
            try:
                value = add(entries[key], record) if key in entries else first(record)
                result = key, detached(value)
            except (Exception, SystemExit) as error:
                self.reject(error, record, batch.origin)
            else:
                entries[key] = value
                yield result, time


class RunningJoin(_Table[tuple[list[object], list[object]]]):
    """It keeps every record of both sides. A pair has the time of the record that completed it."""

    def __init__(self, skips: bool, left_edges: Sequence[int], place: StreamPlace) -> None:
        super().__init__(skips, place)
        self._left_edges = left_edges

    def absorb(self, batch: Batch) -> None:
        self.emit_timed(self._match(batch, batch.edge in self._left_edges), batch.origin)

    def _match(self, batch: Batch, is_left: bool) -> Iterator[Timed]:
        for key, record, time in zip(keys_of(batch), batch.records, times_of(batch), strict=True):
            left, right = self.entries.setdefault(key, ([], []))
            (left if is_left else right).append(record)
            for other in right if is_left else left:
                yield (key, detached((record, other) if is_left else (other, record))), time
