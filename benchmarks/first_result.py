"""The script that `startup` times: get slots, make one call and write down when its result came."""

import sys
import time

from benchmarks import contenders
from benchmarks.workloads import check, echo


def main(contender: str, stamp_path: str) -> None:
    with contenders.load(contender).quick_start() as cluster:
        result = cluster.call(echo, 1)
        arrived = time.monotonic()
    check(result, 1)
    with open(stamp_path, "w") as stamp:
        stamp.write(repr(arrived))


if __name__ == "__main__":
    main(*sys.argv[1:])
