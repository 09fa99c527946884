"""Random job graphs, and naive models of them that spell out every pair of producer and consumer."""

import os
import random
from typing import NamedTuple

from jobmanager.execution.topology import Edge, Exchange, Pattern, Topology

SEEDS = range(int(os.environ.get("GRAPH_SEEDS", "150")))
PATTERNS = [*[Pattern.POINTWISE] * 5, Pattern.ALL_TO_ALL, Pattern.ALL_TO_ALL, Pattern.BROADCAST]
EXCHANGES = [*[Exchange.BLOCKING] * 3, Exchange.PIPELINED, *Exchange]


class Pair(NamedTuple):
    edge: int
    producer: int
    consumer: int
    exchange: Exchange


class Model:
    def __init__(self, seed, exchanges=EXCHANGES, widest=6):
        self.chance = chance = random.Random(seed)
        self.widths = [chance.randint(1, widest) for _ in range(chance.randint(2, 6))]
        hidden_order = chance.sample(range(len(self.widths)), len(self.widths))
        self.edges = [
            Edge(
                *sorted(chance.sample(hidden_order, 2), key=hidden_order.index),
                chance.choice(PATTERNS),
                chance.choice(exchanges),
            )
            for _ in range(chance.randint(0, len(self.widths) + 2))
        ]
        self.topology = Topology(self.widths, self.edges)
        self.vertex_of = [vertex for vertex, width in enumerate(self.widths) for _ in range(width)]
        self.subtasks = range(len(self.vertex_of))
        self.pairs = [pair for number in range(len(self.edges)) for pair in self._pairs(number)]
        self.inputs = [[pair for pair in self.pairs if pair.consumer == each] for each in self.subtasks]

    def members(self, vertex):
        return [each for each in self.subtasks if self.vertex_of[each] == vertex]

    def _pairs(self, number):
        edge = self.edges[number]
        p, c = self.widths[edge.producer], self.widths[edge.consumer]
        for j, consumer in enumerate(self.members(edge.consumer)):
            for i, producer in enumerate(self.members(edge.producer)):
                near = j * p // c <= i < (j + 1) * p // c if p >= c else i == j * p // c
                if near or edge.pattern is not Pattern.POINTWISE:
                    yield Pair(number, producer, consumer, edge.exchange)

    def order(self):
        listed = [v for v in range(len(self.widths)) if all(edge.consumer != v for edge in self.edges)]

        def follow(vertex):
            for consumer in (edge.consumer for edge in self.edges if edge.producer == vertex):
                producers = [edge.producer for edge in self.edges if edge.consumer == consumer]
                if consumer not in listed and set(producers) <= set(listed):
                    listed.append(consumer)
                    follow(consumer)

        for vertex in listed:
            follow(vertex)
        return listed

    def in_order(self, subtasks):
        return [each for vertex in self.order() for each in self.members(vertex) if each in subtasks]

    def regions(self):
        """By subtask: those that it reaches and that reach it, where a pipelined pair leads both ways."""
        reach = [{each} for each in self.subtasks]
        for pair in self.pairs:
            reach[pair.producer].add(pair.consumer)
            if pair.exchange is Exchange.PIPELINED:
                reach[pair.consumer].add(pair.producer)
        for via in self.subtasks:
            for reached in reach:
                if via in reached:
                    reached |= reach[via]
        return [frozenset(other for other in reach[each] if each in reach[other]) for each in self.subtasks]

    def invalidated(self, regions, failed, is_lost):
        found, before = set(failed), None
        while found != before:
            before = set(found)
            found.update(*(regions[each] for each in before))
            for edge, producer, consumer, exchange in self.pairs:
                once = exchange in (Exchange.PIPELINED, Exchange.HYBRID_SELECTIVE)
                if producer in found or (consumer in found and (once or is_lost(edge, producer))):
                    found |= {producer, consumer}
        return found

    def some(self, subtasks, odds):
        return {each for each in subtasks if self.chance.random() < odds}
