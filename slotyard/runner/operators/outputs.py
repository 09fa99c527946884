"""The ends of a chain that take records without keys: edges, sinks and `collect`."""

import os
import pickle
import struct
from collections.abc import Iterable
from operator import itemgetter
from typing import Final

from slotyard.runner.connectors.base import Sink
from slotyard.runner.operators.base import Operator, Place, pack
from slotyard.runner.program import Setting

_COLLECTED: Final = struct.Struct("<IQ8s")
"""Before each batch: its subtask's index, its length, and random bytes, so that no two blobs share a name."""


class Sender(Operator):
    """The producer's end of an edge."""

    def __init__(self, edge: int, place: Place) -> None:
        super().__init__(place)
        self.writer = place.exchange.writers[edge]
        self.subpartitions = next(each.subpartitions for each in place.subtask.outputs if each.edge == edge)

    def frame(self, records: list[object], origin: str) -> bytes:
        with self.blame(origin):
            return pack((records, origin))


class Forward(Sender):
    only_packs = True

    def push(self, records: list[object], origin: str) -> None:
        self.writer.write(0, self.frame(records, origin))


class Broadcast(Sender):
    only_packs = True

    def push(self, records: list[object], origin: str) -> None:
        frame = self.frame(records, origin)
        for subpartition in range(self.subpartitions):
            self.writer.write(subpartition, frame)


class Rebalance(Sender):
    """Deals records out in turn."""

    only_packs = True

    def __init__(self, edge: int, place: Place) -> None:
        super().__init__(edge, place)
        self._turn = place.subtask.index * self.subpartitions // place.subtask.parallelism

    def push(self, records: list[object], origin: str) -> None:
        count = self.subpartitions
        for offset in range(min(count, len(records))):
            self.writer.write((self._turn + offset) % count, self.frame(records[offset::count], origin))
        self._turn += len(records)


class Write(Operator):
    def __init__(self, sink: Sink, setting: Setting, place: Place) -> None:
        super().__init__(place)
        self._writer = sink.open(place.subtask.index, setting)
        self.committable = b""

    def push(self, records: list[object], origin: str) -> None:
        with self.blame(origin):
            self._writer.write(records)

    def finish(self) -> None:
        with self.blame():
            self.committable = self._writer.finish()


class Collect(Operator):
    only_packs = True

    def push(self, records: list[object], origin: str) -> None:
        with self.blame(origin):
            frame = pack(records)
        self.place.collected.write(collected_header(self.place.subtask.index, len(frame)))
        self.place.collected.write(frame)


def collected_header(index: int, length: int) -> bytes:
    return _COLLECTED.pack(index, length, os.urandom(8))


def read_collected(blobs: Iterable[bytes | bytearray]) -> list[object]:
    """The records that `Collect` wrote, in the order of its subtasks."""
    batches: list[tuple[int, list[object]]] = []
    for blob in (memoryview(each) for each in blobs):
        at = 0
        while at < len(blob):
            index, length, _ = _COLLECTED.unpack_from(blob, at)
            at += _COLLECTED.size + length
            batches.append((index, pickle.loads(blob[at - length : at])))
    records: list[object] = []
    for _, batch in sorted(batches, key=itemgetter(0)):
        records += batch
    return records
