"""Estimates the memory that records take, and cuts them into batches by it."""

from collections.abc import Iterable, Iterator
from enum import Enum
from gc import get_referents
from itertools import islice
from sys import getsizeof
from time import monotonic
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Final

from slotyard import limits
from slotyard.runner.values import ATOMS

BATCH_BYTES: Final = 512 * limits.KIB
BATCH_RECORDS: Final = 4096

_SLACK: Final = 8
"""What the allocator's rounding adds to an object, on average."""
_POINTER: Final = 8
_SAMPLE: Final = 16
_DEPTH: Final = 16
_SHARED: Final = (type, ModuleType, FunctionType, BuiltinFunctionType, Enum)


def estimate(records: list[object]) -> int:
    """From a few of them, so it is cheap enough for every batch."""
    if not records:
        return 0
    # An odd stride does not fall in step with records that alternate.
    sample = records[:: len(records) // _SAMPLE | 1]
    return (_weigh(sample, 512) // len(sample) + _POINTER) * len(records)


def measure(objects: Iterable[object]) -> int:
    """From all of them, so it finds the one that has grown far beyond the rest."""
    rest = iter(objects)
    return sum(_weigh(some, 4096) for some in iter(lambda: list(islice(rest, 256)), []))


def batch_length(count: int, size: int, most_bytes: int = BATCH_BYTES) -> int:
    """How many records make a batch, where `count` of them take `size`."""
    return max(1, most_bytes * count // max(size, 1))


def _weigh(level: list[object], widest: int) -> int:
    """Follows references a level at a time, which keeps the loops in C. A wide level is sampled."""
    if ATOMS.issuperset(map(type, level)):
        return sum(map(getsizeof, level)) + _SLACK * len(level)
    total, scale, seen = 0.0, 1.0, set[int]()
    for _ in range(_DEPTH):
        by_id = dict(zip(map(id, level), level, strict=True))
        level = list(map(by_id.__getitem__, by_id.keys() - seen))
        seen.update(by_id)
        kinds = set(map(type, level)) - ATOMS
        if any(issubclass(kind, _SHARED) for kind in kinds):
            level = [each for each in level if not isinstance(each, _SHARED)]
        size = _with_buffer if any(hasattr(kind, "nbytes") for kind in kinds) else getsizeof
        total += scale * (sum(map(size, level)) + _SLACK * len(level))
        if not kinds:
            break
        below = get_referents(*level)
        if any(issubclass(kind, dict) for kind in kinds):  # The collector does not visit keys that are text.
            below += [key for each in level if isinstance(each, dict) for key in dict.keys(each)]
        level = below[:: len(below) // widest | 1]
        scale *= len(below) / max(len(level), 1)
    return int(total)


def _with_buffer(value: object) -> int:
    """An array that has been unpickled does not own its data, and so does not count it."""
    buffer = getattr(value, "nbytes", 0) if hasattr(type(value), "nbytes") else 0
    return max(getsizeof(value), buffer if isinstance(buffer, int) else 0)


class Batcher:
    """Learns how many of an operator's results make a batch. It starts from one, in case they are huge."""

    def __init__(self) -> None:
        self.length = 1
        self._unseen = 0
        self._not_before = 0.0

    def learn(self, batch: list[object]) -> None:
        self._unseen -= len(batch)
        if self._unseen <= 0 and (started := monotonic()) >= self._not_before:
            fitting = min(batch_length(len(batch), estimate(batch)), BATCH_RECORDS)
            self._unseen = 0 if fitting > 4 * self.length else max(_SAMPLE, min(fitting, 1024))
            self.length = min(fitting, 4 * self.length)
            # Records that all refer to one large object are slow to weigh, and go one at a time.
            self._not_before = started + 10 * (monotonic() - started) if self.length == 1 else 0

    def take(self, results: Iterator[object]) -> list[object]:
        """Empty at the end."""
        batch = list(islice(results, self.length))
        if batch:
            self.learn(batch)
        return batch
