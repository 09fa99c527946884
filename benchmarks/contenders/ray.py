"""Ray Core on one node, with no dashboard."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache

import ray

from benchmarks.contenders import SLOTS, Cluster
from benchmarks.workloads import run_true


class RayCluster:
    def __init__(self) -> None:
        # Ray's docs warn against defining the same remote function again for each call.
        self._remote = cache(ray.remote)

    def call(self, function: Callable[[int], int], argument: int) -> int:
        return ray.get(self._remote(function).remote(argument))

    def call_each(self, function: Callable[[int], int], arguments: Iterable[int]) -> list[int]:
        remote = self._remote(function)
        return ray.get([remote.remote(argument) for argument in arguments])

    def run_commands(self, count: int) -> int:
        return self.call_each(run_true, range(count)).count(0)


@contextmanager
def cluster() -> Iterator[Cluster]:
    ray.init(address="local", num_cpus=SLOTS, include_dashboard=False)
    try:
        yield RayCluster()
    finally:
        ray.shutdown()


quick_start = cluster
