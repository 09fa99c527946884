"""The standard library's ProcessPoolExecutor, with its default start method."""

from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

from benchmarks.contenders import SLOTS, Cluster
from benchmarks.contenders.executor import ExecutorCluster


@contextmanager
def cluster() -> Iterator[Cluster]:
    with ProcessPoolExecutor(max_workers=SLOTS) as executor:
        yield ExecutorCluster(executor)


quick_start = cluster
