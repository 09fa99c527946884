"""The operators at which a stream leaves the flow: sinks, and `collect`."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, Final
from zlib import crc32

import msgspec

from slotyard.blobs import CHUNK_BYTES, check_value_size
from slotyard.runner.connectors.streaming import StreamWriter
from slotyard.runner.deployment import encode
from slotyard.runner.operators.base import pack
from slotyard.runner.operators.outputs import collected_header
from slotyard.runner.program import Setting, Unrecoverable
from slotyard.runner.streaming.base import Batch, State, StreamOperator, StreamPlace


class Write(StreamOperator):
    def __init__(self, writer: StreamWriter, place: StreamPlace) -> None:
        super().__init__(place)
        self._writer = writer

    def push(self, batch: Batch) -> None:
        with self.blame(batch.origin):
            self._writer.write(batch.records)

    def stage(self, checkpoint: int) -> State:
        return State(union=[self._writer.snapshot(checkpoint)])

    def completed(self, checkpoint: int) -> None:
        with self.blame():
            self._writer.completed(checkpoint)


class _Segment(msgspec.Struct, array_like=True):
    """The start of a file that one attempt of a subtask has collected into."""

    run: str
    attempt: int
    name: str
    size: int = 0
    checksum: int = 0


_SEGMENTS: Final = msgspec.msgpack.Decoder(_Segment)


class Collect(StreamOperator):
    """Appends to a file in the job's folder. A checkpoint holds only how much of that counts."""

    def __init__(self, folder: Path, setting: Setting, place: StreamPlace) -> None:
        super().__init__(place)
        self._segment = _Segment(setting.run, setting.attempt, f"collected-{os.urandom(8).hex()}")
        self._path = folder / self._segment.name
        self._earlier: list[bytes] = []
        self._synced = 0

    def restore(self, state: State) -> None:
        self._earlier = [each for each in state.items if _SEGMENTS.decode(each).run == self._segment.run]

    def push(self, batch: Batch) -> None:
        segment = self._segment
        with self.blame(batch.origin):
            frame = pack(batch.records)
            data = collected_header(self.place.index, len(frame)) + frame
            check_value_size("what one task collected", segment.size + len(data))
            with self._path.open("ab") as file:
                file.write(data)
        segment.size, segment.checksum = segment.size + len(data), crc32(data, segment.checksum)

    def snapshot(self) -> State:
        if self._segment.size > self._synced:
            with self._path.open("ab") as file:
                os.fsync(file.fileno())
            self._synced = self._segment.size
        return State(items=[*self._earlier, encode(self._segment)] if self._synced else self._earlier)


def hand_over(items: Iterable[bytes], folder: Path, collected: BinaryIO) -> None:
    """Copies out what the state of a `Collect` lists."""
    for segment in sorted(map(_SEGMENTS.decode, items), key=lambda each: each.attempt):
        left, checksum = segment.size, 0
        with (folder / segment.name).open("rb") as file:
            while chunk := file.read(min(left, CHUNK_BYTES)):
                left, checksum = left - collected.write(chunk), crc32(chunk, checksum)
        if left or checksum != segment.checksum:
            raise Unrecoverable(f"{folder / segment.name}, which holds collected records, is damaged")
