"""Whether the default policies also lead on generated workloads, with seeds that no calibration used.

The core is imported late, since every benchmark's process loads this module, and some weigh their memory.
"""

from functools import partial
from statistics import geometric_mean, mean
from typing import Final

from benchmarks.model import AtMost, Benchmark, Figures, Metric

LOG_SEEDS_FROM: Final = 100
"""The calibration's seeds are below it."""
CLUSTERS: Final = range(100, 140)
ORDERS: Final = ("best-fit", "fgd", "least-stranding")
LARGE_PODS: Final = ("never", "throughout", "late")


def measure_jobs(_contender: str) -> Figures:
    from benchmarks.generated.job_logs import SITES, job_log, waits_under
    from jobmanager.core.config import Backfill

    slowdowns, waits = [], []
    for seed, site in enumerate(SITES, LOG_SEEDS_FROM):
        easy, ours = (waits_under(each, job_log(site, seed)) for each in (Backfill.EASY, Backfill.PREDICTIVE))
        slowdowns.append(ours.mean_bounded_slowdown / easy.mean_bounded_slowdown)
        waits.append(ours.max_wait / easy.max_wait)
    return {
        "slowdown against easy, geometric mean": geometric_mean(slowdowns),
        "slowdown against easy, worst log": max(slowdowns),
        "longest wait against easy, geometric mean": geometric_mean(waits),
        "longest wait against easy, worst log": max(waits),
    }


def measure_pods(order: str, _contender: str) -> Figures:
    from benchmarks.generated.pod_mixes import LARGE_FROM, allocated_under
    from jobmanager.core.config import NodeOrder

    return {
        f"{order}, large pods {when}": mean(
            100 * allocated_under(NodeOrder(order), seed, LARGE_FROM[when]) for seed in CLUSTERS
        )
        for when in LARGE_PODS
    }


BENCHMARK: Final = Benchmark(
    name="generality",
    summary=f"generated job logs, and {len(CLUSTERS)} generated GPU clusters, under each policy",
    contenders=("slotyard",),
    measurements=(measure_jobs, *(partial(measure_pods, order) for order in ORDERS)),
    metrics=(
        Metric("slowdown against easy, geometric mean", "x", (AtMost(1),)),
        Metric("slowdown against easy, worst log", "x"),
        Metric("longest wait against easy, geometric mean", "x", (AtMost(2),)),
        Metric("longest wait against easy, worst log", "x"),
        *(Metric(f"{order}, large pods {when}", "%") for when in LARGE_PODS for order in ORDERS),
    ),
    repeated=False,
)
