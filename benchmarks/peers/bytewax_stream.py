"""One process of a Bytewax cluster that keeps running counts of the words of a directory's files."""

import math
import sys
import time
from pathlib import Path

from bytewax import operators
from bytewax.connectors.files import DirSource
from bytewax.dataflow import Dataflow
from bytewax.outputs import DynamicSink, StatelessSinkPartition
from bytewax.testing import cluster_main

from benchmarks.peers import tally

LATEST = tally.Latest()


class Partition(StatelessSinkPartition):
    def write_batch(self, items: list[tuple[str, int]]) -> None:
        LATEST.add(items)


class Sink(DynamicSink):
    def build(self, step_id: str, worker_index: int, worker_count: int) -> Partition:
        return Partition()


def add_one(count: int | None, one: int) -> tuple[int, int]:
    count = (count or 0) + one
    return count, count


def main(output: str, directory: str, process: str, *addresses: str) -> None:
    started = math.inf

    def split(lines: list[str]) -> list[tuple[str, int]]:
        nonlocal started
        started = min(started, time.monotonic())
        return [(word, 1) for line in lines for word in line.split()]

    flow = Dataflow("words")
    lines = operators.input("read", flow, DirSource(Path(directory)))
    words = operators.flat_map_batch("split", lines, split)
    operators.output("keep", operators.stateful_map("count", words, add_one), Sink())
    cluster_main(flow, list(addresses), int(process))
    tally.save(output, started, LATEST.checked())


if __name__ == "__main__":
    main(*sys.argv[1:])
