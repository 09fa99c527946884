"""Large asks and gangs among small ones."""

import pytest

from jobmanager.core.reservations import DELAY, PATIENCE
from tests.core import Core, audit, config, held, terms
from tests.queues import queue


def seconds_until_granted(core, ask, small_queue="", backlog=1):
    """Under a steady flow of one-slot jobs of 2 s, which keeps all that it can get."""
    start, flow = (
        core.now,
        [each for each in core.partition.applications.by_id.values() if each is not ask.application],
    )
    while not held(ask) and core.now < start + 60:
        for application in flow:
            if any(core.now - each.since >= 2 for each in application.allocations.values()):
                core.rm.remove_application(application)
        flow = [each for each in flow if not each.ended]
        while sum(bool(each.pending) for each in flow) < backlog:
            flow.append(core.ask(queue=small_queue).application)
        core.wait(0.25)
        audit(core.partition)
    return core.now - start


def stagger(core, count, **application):
    for _ in range(count):
        core.ask(**application)
        core.wait(0.5)


@pytest.mark.parametrize("policy", ["fifo", "fair"])
@pytest.mark.parametrize("small_queue", ["default", "other"])
@pytest.mark.parametrize(
    ("nodes", "count", "wanted"),
    [({"a": 4}, 1, terms(4)), ({"a": 2, "b": 2}, 4, terms(gang=4)), ({"a": 2, "b": 2}, 2, terms(2, gang=2))],
)
def test_large_ask_starts_within_the_delay_and_one_small_job(policy, small_queue, nodes, count, wanted):
    core = Core(
        config(queue("default", properties={"application.sort.policy": policy}), queue("other")), **nodes
    )
    stagger(core, 4, queue=small_queue)
    assert seconds_until_granted(core, core.ask(count, wanted), small_queue, backlog=3) <= DELAY + 2.5


def test_job_waits_its_turn_for_quota_too_and_holds_no_node_meanwhile():
    core = Core(config(queue("default", max=4), queue("other")), a=8)
    stagger(core, 4)
    gang = core.ask(4, terms(gang=4))
    core.wait(DELAY)
    others = core.ask(4, queue="other")
    core.schedule()
    assert len(held(others)) == 4
    assert core.why(gang).reason == "queue-max"
    core.rm.remove_application(others.application)
    assert seconds_until_granted(core, gang) <= 2.5


def test_idle_room_is_shown_as_held_for_the_gang():
    core = Core(a=2, b=2)
    core.ask()
    gang = core.ask(4, terms(gang=4))
    core.wait(DELAY)
    small = core.ask()
    core.schedule()
    assert core.why(small).reason == "reserved"
    assert gang.application.id in core.why(small).message
    assert "3 would fit now" in core.why(gang).message


@pytest.mark.parametrize("wanted", [terms(gang=5), terms(gang=3, one_per_node=True), terms(3), terms(gang=4)])
def test_impossible_ask_reserves_nothing(wanted):
    core = Core(config(queue("default", max=3), queue("other")), a=2, b=2)
    core.ask()
    core.ask(wanted.gang or 1, wanted)
    core.wait(10)
    assert not core.partition.books.reservations


def test_two_gangs_never_each_hold_a_part():
    core = Core(a=2, b=2, c=2)
    first, second = core.ask(4, terms(gang=4)), core.ask(4, terms(gang=4))
    core.wait(10)
    assert (len(held(first)), len(held(second))) == (4, 0)
    core.rm.remove_node(held(first)[0].node)
    core.wait(1)
    assert held(second) == []
    assert first.pending == 0
    for allocation in held(first):
        core.rm.release(allocation)
    core.wait(1)
    assert sorted([len(held(first)), len(held(second))]) == [0, 4]


def test_equal_asks_reserve_nothing_so_a_later_one_of_higher_priority_goes_first():
    core = Core(a=2)
    running = core.ask(2)
    core.schedule()
    core.ask()
    core.wait(100)
    urgent = core.ask(1, terms(priority=5))
    core.rm.set_count(running, 1)
    core.rm.release(held(running)[0])
    core.schedule()
    assert len(held(urgent)) == 1


def test_gang_recalls_the_slots_of_an_array():
    core = Core(a=2, b=2)
    array = core.ask(100)
    core.schedule()
    gang = core.ask(3, terms(gang=3))
    core.wait(DELAY)
    for allocation in held(array):
        if core.rm.at_boundary(allocation):
            core.rm.release(allocation)
    core.schedule()
    assert (len(held(gang)), len(held(array))) == (3, 1)


def test_room_held_behind_something_that_never_ends_is_let_go_at_growing_intervals():
    core = Core(a=4)
    core.ask()
    core.ask(4, terms(gang=4))
    core.wait(DELAY)
    for patience in (PATIENCE, 2 * PATIENCE):
        small = core.ask()
        core.wait(patience - 1)
        assert held(small) == []
        core.wait(1)
        assert len(held(small)) == 1
        core.rm.remove_application(small.application)
        core.wait()


def test_gang_is_not_starved_of_a_seat_by_smaller_jobs():
    core = Core(config(queue("default", maxapplications=3)), a=4)
    stagger(core, 3)
    assert seconds_until_granted(core, core.ask(4, terms(gang=4)), backlog=3) <= DELAY + 4


@pytest.mark.parametrize("bound", [{}, {"max": 4}])
def test_higher_priority_passes_a_reservation(bound):
    core = Core(config(queue("default", **bound)), a=8 if bound else 4)
    core.ask()
    gang = core.ask(4, terms(gang=4))
    core.wait(DELAY)
    assert gang.gathering
    urgent = core.ask(1, terms(priority=1))
    core.wait()
    assert held(urgent)
    core.wait()
    assert gang.gathering


def test_nothing_is_held_for_a_gang_that_another_team_s_guarantee_leaves_no_room_for():
    core = Core(config(queue("a", 4), queue("b", 4)), m=4, n=4)
    array = core.ask(100, queue="a")
    core.schedule()
    gang = core.ask(6, terms(gang=6), queue="b")
    core.wait(100)
    assert not core.partition.books.reservations
    assert "until root.a needs less of its guarantee" in core.why(gang).message
    core.rm.set_count(array, 8)
    core.wait(1)
    assert gang.gathering
