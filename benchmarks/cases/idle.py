"""Memory and CPU of a whole process tree, client included, once its work is done."""

import time
from contextlib import suppress
from typing import Final

import psutil

from benchmarks import contenders
from benchmarks.model import MIB, AtMost, Benchmark, Figures, Metric
from benchmarks.warming import warm_up

SETTLE_SECONDS: Final = 3
# The kernel reports CPU time in ticks of 10 ms, so this resolves 0.1% of a core in each process.
WINDOW_SECONDS: Final = 10


def process_tree() -> list[psutil.Process]:
    client = psutil.Process()
    return [client, *client.children(recursive=True)]


def cpu_seconds(tree: list[psutil.Process]) -> float:
    """A process that has ended still counts, as time of its parent's children."""
    total = 0.0
    for process in tree:
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def pss_bytes(tree: list[psutil.Process]) -> int:
    total = 0
    for process in tree:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total


def measure(contender: str) -> Figures:
    with contenders.load(contender).cluster() as cluster:
        warm_up(cluster)
        time.sleep(SETTLE_SECONDS)
        before, started = cpu_seconds(process_tree()), time.perf_counter()
        time.sleep(WINDOW_SECONDS)
        tree = process_tree()
        used, elapsed = cpu_seconds(tree) - before, time.perf_counter() - started
        return {"PSS": pss_bytes(tree) / MIB, "CPU": 100 * used / elapsed, "processes": len(tree)}


BENCHMARK: Final = Benchmark(
    name="idle",
    summary=f"cluster and client over {WINDOW_SECONDS} s, from {SETTLE_SECONDS} s after the last call",
    contenders=("slotyard", "ray", "dask"),
    measurements=(measure,),
    metrics=(
        Metric("PSS", "MiB", (AtMost(1, ("dask",)),)),
        Metric("CPU", "% of a core", (AtMost(1),)),
        Metric("processes", "count"),
    ),
    repeated=False,
)
