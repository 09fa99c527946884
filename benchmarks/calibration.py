"""Chooses the two constants of `predictive`, on other logs than the one that it is measured on.

The rule: the least mean bounded slowdown against EASY's, as a geometric mean over the logs, among the values
with which no log's longest wait is twice EASY's.
"""

import argparse
from collections.abc import Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from statistics import geometric_mean
from typing import Final
from unittest.mock import patch

from benchmarks.generated.job_logs import SITES, job_log, waits_under
from jobmanager.core import prediction
from jobmanager.core.config import Backfill
from jobmanager.simulation.measures import Measures
from jobmanager.simulation.swf import read_swf

LONGEST: Final = (4, 8, 16, 32, 64, 128)
HALF: Final = (1, 4, 16)


def replay(backfill: Backfill, log: int | Path) -> Measures:
    return waits_under(backfill, read_swf(log) if isinstance(log, Path) else job_log(SITES[log], log))


def replay_with(longest: int, half: int, log: int | Path) -> Measures:
    with patch.multiple(prediction, LONGEST_HANDICAP=longest, HALF_HANDICAP=half):
        return replay(Backfill.PREDICTIVE, log)


def choose(pool: Executor, files: Sequence[Path]) -> str:
    logs = [*files, *range(len(SITES))]
    easy = pool.map(partial(replay, Backfill.EASY), logs)
    tried = {each: pool.map(partial(replay_with, *each), logs) for each in product(LONGEST, HALF)}
    baselines, allowed = list(easy), {}
    print("longest  half  slowdown  longest wait  slowdown by log (all against EASY's)")
    for (longest, half), results in tried.items():
        pairs = list(zip(results, baselines, strict=True))
        slowdowns = [ours.mean_bounded_slowdown / theirs.mean_bounded_slowdown for ours, theirs in pairs]
        slowdown = geometric_mean(slowdowns)
        wait = max(ours.max_wait / max(theirs.max_wait, 1) for ours, theirs in pairs)
        by_log = " ".join(f"{each:.2f}" for each in slowdowns)
        print(f"{longest:7} {half:5} {slowdown:9.3f} {wait:13.2f}  {by_log}", flush=True)
        if wait < 2:
            allowed[longest, half] = slowdown
    if not allowed:
        return "with every value, some log's longest wait is twice EASY's"
    return "LONGEST_HANDICAP = {}, HALF_HANDICAP = {}".format(*min(allowed, key=allowed.__getitem__))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calibration", description=__doc__)
    parser.add_argument("swf", nargs="*", type=Path, help="real logs to use beside the generated ones")
    with ProcessPoolExecutor() as pool:
        print("chosen:", choose(pool, parser.parse_args().swf))


if __name__ == "__main__":
    main()
