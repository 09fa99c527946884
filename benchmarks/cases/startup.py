"""Time from launching an interpreter to its first result, with no cluster running."""

import subprocess
import sys
import tempfile
import time
from typing import Final

from benchmarks.model import AtMost, Benchmark, Figures, Metric


def measure(contender: str) -> Figures:
    with tempfile.NamedTemporaryFile("r") as stamp:
        # On Linux, every process reads the same monotonic clock.
        launched = time.monotonic()
        subprocess.run([sys.executable, "-m", "benchmarks.first_result", contender, stamp.name], check=True)
        return {"first result": float(stamp.read()) - launched}


BENCHMARK: Final = Benchmark(
    name="startup",
    summary="fresh interpreter to first result with no cluster, imports included",
    contenders=("slotyard", "pool", "ray", "dask"),
    measurements=(measure,),
    metrics=(Metric("first result", "s", (AtMost(1, ("dask",)),)),),
    # The first start after an install also compiles bytecode and fills the page cache.
    rehearsals=1,
)
