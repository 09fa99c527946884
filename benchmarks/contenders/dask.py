"""Dask distributed with single-threaded worker processes and no dashboard."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import dask
from distributed import Client, LocalCluster

from benchmarks.contenders import SLOTS, Cluster, CountWords, timed
from benchmarks.workloads import check, run_true


class DaskCluster:
    # `pure=False` spares Dask the hashing of arguments, and stops it from reusing an earlier result.

    def __init__(self, client: Client) -> None:
        self._client = client

    def call(self, function: Callable[[int], int], argument: int) -> int:
        return self._client.submit(function, argument, pure=False).result()

    def call_each(self, function: Callable[[int], int], arguments: Iterable[int]) -> list[int]:
        # `map` still makes one task for each call, and Dask runs twice as fast as with a loop of `submit`.
        return self._client.gather(self._client.map(function, list(arguments), pure=False))

    def run_commands(self, count: int) -> int:
        return self.call_each(run_true, range(count)).count(0)


@contextmanager
def cluster() -> Iterator[Cluster]:
    with (
        # Queuing at the scheduler starves workers when tasks are this short.
        dask.config.set({"distributed.scheduler.worker-saturation": float("inf")}),
        LocalCluster(n_workers=SLOTS, threads_per_worker=1, dashboard_address=None) as local,
        Client(local) as client,
    ):
        yield DaskCluster(client)


quick_start = cluster


@contextmanager
def word_counter() -> Iterator[CountWords]:
    """A bag on its default scheduler, with `frequencies`, which combines within each partition."""
    # Only this benchmark pays for the import.
    from dask import bag, multiprocessing

    def count(path: Path) -> list[tuple[str, int]]:
        lines = bag.read_text(path, blocksize=path.stat().st_size // SLOTS)
        check(lines.npartitions, SLOTS)
        # By default, six tasks go to one worker together, which would leave the other idle.
        return lines.map(str.split).flatten().frequencies().compute(pool=pool, chunksize=1)

    with ProcessPoolExecutor(SLOTS, mp_context=multiprocessing.get_context()) as pool:
        yield timed(count)
