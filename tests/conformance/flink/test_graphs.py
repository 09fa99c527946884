import pytest

from jobmanager.execution.regions import Regions
from jobmanager.execution.slot_sharing import share_slots
from jobmanager.execution.topology import Edge, Pattern, Topology
from tests.conformance.cases import flink_cases
from tests.conformance.flink.graphs import Graph, as_sets, inclusive


@flink_cases("wiring")
def test_wiring(case):
    given = case["input"]
    topology = Topology([given["producers"], given["consumers"]], [Edge(0, 1, Pattern[given["pattern"]])])

    read = {consumer: topology.group_of_consumer(0, consumer) for consumer in topology.subtasks(1)}
    written = [topology.group_of_producer(0, producer) for producer in topology.subtasks(0)]

    assert {
        "partitions": [inclusive(group.producers) for group in read.values()],
        "subpartition": [topology.subpartition_of(group, consumer) for consumer, group in read.items()],
        "subpartition_counts": list(map(topology.subpartitions, written)),
        "groups": len(list(topology.groups(0))),
    } == case["expected"]


@flink_cases("regions")
def test_regions(case):
    graph = Graph(case["input"]["graph"])

    regions = Regions(graph.topology)

    found = {tuple(regions.of(subtask)) for subtask in graph.subtasks}
    assert graph.names(found) == as_sets(case["expected"]["regions"])


@flink_cases("slot_sharing")
def test_slot_sharing(case):
    graph = Graph(case["input"]["graph"])
    if any("colocate" in vertex for vertex in graph.vertices):
        pytest.skip("Slotyard has no co-location")

    slots = share_slots(graph.topology, graph.subtasks, [each.get("group", "") for each in graph.vertices])

    assert graph.names(slots) == as_sets(case["expected"]["slots"])
