"""Running word counts: throughput with checkpoints, what those cost, latency, and the pause of a rescale."""

import os
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Final

from benchmarks import contenders, corpus
from benchmarks.cases.words import WARM_UP_SIZE, check_counts, checked_seconds
from benchmarks.contenders import SLOTS
from benchmarks.corpus import MB
from benchmarks.model import AtLeast, AtMost, Benchmark, Figures, Metric
from benchmarks.warming import PATIENCE_SECONDS
from benchmarks.workloads import check

if TYPE_CHECKING:
    from slotyard import Client, Job

SIZE: Final = 30 * MB
PYFLINK_SIZE: Final = 1 * MB
PACED_SECONDS: Final = 7
LEAD_SECONDS: Final = 1.5
"""The timetable begins this long after the submission, when the job should be running."""
SETTLING_SECONDS: Final = 1
COST: Final = "cost of checkpoints"
MEDIAN: Final = "latency at half load, median"
P99: Final = "latency at half load, p99"
PAUSE: Final = "pause of a rescale"


def measure(contender: str) -> Figures:
    path = corpus.text(PYFLINK_SIZE if contender == "pyflink" else SIZE)
    if contender == "slotyard":
        return measure_slotyard(path)
    with contenders.load(contender).running_counter() as count:
        seconds = checked_seconds(count, path, corpus.count_words(path))
    return {"throughput": path.stat().st_size / MB / seconds}


def measure_slotyard(path: Path) -> Figures:
    from benchmarks.contenders.slotyard import local_client

    with local_client() as client:
        seconds_at_full_speed(client, corpus.text(WARM_UP_SIZE), [1])
        # In this order, drift in the machine's speed touches both alike.
        runs = seconds_at_full_speed(client, path, [0, 1, 1, 0])
        bare, checkpointed = runs[::3], runs[1:3]
        seconds = statistics.mean(checkpointed)
        half = paced(client, path, 2 * seconds, lambda _: None, rescales=0)
        # One slot has to keep up, and to catch up.
        quarter = paced(client, path, 4 * seconds, shrink_and_grow, rescales=2)
    latencies = [(came - due) * 1000 for due, came in half]
    return {
        "throughput": path.stat().st_size / MB / seconds,
        # One disturbed run would otherwise swamp the difference.
        COST: 100 * (1 - min(bare) / min(checkpointed)),
        MEDIAN: statistics.median(latencies),
        P99: statistics.quantiles(latencies, n=100)[-1],
        PAUSE: max(later - earlier for earlier, later in pairwise(sorted(came for _, came in quarter))),
    }


def seconds_at_full_speed(client: "Client", path: Path, intervals: Sequence[float]) -> list[float]:
    from benchmarks import streams

    expected, seconds = corpus.count_words(path), []
    with corpus.divided(path, SLOTS) as directory:
        os.sync()  # Otherwise the first checkpoint's own sync may have to write this text out.
        for interval in intervals:
            outcome = streams.run(client, lambda flow: flow.read_text(directory), interval)
            check_counts(outcome.counts, expected)
            seconds.append(outcome.seconds)
    return seconds


def paced(
    client: "Client", path: Path, whole_seconds: float, meanwhile: Callable[["Job"], None], rescales: int
) -> list[tuple[float, float]]:
    """When each marker was due and when it came, at a pace that reads all the text in `whole_seconds`."""
    from benchmarks import streams

    lines = path.read_text().splitlines()
    available = len(lines) // (SLOTS * streams.GROUP)
    period = whole_seconds / available
    groups = min(available, int(PACED_SECONDS / period))
    expected = Counter(
        word for line in islice(lines, groups * SLOTS * streams.GROUP) for word in line.split()
    )
    with corpus.divided(path, SLOTS) as directory:
        source = streams.Paced(directory, time.monotonic() + LEAD_SECONDS, period, groups)
        outcome = streams.run(client, lambda flow: flow.source(source), meanwhile=meanwhile)
    check_counts(outcome.counts, expected)
    check(len(outcome.arrivals), groups * SLOTS)
    check(outcome.status.stream and outcome.status.stream.rescales, rescales)
    settled = (each for each in outcome.arrivals if each[0] * period >= SETTLING_SECONDS)
    return [(source.due(group), came) for group, came in settled]


def shrink_and_grow(job: "Job") -> None:
    for pause, parallelism in ((LEAD_SECONDS + SETTLING_SECONDS + 1, 1), (1, SLOTS)):
        time.sleep(pause)
        job.resize(parallelism=parallelism, wait=True, timeout=PATIENCE_SECONDS)


BENCHMARK: Final = Benchmark(
    name="stream",
    summary=f"running word counts over {SIZE // MB} MB with a checkpoint each second; latency; rescaling",
    contenders=("slotyard", "bytewax", "pyflink"),
    measurements=(measure,),
    metrics=(
        Metric("throughput", "MB/s", (AtLeast(2, ("bytewax",)), AtLeast(20, ("pyflink",)))),
        Metric(COST, "%", (AtMost(20),)),
        Metric(MEDIAN, "ms"),
        Metric(P99, "ms", (AtMost(50),)),
        Metric(PAUSE, "s", (AtMost(2),)),
    ),
)
