"""The shape of a job: its vertices and edges, and who reads whom.

Subtasks are numbered through the whole job, a run of numbers for each vertex. An edge is never spelt out in
pairs: its groups follow from the two parallelisms.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import accumulate
from typing import NamedTuple


class Pattern(Enum):
    POINTWISE = auto()
    ALL_TO_ALL = auto()
    BROADCAST = auto()


class Exchange(Enum):
    PIPELINED = auto()
    BLOCKING = auto()
    HYBRID_FULL = auto()
    HYBRID_SELECTIVE = auto()

    @property
    def rereadable(self) -> bool:
        return self in (Exchange.BLOCKING, Exchange.HYBRID_FULL)


@dataclass(frozen=True, slots=True)
class Edge:
    producer: int
    consumer: int
    pattern: Pattern = Pattern.ALL_TO_ALL
    exchange: Exchange = Exchange.BLOCKING


class Group(NamedTuple):
    """Each of these consumers reads the partition of each of these producers."""

    edge: int
    producers: range
    consumers: range


class Topology:
    def __init__(
        self, widths: Sequence[int], edges: Sequence[Edge], parallelism: Sequence[int] | None = None
    ) -> None:
        """A vertex's width is the most subtasks that it may have. The edges form no cycle."""
        self.edges = edges
        self.parallelism = list(widths if parallelism is None else parallelism)
        """By vertex. It is 0 until it is decided, and changes again only when a streaming job rescales."""
        *self.firsts, self.size = accumulate(widths, initial=0)
        self.inputs: list[list[int]] = [[] for _ in widths]
        self.outputs: list[list[int]] = [[] for _ in widths]
        for number, edge in enumerate(edges):
            self.inputs[edge.consumer].append(number)
            self.outputs[edge.producer].append(number)
        self.order = self._sort()
        """The vertices, producers first."""
        self.ranks = {vertex: rank for rank, vertex in enumerate(self.order)}

    def subtasks(self, vertex: int) -> range:
        return range(self.firsts[vertex], self.firsts[vertex] + self.parallelism[vertex])

    def vertex_of(self, subtask: int) -> int:
        return bisect_right(self.firsts, subtask) - 1

    def rank_of(self, subtask: int) -> tuple[int, int]:
        """Sorts subtasks with producers first."""
        return self.ranks[self.vertex_of(subtask)], subtask

    def in_order(self, subtasks: Iterable[int]) -> list[int]:
        """Sorts as `rank_of` does, but quicker."""
        return [subtask for _, members in self.by_vertex(subtasks) for subtask in members]

    def by_vertex(self, subtasks: Iterable[int]) -> list[tuple[int, list[int]]]:
        """Each vertex that has some of these subtasks, producers first, with those that it has, rising."""
        rising, at = sorted(subtasks), 0
        found = []
        while at < len(rising):
            vertex = self.vertex_of(rising[at])
            stop = bisect_left(rising, self.subtasks(vertex).stop, at + 1)
            found.append((vertex, rising[at:stop]))
            at = stop
        return sorted(found, key=lambda each: self.ranks[each[0]])

    def read_by(self, consumer: int) -> list[Group]:
        """Its group on each input."""
        return [self.group_of_consumer(edge, consumer) for edge in self.inputs[self.vertex_of(consumer)]]

    def written_by(self, producer: int) -> list[Group]:
        """Its group on each output whose consumers exist."""
        return [
            self.group_of_producer(edge, producer)
            for edge in self.outputs[self.vertex_of(producer)]
            if self.parallelism[self.edges[edge].consumer]
        ]

    def groups(self, edge: int) -> Iterator[Group]:
        producers, consumers = self._ends(edge)
        at = consumers.start if producers else consumers.stop
        while at < consumers.stop:
            yield (group := self.group_of_consumer(edge, at))
            at = group.consumers.stop

    def group_of_consumer(self, edge: int, consumer: int) -> Group:
        producers, consumers = self._ends(edge)
        if self.edges[edge].pattern is not Pattern.POINTWISE:
            return Group(edge, producers, consumers)
        p, c, j = len(producers), len(consumers), consumer - consumers.start
        if p >= c:
            return Group(edge, producers[j * p // c : (j + 1) * p // c], consumers[j : j + 1])
        i = j * p // c
        return Group(edge, producers[i : i + 1], consumers[_ceil(i * c, p) : _ceil((i + 1) * c, p)])

    def group_of_producer(self, edge: int, producer: int) -> Group:
        producers, consumers = self._ends(edge)
        if self.edges[edge].pattern is not Pattern.POINTWISE:
            return Group(edge, producers, consumers)
        p, c, i = len(producers), len(consumers), producer - producers.start
        j = _ceil((i + 1) * c, p) - 1
        return self.group_of_consumer(edge, consumers.start + j)

    def span(self, edge: int, consumers: range) -> Group:
        """From the first producer that any of these consumers reads to the last."""
        first, last = self.group_of_consumer(edge, consumers[0]), self.group_of_consumer(edge, consumers[-1])
        return Group(edge, range(first.producers.start, last.producers.stop), consumers)

    def subpartitions(self, group: Group) -> int:
        """How many each of its partitions has, where the consumers were known in advance."""
        return 1 if self.edges[group.edge].pattern is Pattern.BROADCAST else len(group.consumers)

    def subpartition_of(self, group: Group, consumer: int) -> int:
        return (consumer - self.firsts[self.edges[group.edge].consumer]) % self.subpartitions(group)

    def _ends(self, edge: int) -> tuple[range, range]:
        return self.subtasks(self.edges[edge].producer), self.subtasks(self.edges[edge].consumer)

    def _sort(self) -> list[int]:
        """Sources in their own order, and then each consumer as soon as its producers are listed."""
        unlisted = [len(inputs) for inputs in self.inputs]
        order = [vertex for vertex, count in enumerate(unlisted) if not count]
        following: list[list[int]] = [[] for _ in unlisted]
        for edge in self.edges:
            following[edge.producer].append(edge.consumer)
        for consumer in (each for source in order for each in following[source]):
            unlisted[consumer] -= 1
        listed = set(order)
        stack = [consumer for source in reversed(order) for consumer in reversed(following[source])]
        while stack:
            if (vertex := stack.pop()) not in listed and not unlisted[vertex]:
                order.append(vertex)
                listed.add(vertex)
                for consumer in reversed(following[vertex]):
                    unlisted[consumer] -= 1
                    stack.append(consumer)
        assert len(order) == len(unlisted), "the edges form a cycle"
        return order


def _ceil(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)
