"""The benchmarks, one module each, in the order that they run."""

from collections.abc import Mapping
from typing import Final

from benchmarks.cases import (
    bind,
    calls,
    cli,
    commands,
    core,
    dashboard,
    failover,
    fleet,
    generality,
    graph,
    idle,
    latency,
    replay,
    resize,
    scale,
    startup,
    stream,
    words,
)
from benchmarks.model import Benchmark

BENCHMARKS: Final[Mapping[str, Benchmark]] = {
    case.BENCHMARK.name: case.BENCHMARK
    for case in (
        calls,
        latency,
        commands,
        startup,
        cli,
        resize,
        idle,
        scale,
        fleet,
        dashboard,
        failover,
        core,
        generality,
        replay,
        graph,
        words,
        stream,
        bind,
    )
}
