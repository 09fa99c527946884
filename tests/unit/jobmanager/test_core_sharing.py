"""Placement, and the slots that change hands at task boundaries."""

import random

import pytest

from jobmanager.core.decisions import Recalled
from jobmanager.core.recall import IDLE_AFTER
from jobmanager.core.standing import SHORTEST_TURN, TURN
from jobmanager.core.victims import SOON
from tests.core import Core, config, cpus, held, terms
from tests.queues import queue


def run_boundaries(core, *asks, rounds=20):
    """Every slot's task ends, again and again. Returns how many slots each ask then has."""
    for _ in range(rounds):
        core.comply(core.wait(0.05))
        for allocation in [each for ask in asks for each in held(ask)]:
            if core.rm.at_boundary(allocation):
                core.rm.release(allocation)
                core.schedule()
    return [len(held(ask)) for ask in asks]


def test_count_is_absolute_so_repeating_an_ask_is_harmless():
    core = Core(a=8)
    ask = core.ask(3)
    core.schedule()
    core.rm.set_count(ask, 3)
    assert core.schedule() == []
    assert len(held(ask)) == 3


def test_nothing_is_decided_until_schedule_is_called():
    core = Core()
    ask = core.ask()
    core.schedule()
    core.add_node("a", cpus(1))
    assert held(ask) == []
    core.schedule()
    assert len(held(ask)) == 1


def test_free_room_is_shared_by_dominant_share_whether_or_not_memory_is_asked_for():
    core = Core()
    core.add_node("a", cpus(12, memory=2**40))
    narrow, wide = core.ask(100, terms(1, resources={"memory": 2**30})), core.ask(100, terms(2))
    core.schedule()
    assert (len(held(narrow)), len(held(wide))) == (6, 3)


def test_labels_and_named_resources_decide_the_node():
    core = Core(big=16)
    core.add_node("ssd", cpus(2), {"disk": "ssd"})
    core.add_node("licensed", cpus(2, licence=1))
    on_ssd = core.ask(5, terms(require=[("disk", "ssd")]))
    licensed = core.ask(5, terms(resources={"licence": 1}))
    core.schedule()
    assert [each.node.id for each in held(on_ssd)] == ["ssd", "ssd"]
    assert [each.node.id for each in held(licensed)] == ["licensed"]


@pytest.mark.parametrize("order", ["fair", "binpacking"])
def test_among_many_nodes_the_best_one_that_fits_is_chosen(order):
    chance = random.Random(order)
    core = Core(config(queue("default"), nodesortpolicy={"type": order}))
    nodes = [
        core.add_node(f"n{n}", cpus(chance.randint(1, 4), memory=chance.randint(1, 8))) for n in range(300)
    ]
    application, sign = core.add(job=False), 1 if order == "fair" else -1

    def place(node):
        return sign * sum(1 - node.free(name) / node.capacity[name] for name in node.capacity), node.id

    for number in range(1500):
        wanted = terms(chance.randint(1, 3), resources={"memory": chance.randint(1, 5)})
        fitting = [node for node in nodes if node.lacks(wanted.shape.resources) is None]
        best = min(fitting, key=place, default=None)
        ask = core.rm.ask(application, str(number), wanted, 1)
        core.schedule()
        assert [each.node for each in held(ask)] == ([best] if best else [])
        core.rm.set_count(ask, len(held(ask)))
        if chance.random() < 0.4:
            core.rm.release(chance.choice(list(application.allocations.values())))


def test_slots_are_recalled_at_boundaries_until_shares_are_even_and_held_for_the_claimant():
    core = Core(a=4)
    first = core.ask(100)
    core.schedule()
    second = core.ask(100)
    core.wait(1)

    assert [core.rm.at_boundary(each) for each in held(first)] == [True, True, False, False]
    for allocation in held(first)[:2]:
        core.rm.release(allocation)
    core.wait(100)
    assert (len(held(first)), len(held(second))) == (2, 2)
    assert not any(core.rm.at_boundary(each) for each in held(first) + held(second))


def test_room_is_gathered_on_one_node_for_a_larger_ask():
    core = Core(a=2, b=2)
    small = core.ask(100)
    core.schedule()
    large = core.ask(1, terms(2))
    core.wait(1)
    on_a, on_b = ([each for each in held(small) if each.node.id == name] for name in "ab")

    assert core.rm.at_boundary(on_a[0])
    core.rm.release(on_a[0])
    assert core.schedule() == []
    assert core.why(small).reason == "reserved"
    assert not core.rm.at_boundary(on_b[0])
    assert core.rm.at_boundary(on_a[1])
    core.rm.release(on_a[1])
    core.schedule()
    assert len(held(large)) == 1


def test_withdrawn_ask_gives_up_its_reservation():
    core = Core(a=2)
    small = core.ask(100)
    core.schedule()
    large = core.ask(1, terms(2))
    core.wait(1)
    assert core.rm.at_boundary(held(small)[0])
    core.rm.release(held(small)[0])
    core.rm.remove_application(large.application)
    core.schedule()
    assert len(held(small)) == 2


def test_nothing_is_recalled_for_an_ask_that_it_would_not_help():
    core = Core()
    core.add_node("a", cpus(3, licence=1))
    core.ask(1, terms(resources={"licence": 1}))
    array = core.ask(100)
    core.schedule()
    core.ask(1, terms(resources={"licence": 1}))
    core.ask(1, terms(64))
    core.wait(1)
    assert not any(core.rm.at_boundary(each) for each in held(array))


def test_applications_take_turns_on_one_slot():
    core = Core(a=1)
    first = core.ask(100)
    core.schedule()
    second = core.ask(100)
    core.wait(SHORTEST_TURN / 2)
    assert not core.rm.at_boundary(held(first)[0])
    core.wait(1)
    assert core.rm.at_boundary(held(first)[0])
    core.rm.release(held(first)[0])
    core.wait(TURN / 2)
    assert not core.rm.at_boundary(held(second)[0])
    core.wait(TURN)
    assert core.rm.at_boundary(held(second)[0])


def test_idle_slot_goes_to_anyone_who_waits():
    core = Core(a=3)
    idler = core.ask(1)
    core.ask(100)
    core.schedule()
    core.rm.set_idle(held(idler)[0], True)
    assert core.wait() == []
    assert core.wait(2 * IDLE_AFTER) == [Recalled(held(idler)[0])]


def test_recalled_slot_that_starts_a_long_task_is_replaced_by_another():
    core = Core(a=3)
    array = core.ask(100)
    core.schedule()
    core.ask()
    stuck, other, _ = held(array)
    assert core.rm.at_boundary(stuck)
    assert not core.rm.at_boundary(other)
    core.wait(SOON)
    assert not stuck.releasing
    assert core.rm.at_boundary(other)


@pytest.mark.parametrize(
    ("queues", "expected"),
    [
        ([queue("a"), queue("b")], [4, 4]),
        ([queue("a", 6), queue("b", 2)], [6, 2]),
        ([queue("a", 3), queue("b", 1)], [6, 2]),
        ([queue("a"), queue("b", 2)], [6, 2]),
        ([queue("a", 7), queue("b")], [7, 1]),
        ([queue("a"), queue("b", max=1)], [7, 1]),
        ([queue("a"), queue("b", properties={"priority.offset": 1})], [0, 8]),
        ([queue("a", 2), queue("b", properties={"priority.offset": 1})], [2, 6]),
        ([queue("a", properties={"priority.offset": 1}), queue("b", 3)], [5, 3]),
    ],
)
def test_borrowed_slots_come_back_at_boundaries_with_no_preemption(queues, expected):
    core = Core(config(*queues), n1=4, n2=4)
    borrower = core.ask(100, queue="a")
    core.schedule()
    assert len(held(borrower)) == 8
    owner = core.ask(100, queue="b")
    assert run_boundaries(core, borrower, owner) == expected
    granted = len(core.granted())
    assert run_boundaries(core, borrower, owner) == expected
    assert len(core.granted()) == granted


@pytest.mark.parametrize(
    ("policy", "priority", "expected"), [("fair", 0, [2, 2]), ("fifo", 0, [4, 0]), ("fifo", 1, [0, 4])]
)
@pytest.mark.parametrize("bound", ["queue", "user"])
def test_jobs_share_a_quota_as_they_would_a_cluster(policy, priority, expected, bound):
    limit = {"max": 4} if bound == "queue" else {"limits": [{"users": ["ann"], "maxresources": {"vcore": 4}}]}
    core = Core(config(queue("default", properties={"application.sort.policy": policy}, **limit)), a=16)
    first = core.ask(100)
    core.schedule()
    assert run_boundaries(core, first, core.ask(100, terms(priority=priority))) == expected


def test_short_job_gets_a_slot_however_many_shapes_are_waiting():
    core = Core(a=2)
    array = core.ask(100)
    core.schedule()
    for size in range(100):
        core.ask(1, terms(3 + size))
    short = core.ask()
    assert run_boundaries(core, array, short) == [1, 1]
