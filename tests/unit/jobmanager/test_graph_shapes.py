"""Groups, regions, restart sets and shared slots of random graphs, against models that work pair by pair."""

from collections import Counter

from jobmanager.execution.invalidation import invalidated
from jobmanager.execution.regions import Regions
from jobmanager.execution.slot_sharing import preferred_nodes, score, share_slots
from jobmanager.execution.topology import Edge, Exchange, Pattern, Topology
from tests.unit.jobmanager.graphs import SEEDS, Model


def test_groups_hold_each_pair_once_and_look_the_same_from_both_ends():
    for seed in SEEDS:
        model = Model(seed, widest=9)
        topology = model.topology
        groups = [group for edge in range(len(model.edges)) for group in topology.groups(edge)]

        spelt = [(edge, p, c) for edge, producers, consumers in groups for c in consumers for p in producers]
        assert spelt == [pair[:3] for pair in model.pairs], seed
        for subtask in model.subtasks:
            assert topology.read_by(subtask) == [each for each in groups if subtask in each.consumers], seed
            assert topology.written_by(subtask) == [each for each in groups if subtask in each.producers], (
                seed
            )
        for group in groups:
            read = {topology.subpartition_of(group, consumer) for consumer in group.consumers}
            assert read == set(range(topology.subpartitions(group))), seed


def test_vertices_are_listed_depth_first_after_their_producers():
    for seed in SEEDS:
        model = Model(seed)
        chosen = model.some(model.subtasks, 0.6)

        assert model.topology.order == model.order(), seed
        assert model.topology.in_order(chosen) == model.in_order(chosen), seed


def test_a_region_is_what_would_otherwise_wait_for_itself():
    for seed in SEEDS:
        model = Model(seed)
        regions, expected = Regions(model.topology), model.regions()

        assert [list(regions.of(each)) for each in model.subtasks] == list(map(model.in_order, expected)), (
            seed
        )
        for vertex in model.order():
            assert regions.are_single(vertex) == all(
                len(expected[each]) == 1 for each in model.members(vertex)
            )


def test_a_long_chain_needs_no_recursion():
    length = 3000
    edges = [Edge(at, at + 1) for at in range(length - 1)] + [
        Edge(0, length - 1, exchange=Exchange.PIPELINED)
    ]

    assert list(Regions(Topology([1] * length, edges)).of(7)) == list(range(length))


def test_a_failure_invalidates_its_closure_and_no_more():
    for seed in SEEDS:
        model = Model(seed)
        failed = model.chance.choices(model.subtasks, k=model.chance.randint(1, 2))
        lost = model.some(sorted({pair[:2] for pair in model.pairs}), 0.15)

        def is_lost(edge, producer, lost=lost):
            return (edge, producer) in lost

        found = invalidated(model.topology, Regions(model.topology), failed, is_lost)
        assert found == model.invalidated(model.regions(), failed, is_lost), seed


def test_a_failure_stops_at_a_vertex_whose_parallelism_is_undecided():
    edges = [Edge(0, 1, Pattern.POINTWISE), Edge(1, 2, Pattern.POINTWISE)]
    topology = Topology([2, 8, 2], edges, [2, 0, 2])

    assert invalidated(topology, Regions(topology), [1, 10], lambda *_: True) == {1, 10}


def naive_slots(model, chosen, groups):
    slots = []

    def is_open(slot, vertex):
        others = [model.vertex_of[each] for each in slot]
        return vertex not in others and groups[others[0]] == groups[vertex]

    for vertex in model.order():
        postponed = []
        for subtask in sorted(chosen.intersection(model.members(vertex))):
            near = (slot for pair in model.inputs[subtask] for slot in slots if pair.producer in slot)
            next((slot for slot in near if is_open(slot, vertex)), postponed).append(subtask)
        for subtask in postponed:
            if slot := next((slot for slot in slots if is_open(slot, vertex)), None):
                slot.append(subtask)
            else:
                slots.append([subtask])
    return slots


def test_subtasks_share_as_few_slots_as_their_widest_vertex_needs():
    for seed in SEEDS:
        model = Model(seed)
        chosen = model.some(model.subtasks, model.chance.choice([0.1, 0.6, 1]))
        groups = model.chance.choices("xxy", k=len(model.widths)) if seed % 2 else ()

        slots = share_slots(model.topology, chosen, groups)

        assert sorted(slots) == sorted(naive_slots(model, chosen, groups or "x" * len(model.widths))), seed
        if not groups:
            assert len(slots) == max(Counter(model.vertex_of[each] for each in chosen).values(), default=0)


def test_a_subtask_prefers_the_input_on_the_fewest_nodes_and_the_later_of_equals():
    topology = Topology([3, 2, 2, 1, 1], [Edge(producer, 4) for producer in range(4)])
    nodes = ["a", "b", "c", "d", "e", "f", "g", None]

    assert preferred_nodes(topology, 8, nodes.__getitem__) == ["f", "g"]
    nodes[:3] = ["a", None, "a"]
    assert preferred_nodes(topology, 8, nodes.__getitem__) == ["a"]
    assert preferred_nodes(topology, 0, nodes.__getitem__) == []


def test_an_input_with_over_eight_consumers_or_located_producers_is_ignored():
    def preferred(producers, consumers, located):
        topology = Topology([producers, consumers], [Edge(0, 1)])
        return preferred_nodes(topology, producers, lambda each: "a" if each < located else None)

    assert preferred(8, 8, located=8) == preferred(20, 1, located=8) == ["a"]
    assert preferred(8, 9, located=8) == preferred(9, 1, located=9) == []


def test_a_slot_on_a_preferred_node_outranks_one_on_its_host():
    preferred = [("a1", "a"), ("a2", "a"), ("b1", "b")]

    slots = [("a1", "a"), ("b1", "b"), ("a3", "a"), ("c1", "c")]
    assert [score(node, host, preferred) for node, host in slots] == [12, 11, 2, 0]
