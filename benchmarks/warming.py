"""Brings every worker of a cluster up before the clock starts."""

import time
from typing import Final

from benchmarks.contenders import SLOTS, Cluster
from benchmarks.workloads import WrongResult, echo, worker_pid

PATIENCE_SECONDS: Final = 30


def warm_up(cluster: Cluster) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while len(set(cluster.call_each(worker_pid, range(10 * SLOTS)))) < SLOTS:
        if time.monotonic() > deadline:
            raise WrongResult(f"calls did not spread over {SLOTS} workers within {PATIENCE_SECONDS} s")
    cluster.call_each(echo, range(200))
