"""The work on a graph grows with its subtasks, not its pairs. It is counted in lines of Python executed."""

import sys

import pytest

from jobmanager.execution.invalidation import invalidated
from jobmanager.execution.regions import Regions
from jobmanager.execution.slot_sharing import preferred_nodes, share_slots
from jobmanager.execution.strategies import strategy_named
from jobmanager.execution.topology import Edge, Exchange, Pattern, Topology
from slotyard.scheduler_names import Strategy

EVERY, EACH = Pattern.ALL_TO_ALL, Pattern.POINTWISE
BLOCKING, PIPELINED = Exchange.BLOCKING, Exchange.PIPELINED
SHAPES = {
    "blocking": [Edge(0, 1, EVERY, BLOCKING)],
    "pipelined": [Edge(0, 1, EVERY, PIPELINED)],
    "one region waits for each": [Edge(0, 1, EACH, BLOCKING), Edge(1, 2, EVERY, PIPELINED)],
    "many regions wait for all": [Edge(0, 1, EVERY, BLOCKING), Edge(1, 2, EACH, PIPELINED)],
    "a cycle of regions": [Edge(0, 1, EACH, PIPELINED), Edge(0, 1, EVERY, BLOCKING)],
    "a join": [Edge(0, 2, EVERY, PIPELINED), Edge(1, 2, EACH, BLOCKING)],
}


def lines_run(function, *arguments):
    count, before = 0, sys.gettrace()

    def trace(_frame, _event, _argument):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        function(*arguments)
    finally:
        sys.settrace(before)
    return count


def whole_life(edges, name, width):
    topology = Topology([width] * (edges[-1].consumer + 1), edges)
    regions, subtasks = Regions(topology), range(topology.size)
    share_slots(topology, subtasks)
    strategy = strategy_named(name, topology, regions)
    strategy.start()
    for subtask in subtasks:
        preferred_nodes(topology, subtask, str)
        strategy.finished(subtask)
    again = invalidated(topology, regions, subtasks, lambda _edge, _producer: True)
    strategy.withdraw(again)
    strategy.restart(again)


@pytest.mark.parametrize("name", Strategy)
@pytest.mark.parametrize("shape", SHAPES)
def test_four_times_the_subtasks_cost_four_times_the_work(shape, name):
    narrow, wide = (lines_run(whole_life, SHAPES[shape], name, width) for width in (70, 280))

    assert wide < 4.2 * narrow


def test_one_subtask_costs_the_same_in_any_graph():
    def place_one(topology):
        share_slots(topology, [topology.size - 1])
        preferred_nodes(topology, topology.size - 1, lambda _: None)

    narrow, wide = (lines_run(place_one, Topology([width, 1], [Edge(0, 1)])) for width in (100, 10_000))

    assert wide == narrow
