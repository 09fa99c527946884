"""Works out which subtasks a failure invalidates."""

from collections.abc import Callable, Iterable

from jobmanager.execution.regions import Regions
from jobmanager.execution.topology import Topology


def invalidated(
    topology: Topology, regions: Regions, failed: Iterable[int], is_lost: Callable[[int, int], bool]
) -> set[int]:
    """The failed regions, those that made partitions which they can no longer read, and all readers of either.

    A reader counts even if it has finished, since data that is computed again may differ. `is_lost` takes an
    edge and a producer. The caller leaves out what has yet to be scheduled.
    """
    members: set[int] = set()
    read: set[tuple[int, int]] = set()
    written: set[tuple[int, int]] = set()
    pending = list(failed)
    while pending:
        if (next_one := pending.pop()) in members:
            continue
        members.update(region := regions.of(next_one))
        for subtask in region:
            for edge, producers, _ in topology.read_by(subtask):
                if (edge, producers.start) not in read:
                    read.add((edge, producers.start))
                    once = not topology.edges[edge].exchange.rereadable
                    pending += (each for each in producers if once or is_lost(edge, each))
            for edge, producers, consumers in topology.written_by(subtask):
                if (edge, producers.start) not in written:
                    written.add((edge, producers.start))
                    pending += consumers
    return members
