"""A hash join that divides its inputs until the smaller fits in memory, or is all one key."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Final, NamedTuple

from slotyard.runner.operators.base import Pairs, Place
from slotyard.runner.operators.spill import FAN_OUT, MAX_DEPTH, Buckets, SpillFile
from slotyard.runner.operators.tables import ENTRY_BYTES
from slotyard.runner.operators.transforms import Expanding
from slotyard.runner.operators.weights import estimate

_Block = dict[object, list[object]]

_GROUP_BYTES: Final = 2 * ENTRY_BYTES + 96
"""For each key of a block: its entry, its list, and its place among those that have matched."""


class _Side(NamedTuple):
    file: SpillFile
    is_left: bool
    outer: bool
    """Its records are kept when they have no match."""


class Join(Expanding):
    """Frames go to disk unopened, so the inputs may arrive in any order, and the smaller is known."""

    def __init__(self, how: str, left_edges: Collection[int], place: Place) -> None:
        super().__init__(place)
        self._left_edges = left_edges
        self._left = _Side(SpillFile(place.spill), True, how in ("left", "outer"))
        self._right = _Side(SpillFile(place.spill), False, how in ("right", "outer"))

    def receive(self, edge: int, frame: bytes) -> None:
        with self.blame():
            (self._left if edge in self._left_edges else self._right).file.append(frame)

    def finish(self) -> None:
        self.emit_all(self._join(self._left, self._right, 0, divisible=True))

    def _join(self, one: _Side, other: _Side, depth: int, divisible: bool) -> Iterator[object]:
        small, large = (other, one) if other.file.size <= one.file.size else (one, other)
        earlier: set[object] = set()
        for block, is_last in self._blocks(small.file):
            if divisible and not is_last:
                block.clear()
                yield from self._divide(small, large, depth)
                break
            yield from _probe(block, small, large, earlier if is_last else None)
            if not is_last:
                earlier.update(block)
            block.clear()
        small.file.remove()
        large.file.remove()

    def _divide(self, small: _Side, large: _Side, depth: int) -> Iterator[object]:
        ones, others = Buckets(self.place.spill, depth), Buckets(self.place.spill, depth)
        for side, buckets in ((small, ones), (large, others)):
            for pairs in side.file:
                buckets.add(pairs)
            buckets.close()
            side.file.remove()
        for number in range(FAN_OUT):
            yield from self._join(
                small._replace(file=ones.files[number]),
                large._replace(file=others.files[number]),
                depth + 1,
                depth < MAX_DEPTH and (ones.is_divisible(number) or others.is_divisible(number)),
            )

    def _blocks(self, file: SpillFile) -> Iterator[tuple[_Block, bool]]:
        """As much as fits in memory at a time, and whether that is the last of it."""
        block: _Block = defaultdict(list)
        size = 0
        for pairs in file:
            if size > self.place.budget:
                yield block, False
                block, size = defaultdict(list), 0
            size += _group(block, pairs)
        yield block, True


def _group(block: _Block, pairs: Pairs) -> int:
    """Returns the bytes that they add."""
    before = len(block)
    for key, record in zip(*pairs, strict=True):
        block[key].append(record)
    each_key = estimate(pairs.keys) // len(pairs.keys) + _GROUP_BYTES
    return estimate(pairs.values) + (len(block) - before) * each_key


def _probe(block: _Block, small: _Side, large: _Side, earlier: set[object] | None) -> Iterator[object]:
    """`earlier` has the keys of the blocks before. It is None if more follow, which may yet hold a match."""
    matched: set[object] = set()
    swap, keep = small.is_left, large.outer and earlier is not None
    for pairs in large.file if block or keep else ():
        if small.outer:
            matched.update(filter(block.__contains__, pairs.keys))
        for key, record in zip(*pairs, strict=True):
            if key in block:
                for match in block[key]:
                    yield key, (match, record) if swap else (record, match)
            elif keep and key not in (earlier or ()):
                yield key, (None, record) if swap else (record, None)
    for key, records in block.items() if small.outer else ():
        for record in () if key in matched else records:
            yield key, (record, None) if swap else (None, record)
