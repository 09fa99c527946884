"""The source behind `from_iterable`: records that the client pickled in chunks, into one blob."""

import os
import pickle
import struct
from bisect import bisect_right
from collections.abc import Iterator
from itertools import pairwise
from typing import Final

from slotyard.runner import values
from slotyard.runner.connectors.base import Records
from slotyard.runner.deployment import Split

_RANGE: Final = struct.Struct("<QQ")
_SPLITS_EACH: Final = 4


class IterableSource:
    def __init__(self, blob: str, firsts: list[int], offsets: list[int]) -> None:
        """For each chunk, and then for the end: its first record's number, and where it is in the blob."""
        self._blob = blob
        self._firsts = firsts
        self._offsets = offsets
        self._loaded: tuple[int, list[object]] = (-1, [])

    def __len__(self) -> int:
        return self._firsts[-1]

    def list_splits(self, width: int) -> list[Split]:
        total = self._firsts[-1]
        count = min(total, width * _SPLITS_EACH)
        cuts = [total * number // count for number in range(count + 1)] if count else []
        each = max(1, self._offsets[-1] // max(total, 1))
        return [Split((stop - start) * each, _RANGE.pack(start, stop)) for start, stop in pairwise(cuts)]

    def read(self, split: bytes) -> Iterator[Records]:
        return self.between(*_RANGE.unpack(split))

    def between(self, start: int, stop: int) -> Iterator[Records]:
        while start < stop:
            number = bisect_right(self._firsts, start) - 1
            first = self._firsts[number]
            yield Records("", self._chunk(number)[start - first : stop - first])
            start = self._firsts[number + 1]

    def _chunk(self, number: int) -> list[object]:
        if self._loaded[0] != number:
            with open(os.path.join(values.blob_directory, self._blob), "rb") as file:
                file.seek(self._offsets[number])
                self._loaded = number, pickle.load(file)
        return self._loaded[1]
