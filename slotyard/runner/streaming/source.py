"""The root of a source's chain: polls its reader for batches that take about the same time each."""

from time import monotonic
from typing import Final

from slotyard.runner.connectors.streaming import SourceReader
from slotyard.runner.program import OperatorFailed
from slotyard.runner.stateful.guarded import Guarded
from slotyard.runner.streaming.base import Batch, Splits, State, StreamPlace

_BATCH_SECONDS: Final = 0.02
"""A barrier waits for the batch before it."""
_MOST_RECORDS: Final = 8192
_LAG_SECONDS: Final = 0.5


class Read(Guarded):
    def __init__(self, reader: SourceReader, skips: bool, place: StreamPlace) -> None:
        super().__init__(skips, place)
        self.lag: int | None = None
        self._reader = reader
        self._most = 1
        self._splits: Splits | None = None
        self._lag_due = 0.0

    @property
    def ended(self) -> bool:
        return self._reader.ended

    def poll(self) -> int | None:
        """How many records it has read, or None if it had nothing to do."""
        began = monotonic()
        with self.blame():
            polled = self._reader.poll(self._most)
            # A split that has just ended still counts for its last batch.
            opened = frozenset(self._reader.splits()).union([polled.split] if polled else [])
            splits = Splits(opened, opened.intersection(self._reader.idle()))
            if began >= self._lag_due or self._reader.ended:
                self.lag, self._lag_due = self._reader.lag(), began + _LAG_SECONDS
        if splits != self._splits:
            self._splits = splits
            self.place.out.set_splits(splits)
        if polled is None:
            return None
        if unreadable := polled.unreadable:
            self.reject(OperatorFailed(unreadable.problem), unreadable.raw, polled.locate(0))
        if count := len(polled.records):
            self.place.out.emit(Batch(polled.records, polled.split, split=polled.split, locate=polled.locate))
            self._adapt(count, monotonic() - began)
        return count

    def stage(self, checkpoint: int) -> State:
        return State(union=[self._reader.snapshot(checkpoint)])

    def completed(self, checkpoint: int) -> None:
        with self.blame():
            self._reader.completed(checkpoint)

    def _adapt(self, count: int, seconds: float) -> None:
        fitting = int(count * _BATCH_SECONDS / max(seconds, 1e-6))
        if fitting < count:
            # One slow batch may only have waited its turn for the processor.
            self._most = max(fitting, count // 4, 1)
        else:
            self._most = max(self._most, min(fitting, 2 * count, _MOST_RECORDS))
