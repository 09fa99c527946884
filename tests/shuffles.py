"""A small dataflow whose records must cross between two nodes."""

import os
import tempfile
import time
from collections import Counter
from pathlib import Path

from slotyard import Flow

NUMBERS = range(2000)
COUNTS = dict(Counter(number % 7 for number in NUMBERS))


def crossing(directory, **options):
    """Counts remainders. No first task goes on before one has started on another node."""
    arrivals = Path(tempfile.mkdtemp(dir=directory))

    def meet(numbers):
        (arrivals / os.environ["SLOTYARD_NODE"]).touch()
        while len(os.listdir(arrivals)) < 2:
            time.sleep(0.02)
        return numbers

    flow = Flow("crossing", parallelism=2, **options)
    return flow.from_iterable(NUMBERS).map_batches(meet).key_by(lambda number: number % 7).count()


def assert_shuffles(cluster, directory):
    """Needs two nodes of one slot each."""
    client = cluster.client()
    for strategy in ("pipelined-region", "eager"):
        assert dict(crossing(directory, strategy=strategy).collect(client)) == COUNTS
