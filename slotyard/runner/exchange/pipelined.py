"""A pipelined partition: sends frames as far as its readers' credit goes, and holds back a bounded rest."""

from collections import deque
from collections.abc import Callable
from typing import Final

from slotyard import limits
from slotyard.runner.exchange.errors import InputLost
from slotyard.runner.exchange.frames import END, header
from slotyard.runner.exchange.link import Link
from slotyard.runner.exchange.messages import Data, Open
from slotyard.runner.exchange.partition_file import CHUNK_BYTES

BACKLOG_BYTES: Final = 256 * limits.KIB
"""`write` returns once no more than this waits for credit, over all of the partition's readers."""


class _Reader:
    """One consumer's view of one subpartition. It is there before that consumer is."""

    def __init__(self, link: Link, partition: "PipelinedPartition", subpartition: int) -> None:
        self.subpartition = subpartition
        self.channel: int | None = None
        self.credit = 0
        self.untaken = 0
        self._link = link
        self._partition = partition
        self._backlog: deque[memoryview] = deque()

    def put(self, data: bytes) -> None:
        self._backlog.append(memoryview(data))
        self.untaken += len(data)
        self.flush()

    def flush(self) -> None:
        while self._backlog and self.credit and self.channel is not None:
            pieces, size, room = [], 0, min(self.credit, CHUNK_BYTES)
            while self._backlog and size < room:
                piece = self._backlog.popleft()
                if len(piece) > room - size:
                    self._backlog.appendleft(piece[room - size :])
                pieces.append(piece[: room - size])
                size += len(pieces[-1])
            self.credit -= size
            self._partition.note(sent=size)
            self._link.send(Data(self.channel, b"".join(pieces)))

    def on_credit(self, amount: int) -> None:
        self.credit += amount
        self.untaken -= amount
        self._partition.on_taken(self.subpartition)
        self._partition.note(taken=amount)
        self.flush()

    def on_close(self) -> None:
        self._partition.note_closed(self.untaken)


class PipelinedPartition:
    def __init__(self, link: Link, subpartitions: int, readers: int) -> None:
        self.sizes = [0] * subpartitions
        self.on_taken: Callable[[int], None] = lambda subpartition: None
        """It is called with the link's lock held."""
        self.consumers = subpartitions * readers
        self.lock = link.lock
        self._changed = link.condition()
        self._readers = [[_Reader(link, self, at) for _ in range(readers)] for at in range(subpartitions)]
        self._unsent = self._untaken = 0
        self._ended = self._abandoned = False

    def write(self, subpartition: int, frame: bytes) -> None:
        self.put(subpartition, frame)
        self.wait_until(self.has_room)

    def put(self, subpartition: int, frame: bytes) -> None:
        """Never waits, so the caller must, until it `has_room`."""
        self.sizes[subpartition] += len(frame)
        data = header(frame) + frame
        with self._changed:
            self._put(subpartition, data)

    def has_room(self) -> bool:
        return self._unsent <= BACKLOG_BYTES and not self._abandoned

    def end(self) -> None:
        with self._changed:
            for subpartition in range(len(self._readers)):
                self._put(subpartition, END)
            self._ended = True

    def wait_until_taken(self) -> None:
        self.wait_until(lambda: not self._untaken)

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """For one that only readers' progress can make true."""
        with self._changed:
            while not condition():
                self._wait()

    def untaken(self, subpartition: int) -> int:
        """How many bytes its slowest reader is behind."""
        return max(reader.untaken for reader in self._readers[subpartition])

    def subscribe(self, request: Open) -> _Reader | None:
        for reader in self._readers[request.start] if 0 <= request.start < len(self._readers) else ():
            if reader.channel is None:
                reader.channel, reader.credit = request.channel, request.credit
                reader.flush()
                return reader
        return None

    def note(self, sent: int = 0, taken: int = 0) -> None:
        self._unsent -= sent
        self._untaken -= taken
        self._changed.notify()

    def note_closed(self, untaken: int) -> None:
        self._abandoned |= bool(untaken) or not self._ended
        self._changed.notify()

    def _put(self, subpartition: int, data: bytes) -> None:
        for reader in self._readers[subpartition]:
            self._unsent += len(data)
            self._untaken += len(data)
            reader.put(data)

    def _wait(self) -> None:
        if self._abandoned:
            raise InputLost("a task that was reading its output went away", pipelined=True)
        self._changed.wait()
