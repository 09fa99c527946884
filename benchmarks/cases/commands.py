"""Throughput of short commands, with one task for each command."""

import time
from typing import Final

from benchmarks import contenders
from benchmarks.model import AtLeast, Benchmark, Figures, Metric
from benchmarks.workloads import TRUE, check

COMMANDS: Final = 3_000
WARM_UP_COMMANDS: Final = 200


def seconds_per_command(contender: str, count: int) -> float:
    with contenders.load(contender).cluster() as cluster:
        # Warming up with calls would leave an Executor holding the slots that the commands need.
        check(cluster.run_commands(WARM_UP_COMMANDS), WARM_UP_COMMANDS)
        started = time.perf_counter()
        succeeded = cluster.run_commands(count)
        elapsed = time.perf_counter() - started
    check(succeeded, count)
    return elapsed / count


def measure(contender: str) -> Figures:
    return {"throughput": 1 / seconds_per_command(contender, COMMANDS)}


BENCHMARK: Final = Benchmark(
    name="commands",
    summary=f"{COMMANDS:,} runs of {TRUE}, which Slotyard takes as one array",
    contenders=("slotyard", "pool", "ray", "dask"),
    measurements=(measure,),
    metrics=(Metric("throughput", "tasks/s", (AtLeast(3, ("ray", "dask")),)),),
)
