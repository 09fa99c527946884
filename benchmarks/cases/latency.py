"""Median round trip of one no-op call at a time on warm workers."""

import statistics
import time
from typing import Final

from benchmarks import contenders
from benchmarks.model import AtMost, Benchmark, Figures, Metric
from benchmarks.warming import warm_up
from benchmarks.workloads import check, echo

ROUND_TRIPS: Final = 200


def measure(contender: str) -> Figures:
    seconds = []
    with contenders.load(contender).cluster() as cluster:
        warm_up(cluster)
        for index in range(ROUND_TRIPS):
            started = time.perf_counter()
            result = cluster.call(echo, index)
            seconds.append(time.perf_counter() - started)
            check(result, index)
    return {"round trip": statistics.median(seconds) * 1000}


BENCHMARK: Final = Benchmark(
    name="latency",
    summary=f"median of {ROUND_TRIPS} no-op calls, each awaited before the next",
    contenders=("slotyard", "pool", "ray", "dask"),
    measurements=(measure,),
    metrics=(Metric("round trip", "ms", (AtMost(0.5, ("ray",)),)),),
)
