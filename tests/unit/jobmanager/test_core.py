import random

import pytest

from jobmanager.core.objects import Shape
from jobmanager.core.recall import SHORTEST_TURN, TURN
from jobmanager.core.rmproxy import IDLE_AFTER, Allocated, Recalled, RMProxy
from slotyard.resources import MEMORY, VCORE, Resources


def shape(cpus=1, require=(), **named):
    return Shape(Resources({VCORE: round(cpus * 1000), **named}), frozenset(require))


def core(**nodes):
    rm = RMProxy()
    for name, cpus in nodes.items():
        add_node(rm, name, cpus)
    return rm


def add_node(rm, name, cpus, labels=None, **named):
    rm.add_node(name, Resources({VCORE: cpus * 1000, **named}), labels or {})
    rm.set_schedulable(name, True)


def ask(rm, name, count, wanted=None):
    rm.add_application(name, "ann")
    return rm.ask(name, "main", wanted or shape(), count)


def held(asked):
    return list(asked.allocations.values())


def test_count_is_absolute_so_repeating_an_ask_is_harmless():
    rm = core(a=8)
    asked = ask(rm, "x", 3)
    assert len(rm.schedule(0)) == 3
    rm.ask("x", "main", shape(), 3)
    assert rm.schedule(1) == []
    assert len(held(asked)) == 3


def test_nothing_is_decided_until_schedule_is_called():
    rm = core()
    asked = ask(rm, "x", 1)
    rm.schedule(0)
    add_node(rm, "a", 1)
    assert held(asked) == []
    assert rm.schedule(1) == [Allocated(held(asked)[0])]


def test_free_room_is_shared_by_dominant_share_and_spread_over_nodes():
    rm = core(a=6, b=6)
    narrow, wide = ask(rm, "narrow", 100), ask(rm, "wide", 100, shape(2))
    rm.schedule(0)
    assert (len(held(narrow)), len(held(wide))) == (6, 3)


def test_labels_and_named_resources_decide_the_node():
    rm = core(big=16)
    add_node(rm, "ssd", 2, {"disk": "ssd"})
    add_node(rm, "licensed", 2, licence=1)
    on_ssd, licensed = ask(rm, "x", 5, shape(require=[("disk", "ssd")])), ask(rm, "y", 5, shape(licence=1))
    rm.schedule(0)
    assert [each.node.id for each in held(on_ssd)] == ["ssd", "ssd"]
    assert [each.node.id for each in held(licensed)] == ["licensed"]


def test_slots_are_recalled_at_boundaries_until_shares_are_even_and_held_for_the_claimant():
    rm = core(a=4)
    first = ask(rm, "first", 100)
    rm.schedule(0)
    second = ask(rm, "second", 100)
    rm.schedule(1)

    assert [rm.at_boundary(each, 1) for each in held(first)] == [True, True, False, False]
    for allocation in held(first)[:2]:
        rm.release(allocation)
    rm.schedule(1)
    assert (len(held(first)), len(held(second))) == (2, 2)
    assert not any(rm.at_boundary(each, 100) for each in held(first) + held(second))


def test_room_is_gathered_on_one_node_for_a_larger_ask():
    rm = core(a=2, b=2)
    small = ask(rm, "small", 100)
    rm.schedule(0)
    large = ask(rm, "large", 1, shape(2))
    rm.schedule(1)
    on_a, on_b = ([each for each in held(small) if each.node.id == name] for name in "ab")

    assert rm.at_boundary(on_a[0], 1)
    rm.release(on_a[0])
    assert rm.schedule(1) == []
    assert rm.why_waiting(small).reason == "reserved"
    assert not rm.at_boundary(on_b[0], 1)
    assert rm.at_boundary(on_a[1], 1)
    rm.release(on_a[1])
    assert rm.schedule(1) == [Allocated(held(large)[0])]


def test_withdrawn_ask_gives_up_its_reservation():
    rm = core(a=2)
    small = ask(rm, "small", 100)
    rm.schedule(0)
    ask(rm, "large", 1, shape(2))
    rm.schedule(1)
    assert rm.at_boundary(held(small)[0], 1)
    rm.release(held(small)[0])
    rm.remove_application("large")
    rm.schedule(2)
    assert len(held(small)) == 2


def test_nothing_is_recalled_for_an_ask_that_it_would_not_help():
    rm = core()
    add_node(rm, "a", 3, licence=1)
    ask(rm, "holder", 1, shape(licence=1))
    array = ask(rm, "array", 100)
    rm.schedule(0)
    ask(rm, "needs the licence", 1, shape(licence=1))
    ask(rm, "too large", 1, shape(64))
    rm.schedule(1)
    assert not any(rm.at_boundary(each, 1) for each in held(array))


def test_applications_take_turns_on_one_slot():
    rm = core(a=1)
    first = ask(rm, "first", 100)
    rm.schedule(0)
    second = ask(rm, "second", 100)
    rm.schedule(0)
    assert not rm.at_boundary(held(first)[0], SHORTEST_TURN / 2)
    assert rm.at_boundary(held(first)[0], 1)
    rm.release(held(first)[0])
    rm.schedule(1)
    assert not rm.at_boundary(held(second)[0], 1 + TURN / 2)
    assert rm.at_boundary(held(second)[0], 1 + TURN)


def test_idle_slot_goes_to_anyone_who_waits():
    rm = core(a=3)
    idler = ask(rm, "idler", 1)
    ask(rm, "busy", 100)
    rm.schedule(0)
    rm.set_idle(held(idler)[0], 1)
    assert rm.schedule(1) == []
    assert rm.schedule(1 + 2 * IDLE_AFTER) == [Recalled(held(idler)[0])]


@pytest.mark.parametrize(
    ("wanted", "cause"),
    [
        (shape(64), "it asks for 64 CPUs, and the largest node, lab5, has 16"),
        (shape(licenc=1), 'no node has any (did you mean "licence"?)'),
        (shape(require=[("disk", "nvme")]), "it requires disk=nvme, and nodes have disk=ssd"),
        (shape(8, require=[("disk", "ssd")]), "the largest node with disk=ssd, lab6, has 2 CPUs"),
        (shape(8, licence=1), "no one node has all of that"),
    ],
)
def test_impossible_ask_is_explained_with_numbers(wanted, cause):
    rm = core()
    assert rm.why_impossible(wanted) is None
    add_node(rm, "lab5", 16)
    add_node(rm, "lab6", 2, {"disk": "ssd"}, licence=1)
    assert cause in rm.why_impossible(wanted)
    assert rm.why_waiting(ask(rm, "x", 1, wanted)).reason == "no-matching-node"


@pytest.mark.parametrize("seed", range(30))
def test_no_node_is_overfilled_no_room_is_wasted_and_usage_returns_to_zero(seed):
    chance, rm, asks, now = random.Random(seed), core(), {}, 0
    for step in range(300):
        now += chance.random() / 4
        allocations = [each for asked in asks.values() for each in held(asked)]
        match chance.randrange(9):
            case 0 if len(rm.nodes) < 4:
                add_node(rm, f"n{step}", chance.randint(1, 4), memory=chance.randint(1, 8))
            case 1 if rm.nodes and chance.random() < 0.3:
                rm.remove_node(chance.choice(list(rm.nodes)))
            case 2:
                wanted = shape(chance.choice([0.5, 1, 2, 3]), memory=chance.randint(0, 4))
                asks[f"a{step}"] = ask(rm, f"a{step}", chance.randint(1, 6), wanted)
            case 3 if asks:
                name = chance.choice(list(asks))
                rm.ask(name, "main", asks[name].shape, chance.randint(0, 6))
            case 4 if asks:
                rm.remove_application(asks.pop(chance.choice(list(asks))).application.id)
            case 5 | 6 if allocations:
                rm.at_boundary(chance.choice(allocations), now)
            case 7 if allocations:
                rm.release(chance.choice([each for each in allocations if each.releasing] or allocations))
            case 8 if rm.nodes:
                rm.set_schedulable(chance.choice(list(rm.nodes)), chance.random() < 0.7)
        rm.schedule(now)
        for node in rm.nodes.values():
            assert node.allocated == sum((each.granted for each in node.allocations.values()), Resources())
            assert node.allocated.fits_in(node.capacity)
            assert not any(asked.pending and node.admits(asked.shape) for asked in asks.values())
            assert all(reservation.ask.pending for reservation in node.reservations)
    for name in asks:
        rm.remove_application(name)
    assert all(not node.allocated[VCORE] and not node.allocated[MEMORY] for node in rm.nodes.values())
    assert all(not node.reservations for node in rm.nodes.values())
