"""Streams the records of `from_iterable`, from any position and at any parallelism."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Final, Protocol

import msgspec

from slotyard.runner.connectors.base import Records
from slotyard.runner.connectors.streaming import Polled, decode_states
from slotyard.runner.program import OperatorFailed, Setting

BLOCKS: Final = 256
_SPLIT: Final = "from_iterable"


class Replayable(Protocol):
    def __len__(self) -> int: ...

    def between(self, start: int, stop: int) -> Iterator[Records]: ...


class _Positions(msgspec.Struct, tag="sequence"):
    block: int
    """How many records a block has. Subtasks take the blocks in turn, so they move through time together."""
    read: dict[int, int]
    """By block, the number of its next record."""


class SequenceStream:
    label = ""

    def __init__(self, records: Replayable) -> None:
        self._records = records

    def check(self) -> None:
        pass

    def open_reader(
        self, index: int, parallelism: int, restored: Sequence[bytes], setting: Setting
    ) -> "SequenceReader":
        saved, total = decode_states(restored, _Positions, _SPLIT), len(self._records)
        read = {block: at for positions in saved for block, at in positions.read.items()}
        if (furthest := max(read.values(), default=0)) > total:
            raise OperatorFailed(
                f"from_iterable has {total:,} records, and the saved state had reached record {furthest:,}\n"
                "give it the same records, perhaps with more at the end, or give the source another name="
            )
        size = saved[0].block if saved else max(-(-total // BLOCKS), 1)
        mine = range(index, -(-total // size), parallelism)
        positions = _Positions(size, {block: at for block, at in read.items() if block in mine})
        return SequenceReader(self._records, positions, mine)


class SequenceReader:
    def __init__(self, records: Replayable, positions: _Positions, blocks: range) -> None:
        self._records = records
        self._positions = positions
        self._blocks = deque(block for block in blocks if self._unread(block))

    @property
    def ended(self) -> bool:
        return not self._blocks

    def poll(self, most: int) -> Polled | None:
        if not self._blocks:
            return None
        block = self._blocks[0]
        due = self._unread(block)[:most]
        records = next(self._records.between(due.start, due.stop)).records
        self._positions.read[block] = due.start + len(records)
        if not self._unread(block):
            self._blocks.popleft()
        return Polled(_SPLIT, records, partial(_locate, due.start))

    def splits(self) -> Collection[str]:
        return (_SPLIT,) if self._blocks else ()

    def idle(self) -> Collection[str]:
        return ()

    def lag(self) -> int | None:
        return sum(len(self._unread(block)) for block in self._blocks)

    def snapshot(self, checkpoint: int) -> bytes:
        return msgspec.msgpack.encode(self._positions)

    def completed(self, checkpoint: int) -> None:
        pass

    def close(self) -> None:
        pass

    def _unread(self, block: int) -> range:
        size = self._positions.block
        return range(
            self._positions.read.get(block, block * size), min((block + 1) * size, len(self._records))
        )


def _locate(first: int, index: int) -> str:
    return f"from_iterable[{first + index}]"
