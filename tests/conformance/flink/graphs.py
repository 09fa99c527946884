"""Turns a case's graph into a Topology, and subtask numbers to and from names such as `A:2`."""

from jobmanager.execution.topology import Edge, Exchange, Pattern, Topology

EXCHANGES = {
    **Exchange.__members__,
    "PIPELINED_BOUNDED": Exchange.PIPELINED,
    "BLOCKING_PERSISTENT": Exchange.BLOCKING,
}


class Graph:
    def __init__(self, given):
        self.vertices = given["vertices"]
        self._ids = [vertex["id"] for vertex in self.vertices]
        at = self._ids.index
        edges = [
            Edge(at(edge["from"]), at(edge["to"]), Pattern[edge["pattern"]], EXCHANGES[edge["type"]])
            for edge in given["edges"]
        ]
        self.topology = Topology([vertex["parallelism"] for vertex in self.vertices], edges)
        self.subtasks = range(self.topology.size)

    def number(self, name):
        vertex, _, index = name.rpartition(":")
        return self.topology.subtasks(self._ids.index(vertex))[int(index)]

    def name(self, subtask):
        vertex = self.topology.vertex_of(subtask)
        return f"{self._ids[vertex]}:{subtask - self.topology.firsts[vertex]}"

    def names(self, sets):
        return as_sets(map(self.name, subtasks) for subtasks in sets)


def as_sets(lists):
    """In an order that two lists of lists share if only their order differs."""
    return sorted(map(sorted, lists))


def inclusive(numbers, first=0):
    return [numbers.start - first, numbers.stop - 1 - first]
