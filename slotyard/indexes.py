"""The indexes of an array, kept as ranges so that a million cost no more than ten."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate
from math import gcd
from typing import Final

from slotyard import limits
from slotyard.errors import InvalidRequest

_PART: Final = re.compile(r"([0-9]{1,20})(?:\s*-\s*([0-9]{1,20})(?:\s*:\s*([0-9]{1,20}))?)?")


class Indexes:
    """Distinct indexes in a fixed order. A task's position in that order is its subtask number."""

    def __init__(self, ranges: Iterable[range]) -> None:
        self.ranges = tuple(part for part in ranges if part)
        for part in self.ranges:
            if part.step < 0 or part[0] < 0 or part[-1] > limits.INDEX:
                raise InvalidRequest(f"array indexes must rise, and lie between 0 and {limits.INDEX}")
        self._starts = [0, *accumulate(map(len, self.ranges))]
        if not self.ranges:
            raise InvalidRequest("the array is empty")
        if self._starts[-1] > limits.TASKS_PER_JOB:
            raise InvalidRequest(
                f"the array has {self._starts[-1]:,} tasks, and the limit on tasks in one job is "
                f"{limits.TASKS_PER_JOB:,}"
            )
        if len(self.ranges) > limits.INDEX_RANGES:
            raise InvalidRequest(f"the array passes the limit of {limits.INDEX_RANGES:,} separate ranges")
        _refuse_repeats(self.ranges)

    @classmethod
    def of(cls, indexes: Iterable[int]) -> Indexes:
        """Folds consecutive indexes into ranges."""
        if isinstance(indexes, range):
            return cls([indexes if indexes.step > 0 else indexes[::-1]])
        ranges: list[range] = []
        for index in indexes:
            if ranges and ranges[-1].stop == index:
                ranges[-1] = range(ranges[-1].start, index + 1)
            else:
                ranges.append(range(index, index + 1))
        return cls(ranges)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, subtask: int) -> int:
        part = bisect_right(self._starts, subtask) - 1
        return self.ranges[part][subtask - self._starts[part]]

    def subtask_of(self, index: int) -> int | None:
        for start, part in zip(self._starts, self.ranges, strict=False):
            if index in part:
                return start + part.index(index)
        return None


def parse_array(text: str) -> tuple[Indexes, int]:
    """The indexes and the throttle (0 for none) of text such as "1-100:2,500%10"."""
    body, percent, throttle = text.strip().partition("%")
    if percent and not re.fullmatch(r"0*[1-9][0-9]{0,8}", throttle.strip()):
        raise InvalidRequest(f"array: the throttle in {text!r} must be a number from 1, as in 1-100%10")
    ranges = []
    for part in body.split(","):
        match = _PART.fullmatch(part.strip())
        if match is None:
            raise InvalidRequest(f"array: {text!r} is not like 1-100, 0-99:2, 1,5,9 or 1-100%10")
        first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
        if last < first or step < 1:
            raise InvalidRequest(f"array: {part.strip()!r} must count upwards, in steps of 1 or more")
        ranges.append(range(first, last + 1, step))
    return Indexes(ranges), int(throttle or 0)


def _refuse_repeats(ranges: tuple[range, ...]) -> None:
    reaching: list[range] = []
    for part in sorted(ranges, key=lambda part: part.start):
        reaching = [earlier for earlier in reaching if earlier[-1] >= part.start]
        if len(reaching) >= 64:
            raise InvalidRequest("the array passes the limit of 64 interleaved ranges")
        for earlier in reaching:
            if (index := _first_common(earlier, part)) is not None:
                raise InvalidRequest(f"the array has index {index} twice")
        reaching.append(part)


def _first_common(earlier: range, later: range) -> int | None:
    divisor, gap = gcd(earlier.step, later.step), earlier.start - later.start
    if gap % divisor:
        return None
    period = earlier.step // divisor
    index = later.start + (gap // divisor * pow(later.step // divisor, -1, period)) % period * later.step
    return index if index in earlier and index in later else None
