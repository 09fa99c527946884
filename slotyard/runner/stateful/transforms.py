"""The streaming operators that keep no state. What they make of a record has that record's event time."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import repeat
from typing import Final

from slotyard.runner.operators.base import Function
from slotyard.runner.operators.keys import stable_hash
from slotyard.runner.operators.shuffle import is_identity
from slotyard.runner.operators.transforms import Expand, records_of, to_arrow, words_of
from slotyard.runner.program import OperatorFailed
from slotyard.runner.stateful.guarded import Guarded, Timed, keys_of, part, position, select
from slotyard.runner.streaming.base import Batch, StreamPlace
from slotyard.runner.streaming.senders import Keyed

_LINES_AT_ONCE: Final = 512
_SURE_KEYS: Final = frozenset({str, int, bytes, bool, type(None)})


class Map(Guarded):
    def __init__(self, function: Function, skips: bool, place: StreamPlace) -> None:
        super().__init__(skips, place)
        self._function = function

    def push(self, batch: Batch) -> None:
        done = 0
        while done < len(batch.records):
            some = part(batch, done, self.batcher.length)
            done += len(some.records)
            results, good = self.apply(self._function, some)
            if results:
                self.batcher.learn(results)
                self.place.out.emit(replace(good, records=results))


class Filter(Guarded):
    def __init__(self, function: Function, skips: bool, place: StreamPlace) -> None:
        super().__init__(skips, place)
        self._test = lambda record: bool(function(record))

    def push(self, batch: Batch) -> None:
        verdicts, good = self.apply(self._test, batch)
        if any(verdicts):
            self.place.out.emit(select(good, verdicts))


class FlatMap(Guarded):
    def __init__(self, function: Expand, skips: bool, place: StreamPlace) -> None:
        super().__init__(skips, place)
        self._function = function

    def push(self, batch: Batch) -> None:
        if batch.times:
            self.emit_timed(self._expand_timed(batch, batch.times), batch.origin, batch.split)
        elif self._function is str.split:
            for start in range(0, len(batch.records), _LINES_AT_ONCE):
                lines = part(batch, start, _LINES_AT_ONCE)
                if words := words_of(lines.records):
                    self.place.out.emit(Batch(words, batch.origin, split=batch.split))
                else:
                    self._emit_expanded(lines)
        else:
            self._emit_expanded(batch)

    def _emit_expanded(self, batch: Batch) -> None:
        rest = self._expand(batch)
        while some := self.batcher.take(rest):
            self.place.out.emit(Batch(some, batch.origin, split=batch.split))

    def _expand(self, batch: Batch) -> Iterator[object]:
        for index, record in enumerate(batch.records):
            try:
                yield from self._function(record)
            except (Exception, SystemExit) as error:
                self.reject(error, record, position(batch, index))

    def _expand_timed(self, batch: Batch, times: list[float]) -> Iterator[Timed]:
        for index, (record, time) in enumerate(zip(batch.records, times, strict=True)):
            try:
                yield from zip(self._function(record), repeat(time))
            except (Exception, SystemExit) as error:
                self.reject(error, record, position(batch, index))


class MapBatches(Guarded):
    """It never waits for a batch to fill. One that fails is tried again a record at a time."""

    def __init__(self, function: Function, size: int, arrow: bool, skips: bool, place: StreamPlace) -> None:
        super().__init__(skips, place)
        self._function = function
        self._size = size
        self._arrow = arrow

    def push(self, batch: Batch) -> None:
        for start in range(0, len(batch.records), self._size):
            some = part(batch, start, self._size)
            if self.tolerant:
                self._try(some)
            else:
                with self.blame(batch.origin):
                    results = self._call(some)
                self._emit(results, some)

    def _try(self, batch: Batch) -> None:
        try:
            results = self._call(batch)
        except (Exception, SystemExit) as error:
            if len(batch.records) == 1:
                self.reject(error, batch.records[0], position(batch, 0))
                return
        else:
            self._emit(results, batch)
            return
        for start in range(len(batch.records)):
            self._try(part(batch, start, 1))

    def _call(self, batch: Batch) -> list[object]:
        given = to_arrow(batch.records) if self._arrow else batch.records.copy()
        return list(records_of(self._function(given)))

    def _emit(self, results: list[object], batch: Batch) -> None:
        if batch.times and len(results) != len(batch.times):
            with self.blame(batch.origin):
                raise OperatorFailed(
                    f"it made {len(results)} records of {len(batch.times)}, so their event times are "
                    "unknown; return one for each, in order, and then use filter or flat_map"
                )
        if results:
            self.place.out.emit(Batch(results, batch.origin, batch.times, split=batch.split))


class KeyBy(Guarded):
    """Gives records the keys that the next edge routes them by."""

    def __init__(self, function: Function, skips: bool, place: StreamPlace) -> None:
        super().__init__(skips, place)
        self._function = function
        self._is_identity = is_identity(function)

    def push(self, batch: Batch) -> None:
        if self._is_identity and _SURE_KEYS.issuperset(map(type, batch.records)):
            keys = batch.records
        else:
            keys, batch = self.apply(self._checked_key, batch)
        if keys:
            self.place.out.emit(replace(batch, keys=keys))

    def _checked_key(self, record: object) -> object:
        """The edge would refuse the same keys, but for a whole batch at once."""
        key = self._function(record)
        kind = type(key)
        if kind not in _SURE_KEYS and not (type(key) is tuple and _SURE_KEYS.issuperset(map(type, key))):
            hash(key)
            stable_hash(key)
        return key


class KeysOnly(Keyed):
    """The edge to a count, which has no use for the records."""

    def push(self, batch: Batch) -> None:
        super().push(replace(batch, records=keys_of(batch)))
