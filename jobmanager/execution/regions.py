"""Pipelined regions: the sets of subtasks that must run at the same time."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from jobmanager.execution.topology import Exchange, Topology


class Regions:
    """A subtask that is a region by itself takes no room here."""

    def __init__(self, topology: Topology, merge: bool = True) -> None:
        """Without `merge`, every subtask is a region by itself."""
        self._of: dict[int, Sequence[int]] = {}
        self._shared: set[int] = set()
        if merge and any(edge.exchange is Exchange.PIPELINED for edge in topology.edges):
            for members in _find(topology):
                self._of.update(dict.fromkeys(members, members))
            self._shared = {vertex for vertex, _ in topology.by_vertex(self._of)}

    def of(self, subtask: int) -> Sequence[int]:
        """Its region, producers first. The first member stands for the region."""
        return self._of.get(subtask) or (subtask,)

    def are_single(self, vertex: int) -> bool:
        """Whether each subtask of the vertex is a region by itself."""
        return vertex not in self._shared


def _find(topology: Topology) -> Iterator[list[int]]:
    """Joins over pipelined edges, and then merges the components that would wait for one another."""
    leaders = _join_pipelined(topology)
    # A group is one node between its producers and consumers, which keeps the arcs linear in number.
    arcs: defaultdict[int, set[int]] = defaultdict(set)
    node = topology.size
    for number, edge in enumerate(topology.edges):
        for group in topology.groups(number) if edge.exchange is not Exchange.PIPELINED else ():
            for producer in group.producers:
                arcs[leaders[producer]].add(node)
            arcs[node] = {leaders[consumer] for consumer in group.consumers}
            node += 1
    merged = _strong_components(dict(arcs))
    members: defaultdict[int, list[int]] = defaultdict(list)
    for vertex in topology.order:
        for subtask in topology.subtasks(vertex):
            members[merged.get(leaders[subtask], leaders[subtask])].append(subtask)
    return (region for region in members.values() if len(region) > 1)


def _join_pipelined(topology: Topology) -> list[int]:
    parents = list(range(topology.size))

    def leader(subtask: int) -> int:
        while (parent := parents[subtask]) != subtask:
            parents[subtask] = parents[parent]
            subtask = parents[parent]
        return subtask

    for number, edge in enumerate(topology.edges):
        for group in topology.groups(number) if edge.exchange is Exchange.PIPELINED else ():
            first = leader(group.producers[0])
            for subtask in (*group.producers, *group.consumers):
                parents[leader(subtask)] = first
    return list(map(leader, range(topology.size)))


def _strong_components(arcs: dict[int, set[int]]) -> dict[int, int]:
    """Gives each node one node of its strongly connected set. Kosaraju's method, without recursion."""
    finished, seen = [], set()
    for root in arcs:
        stack = [] if root in seen else [(root, iter(arcs[root]))]
        seen.add(root)
        while stack:
            onward = next((each for each in stack[-1][1] if each not in seen), None)
            if onward is None:
                finished.append(stack.pop()[0])
            else:
                seen.add(onward)
                stack.append((onward, iter(arcs.get(onward, ()))))
    backward = defaultdict(list)
    for node, targets in arcs.items():
        for target in targets:
            backward[target].append(node)
    components: dict[int, int] = {}
    for root in reversed(finished):
        pending = [root]
        while pending:
            if (node := pending.pop()) not in components:
                components[node] = root
                pending += backward[node]
    return components
