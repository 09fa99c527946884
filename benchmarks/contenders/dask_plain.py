"""A Dask bag with every setting at its default but the size of a block and the number of processes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dask import bag

from benchmarks.contenders import SLOTS, CountWords, timed


@contextmanager
def word_counter() -> Iterator[CountWords]:
    def count(path: Path) -> list[tuple[str, int]]:
        lines = bag.read_text(path, blocksize="4MB")
        return lines.map(str.split).flatten().frequencies().compute(num_workers=SLOTS)

    yield timed(count)
