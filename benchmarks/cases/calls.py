"""Throughput of no-op calls on warm workers, with one task for each call."""

import time
from typing import Final

from benchmarks import contenders
from benchmarks.model import AtLeast, Benchmark, Figures, Metric
from benchmarks.warming import warm_up
from benchmarks.workloads import check, echo

CALLS: Final = 20_000


def measure(contender: str) -> Figures:
    with contenders.load(contender).cluster() as cluster:
        warm_up(cluster)
        started = time.perf_counter()
        results = cluster.call_each(echo, range(CALLS))
        elapsed = time.perf_counter() - started
    check(results, list(range(CALLS)))
    return {"throughput": CALLS / elapsed}


BENCHMARK: Final = Benchmark(
    name="calls",
    summary=f"{CALLS:,} no-op calls, one task for each",
    contenders=("slotyard", "pool", "ray", "dask"),
    measurements=(measure,),
    metrics=(Metric("throughput", "calls/s", (AtLeast(3, ("pool",)), AtLeast(20, ("ray", "dask")))),),
)
