"""How Slotyard's speed and memory hold up as jobs grow."""

import os
import statistics
import time
from typing import Final

import psutil

from benchmarks import contenders
from benchmarks.cases.commands import seconds_per_command
from benchmarks.model import MIB, AtMost, Benchmark, Figures, Metric
from benchmarks.workloads import TRUE, WrongResult, check, echo

HUGE_ARRAY: Final = 1_000_000
STATUS_POLLS: Final = 100
STATUS_INTERVAL_SECONDS: Final = 0.05
SMALL_ARRAY: Final = 10_000
LARGE_ARRAY: Final = 100_000
CALLS_PER_ROUND: Final = 20_000
CALL_COUNTS: Final = range(CALLS_PER_ROUND, 200_001, CALLS_PER_ROUND)
SETTLE_SECONDS: Final = 0.5
LARGE_RESULTS: Final = (200 * MIB, *[MIB // 2] * 400)
DAEMONS: Final = ("jobmanager", "taskmanager")

ACCEPT: Final = f"accept {HUGE_ARRAY:,} tasks"
SECOND_JOB: Final = "second job of 1 or 2 CPUs, slowest"
BESIDE_LARGE: Final = "status beside large results, slowest"


def per_task_name(count: int) -> str:
    return f"time per task at {count:,}"


def rss_name(daemon: str, calls: int) -> str:
    return f"{daemon} RSS at {calls:,} calls"


def measure_huge_array(_contender: str) -> Figures:
    # Every measuring process imports this module, and a peer's must not pay for Slotyard's imports.
    from benchmarks.contenders.slotyard import local_client
    from slotyard import Command

    polls, second_jobs = [], []
    with local_client() as client:
        started = time.perf_counter()
        job = client.submit(Command([TRUE], array=range(HUGE_ARRAY)))
        accepted = time.perf_counter() - started
        for _ in range(STATUS_POLLS):
            time.sleep(STATUS_INTERVAL_SECONDS)
            started = time.perf_counter()
            tasks = job.status().tasks
            polls.append((time.perf_counter() - started) * 1000)
        for cpus in (1, 2) * 3:
            started = time.perf_counter()
            client.submit(Command([TRUE], cpus=cpus)).wait()
            second_jobs.append(time.perf_counter() - started)
            time.sleep(SETTLE_SECONDS)
        job.cancel()
    check(sum(tasks.values()), HUGE_ARRAY)
    if not 0 < tasks.get("FINISHED", 0) < HUGE_ARRAY:
        raise WrongResult(f"the array was not running while its status was timed: {tasks}")
    return {
        ACCEPT: accepted,
        "status, median": statistics.median(polls),
        "status, slowest": max(polls),
        SECOND_JOB: max(second_jobs),
    }


def measure_status_beside_large_results(_contender: str) -> Figures:
    from benchmarks.contenders.slotyard import local_client
    from slotyard import Executor

    polls = []
    with local_client() as client, Executor(client=client) as pool:
        futures = [pool.submit(os.urandom, size) for size in LARGE_RESULTS]
        while not all(future.done() for future in futures):
            started = time.perf_counter()
            pool.job.status()
            polls.append((time.perf_counter() - started) * 1000)
            time.sleep(STATUS_INTERVAL_SECONDS)
    check([len(future.result()) for future in futures], list(LARGE_RESULTS))
    return {BESIDE_LARGE: max(polls)}


def measure_time_per_task(contender: str) -> Figures:
    small = seconds_per_command(contender, SMALL_ARRAY)
    large = seconds_per_command(contender, LARGE_ARRAY)
    return {
        per_task_name(SMALL_ARRAY): small * 1000,
        per_task_name(LARGE_ARRAY): large * 1000,
        "time per task, growth": 100 * (large / small - 1),
    }


def find_daemon(name: str) -> psutil.Process:
    matches = [child for child in psutil.Process().children() if name in child.cmdline()]
    if len(matches) != 1:
        raise LookupError(f"expected one child process with the argument {name!r}, found {len(matches)}")
    return matches[0]


def measure_daemon_memory(contender: str) -> Figures:
    figures = {}
    with contenders.load(contender).cluster() as cluster:
        daemons = {name: find_daemon(name) for name in DAEMONS}
        for calls in CALL_COUNTS:
            check(cluster.call_each(echo, range(CALLS_PER_ROUND)), list(range(CALLS_PER_ROUND)))
            for name, process in daemons.items():
                figures[rss_name(name, calls)] = process.memory_info().rss / MIB
    for name in DAEMONS:
        series = [figures[rss_name(name, calls)] for calls in CALL_COUNTS]
        figures[f"{name} RSS, peak over first"] = 100 * (max(series) / series[0] - 1)
    return figures


def memory_metrics(daemon: str) -> list[Metric]:
    return [
        *(Metric(rss_name(daemon, calls), "MiB") for calls in CALL_COUNTS),
        Metric(f"{daemon} RSS, peak over first", "%", (AtMost(10),)),
    ]


BENCHMARK: Final = Benchmark(
    name="scale",
    summary=f"huge arrays of {TRUE}, and daemon memory over {CALL_COUNTS[-1]:,} calls",
    contenders=("slotyard",),
    measurements=(
        measure_huge_array,
        measure_status_beside_large_results,
        measure_time_per_task,
        measure_daemon_memory,
    ),
    metrics=(
        Metric(ACCEPT, "s", (AtMost(1),)),
        Metric("status, median", "ms", (AtMost(50),)),
        Metric("status, slowest", "ms", (AtMost(500),)),
        Metric(SECOND_JOB, "s", (AtMost(1),)),
        Metric(BESIDE_LARGE, "ms", (AtMost(1000),)),
        Metric(per_task_name(SMALL_ARRAY), "ms"),
        Metric(per_task_name(LARGE_ARRAY), "ms"),
        Metric("time per task, growth", "%", (AtMost(25),)),
        *(metric for daemon in DAEMONS for metric in memory_metrics(daemon)),
    ),
    repeated=False,
)
