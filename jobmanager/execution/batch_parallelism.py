"""Chooses a vertex's parallelism from the bytes that its inputs produced, and what each subtask reads."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from jobmanager.execution.topology import Pattern

_MOST_READ: Final = 32768
"""Subpartitions that one subtask should read from one input, over all of its partitions."""


@dataclass(frozen=True, slots=True)
class Bounds:
    least: int
    most: int
    bytes_per_task: int

    def capped(self, vertex_most: int) -> "Bounds":
        """For a vertex with a maximum of its own."""
        return Bounds(min(self.least, vertex_most), min(self.most, vertex_most), self.bytes_per_task)


@dataclass(frozen=True, slots=True)
class InputBytes:
    pattern: Pattern
    partitions: int
    sizes: Sequence[int]
    """By subpartition, summed over the partitions."""


@dataclass(frozen=True, slots=True)
class Decision:
    parallelism: int
    cuts: list[int]
    """Of each all-to-all input, subtask j reads the subpartitions from `cuts[j]` up to `cuts[j + 1]`."""

    def subpartitions(self, index: int, pattern: Pattern, written: int, readers: int) -> range:
        """What subtask `index` reads of a partition with `written` subpartitions and so many readers."""
        match pattern:
            case Pattern.BROADCAST:
                return range(1)
            case Pattern.ALL_TO_ALL:
                return range(self.cuts[index], self.cuts[index + 1])
            case Pattern.POINTWISE:
                share = index % readers
                return range(share * written // readers, (share + 1) * written // readers)


def decide(inputs: Sequence[InputBytes], bounds: Bounds, fixed: int = 0) -> Decision:
    """`fixed` is a parallelism that was set in advance. All-to-all inputs have equally many subpartitions."""
    counted = [each for each in inputs if each.pattern is not Pattern.BROADCAST]
    shuffled = [each for each in counted if each.pattern is Pattern.ALL_TO_ALL]
    if not fixed and counted and len(shuffled) == len(counted) and (cuts := _by_size(shuffled, bounds)):
        return Decision(len(cuts) - 1, cuts)
    parallelism = fixed or _by_count(counted, bounds)
    return Decision(parallelism, even_cuts(len(shuffled[0].sizes) if shuffled else 0, parallelism))


def even_cuts(subpartitions: int, parallelism: int) -> list[int]:
    return [index * subpartitions // parallelism for index in range(parallelism + 1)]


def _by_count(inputs: Sequence[InputBytes], bounds: Bounds) -> int:
    total = sum(sum(each.sizes) for each in inputs)
    pieces = max((each.partitions * len(each.sizes) for each in inputs), default=0)
    wanted = max(-(-total // bounds.bytes_per_task), -(-pieces // _MOST_READ))
    return min(max(wanted, bounds.least), bounds.most)


def _by_size(inputs: Sequence[InputBytes], bounds: Bounds) -> list[int] | None:
    """None if no limit on a subtask's bytes gives a parallelism within the bounds."""
    sizes = [sum(column) for column in zip(*(each.sizes for each in inputs), strict=True)]
    longest = _MOST_READ // max(each.partitions for each in inputs)

    def count(limit: int) -> int:
        return len(_pack(sizes, limit, longest)) - 1

    def first_limit(low: int, high: int, most: int) -> int:
        """The smallest that makes at most `most` ranges, or else one past `high`."""
        # The count never rises with the limit.
        return low + bisect_left(range(low, high + 1), True, key=lambda limit: count(limit) <= most)

    limit, smallest = bounds.bytes_per_task, min(sizes)
    if count(limit) > bounds.most:
        limit = first_limit(limit, sum(sizes), bounds.most)
    elif count(limit) < bounds.least:
        largest = first_limit(smallest, limit, bounds.least - 1) - 1
        if largest < smallest:
            return None
        # The smallest limit with the same count evens the ranges out.
        limit = first_limit(smallest, largest, count(largest))
    cuts = _pack(sizes, limit, longest)
    return cuts if bounds.least <= len(cuts) - 1 <= bounds.most else None


def _pack(sizes: Sequence[int], limit: int, longest: int) -> list[int]:
    """Cuts before each size that would take its range past `limit` bytes or `longest` entries."""
    cuts, held = [0], 0
    for index, size in enumerate(sizes):
        if index and (held + size > limit or index - cuts[-1] >= longest):
            cuts.append(index)
            held = 0
        held += size
    return [*cuts, len(sizes)]
