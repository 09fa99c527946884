"""Drives any `concurrent.futures.Executor` as a cluster."""

from collections.abc import Callable, Iterable
from concurrent.futures import Executor

from benchmarks.workloads import run_true


class ExecutorCluster:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor

    def call(self, function: Callable[[int], int], argument: int) -> int:
        return self._executor.submit(function, argument).result()

    def call_each(self, function: Callable[[int], int], arguments: Iterable[int]) -> list[int]:
        futures = [self._executor.submit(function, argument) for argument in arguments]
        return [future.result() for future in futures]

    def run_commands(self, count: int) -> int:
        return self.call_each(run_true, range(count)).count(0)
