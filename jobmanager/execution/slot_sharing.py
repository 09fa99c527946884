"""Which subtasks share a slot, and on which nodes a subtask would be close to its input."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Final

from jobmanager.execution.topology import Group, Topology

_MOST_NEIGHBOURS: Final = 8
"""With more consumers or located producers than this, no one node is much closer to an input than another."""
_MOST_PRODUCERS_ASKED: Final = 64
_SAME_NODE: Final = 10

Slot = list[int]


def share_slots(topology: Topology, subtasks: Iterable[int], groups: Sequence[str] = ()) -> list[Slot]:
    """Puts the subtasks in as few slots as possible, each beside a producer of its own where it can.

    A slot holds at most one subtask of each vertex of one sharing group, producers first. `groups` is by
    vertex, and empty if there is only one.
    """
    placed = list(subtasks)
    if len(placed) == 1:
        return [placed]
    pools: defaultdict[str, _Pool] = defaultdict(lambda: _Pool(topology))
    for vertex, members in topology.by_vertex(placed):
        pools[groups[vertex] if groups else ""].place(vertex, members)
    return [slot for pool in pools.values() for slot in pool.slots]


class _Pool:
    """The slots of one sharing group, oldest first."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self.slots: list[Slot] = []
        self._placed: dict[int, list[int]] = {}
        self._slot_of: dict[int, Slot] = {}

    def place(self, vertex: int, subtasks: list[int]) -> None:
        own = self._topology.subtasks(vertex)
        # A slot stays closed to a vertex that has entered it, so each search goes on from where it stopped.
        searches: dict[Group, Iterator[Slot]] = {}
        postponed = []
        for subtask in subtasks:
            for group in self._topology.read_by(subtask):
                if group not in searches:
                    searches[group] = (slot for slot in self._producers_slots(group) if slot[-1] not in own)
                if slot := next(searches[group], None):
                    self._enter(slot, subtask)
                    break
            else:
                postponed.append(subtask)
        oldest = (slot for slot in self.slots if slot[-1] not in own)
        for subtask in postponed:
            if not (slot := next(oldest, None)):
                self.slots.append(slot := [])
            self._enter(slot, subtask)
        self._placed[vertex] = subtasks

    def _producers_slots(self, group: Group) -> Iterator[Slot]:
        placed = self._placed.get(self._topology.edges[group.edge].producer, [])
        for at in range(
            bisect_left(placed, group.producers.start), bisect_left(placed, group.producers.stop)
        ):
            yield self._slot_of[placed[at]]

    def _enter(self, slot: Slot, subtask: int) -> None:
        slot.append(subtask)
        self._slot_of[subtask] = slot


def preferred_nodes(topology: Topology, subtask: int, node_of: Callable[[int], str | None]) -> list[str]:
    """The nodes of the input that lies on the fewest. `node_of` is None for a producer with no place."""
    best: list[str] = []
    for _, producers, consumers in topology.read_by(subtask):
        if len(consumers) > _MOST_NEIGHBOURS or len(producers) > _MOST_PRODUCERS_ASKED:
            continue
        located = list(islice(filter(None, map(node_of, producers)), _MOST_NEIGHBOURS + 1))
        nodes = list(dict.fromkeys(located))
        if 0 < len(located) <= _MOST_NEIGHBOURS and (not best or len(nodes) <= len(best)):
            best = nodes
    return best


def score(node: str, host: str, preferred: Sequence[tuple[str, str]]) -> int:
    """Ranks a free slot against preferences, each a node and its host. Higher is closer."""
    return sum(_SAME_NODE * (node == near) + (host == near_host) for near, near_host in preferred)
