"""One process of a Bytewax cluster that counts the words of a directory's files."""

import math
import sys
import time
from pathlib import Path

from bytewax import operators
from bytewax.connectors.files import DirSource
from bytewax.dataflow import Dataflow
from bytewax.testing import TestingSink, cluster_main

from benchmarks.peers import tally


def main(output: str, directory: str, process: str, *addresses: str) -> None:
    started = math.inf
    counts: list[tuple[str, int]] = []

    def split(lines: list[str]) -> list[str]:
        # The clock starts with the first batch, so the wait for the other processes is not counted.
        nonlocal started
        started = min(started, time.monotonic())
        return [word for line in lines for word in line.split()]

    flow = Dataflow("words")
    lines = operators.input("read", flow, DirSource(Path(directory)))
    words = operators.flat_map_batch("split", lines, split)
    operators.output("collect", operators.count_final("count", words, lambda word: word), TestingSink(counts))
    cluster_main(flow, list(addresses), int(process))
    tally.save(output, started, counts)


if __name__ == "__main__":
    main(*sys.argv[1:])
