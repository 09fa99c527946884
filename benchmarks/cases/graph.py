"""What the JobManager spends on two wide vertices joined all-to-all, and how that grows with their width."""

from functools import partial
from pathlib import Path
from statistics import median
from typing import Final

from benchmarks.model import MIB, AtMost, Benchmark, Figures, Metric

NARROW: Final = 1_000
WIDE: Final = 10_000
EXCHANGES: Final = ("blocking", "pipelined")
ROUNDS: Final = 7
# The aims are Flink's published figures, in ms.
AIMS: Final = {"build": (AtMost(627),), "regions": (AtMost(120),), "failover": (AtMost(170),), "finish": ()}
# Linear is 10 and quadratic 100. The margin is for the processor's caches and the garbage collector.
LINEAR: Final = (AtMost(15),)


def time_name(exchange: str, step: str, width: int) -> str:
    return f"{exchange}, {step} at {width:,}"


def growth_name(exchange: str, step: str) -> str:
    return f"{exchange}, {step}, {WIDE:,} over {NARROW:,}"


def memory_name(exchange: str) -> str:
    return f"{exchange}, peak RSS of the process"


def peak_rss() -> int:
    """Unlike getrusage, this leaves out what the process held before its exec."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def measure(exchange: str, _contender: str) -> Figures:
    # Every measuring process imports this module, and a peer's must not pay for Slotyard's imports.
    from benchmarks.wide_graph import seconds_by_step

    rounds = [{width: seconds_by_step(width, exchange) for width in (NARROW, WIDE)} for _ in range(ROUNDS)]
    figures = {memory_name(exchange): peak_rss() / MIB}
    for step in AIMS:
        for width in (NARROW, WIDE):
            figures[time_name(exchange, step, width)] = 1000 * median(each[width][step] for each in rounds)
        figures[growth_name(exchange, step)] = median(
            each[WIDE][step] / each[NARROW][step] for each in rounds
        )
    return figures


def metrics(exchange: str) -> list[Metric]:
    found = []
    for step, aims in AIMS.items():
        found += [
            Metric(time_name(exchange, step, NARROW), "ms"),
            Metric(time_name(exchange, step, WIDE), "ms", aims),
            Metric(growth_name(exchange, step), "x", LINEAR),
        ]
    return [*found, Metric(memory_name(exchange), "MiB", (AtMost(100),))]


BENCHMARK: Final = Benchmark(
    name="graph",
    summary=f"two vertices of {NARROW:,} and of {WIDE:,} subtasks joined all-to-all, median of {ROUNDS}",
    contenders=("slotyard",),
    measurements=tuple(partial(measure, exchange) for exchange in EXCHANGES),
    metrics=tuple(metric for exchange in EXCHANGES for metric in metrics(exchange)),
    repeated=False,
)
