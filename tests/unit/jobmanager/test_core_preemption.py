"""Who is preempted, for whom, and that it ends."""

import pytest

from jobmanager.core.decisions import Recalled, Revoked
from jobmanager.core.victims import SOON
from tests.core import Core, audit, config, cpus, held, terms
from tests.queues import queue


def two_teams(a=None, b=None, **nodes):
    return Core(config(queue("a", a), queue("b", b)), **nodes)


def running(core, *sizes, queue="a", **others):
    asks = []
    for size in sizes:
        asks.append(core.ask(others.get("gang") or 1, terms(size, **others), queue=queue))
        core.schedule()
        assert held(asks[-1])
    return asks


def victims(core, rounds=50):
    """The asks that lose an allocation, each of which then asks again."""
    lost = [each.ask for _ in range(rounds) for each in core.comply(core.wait(31))]
    audit(core.partition)
    return lost


def test_one_indivisible_allocation_goes_once_and_the_room_goes_to_the_asker():
    core = two_teams(3, 5, n=8)
    (large,) = running(core, 4)
    running(core, 1, queue="b")
    asker = core.ask(1, terms(4), queue="b")
    assert victims(core, 1000) == [large]
    assert len(held(asker)) == 1


def test_nothing_goes_before_the_delay_and_the_victim_is_told_who_took_it():
    core = two_teams(b=1, n=1)
    running(core, 1)
    asker = core.ask(queue="b")
    assert not any(isinstance(each, Revoked) for each in core.wait(29))
    assert "it may preempt in 1 s" in core.why(asker).message
    (revoked,) = core.wait(1)
    assert "root.b" in revoked.message
    assert "being taken back" in core.why(asker).message
    assert core.wait(100) == []


@pytest.mark.parametrize("wanted", [terms(5), terms(3), terms(2, gang=4), terms(2, preempts=False)])
def test_hopeless_ask_evicts_nobody(wanted):
    core = Core(
        config(queue("a"), queue("b", 8), queue("c", properties={"preemption.policy": "disabled"})), m=4, n=4
    )
    running(core, 2, 2, queue="c")
    running(core, 2, 2)
    core.ask(wanted.gang or 1, wanted, queue="b")
    assert victims(core) == []


def test_needing_one_slot_evicts_the_newest_one_task():
    core = two_teams(b=4, m=2, n=2)
    asks = running(core, 1, 1, 1, 1)
    core.ask(queue="b")
    assert victims(core) == [asks[-1]]


def test_free_room_counts_so_only_the_shortfall_is_taken():
    core = two_teams(b=4, n=4)
    asks = running(core, 1, 1, 1)
    core.ask(1, terms(2), queue="b")
    assert victims(core) == [asks[-1]]


def test_one_victim_is_better_than_three_unless_it_is_far_too_large():
    core = two_teams(b=3, n=6)
    asks = running(core, 3, 1, 1, 1)
    core.ask(1, terms(3), queue="b")
    assert victims(core) == [asks[0]]

    core = two_teams(b=2, n=66)
    asks = running(core, 64, 1, 1)
    core.ask(1, terms(2), queue="b")
    assert victims(core) == [asks[2], asks[1]]


def test_gang_is_the_last_choice_and_goes_whole():
    core = two_teams(b=2, n=4)
    (single,) = running(core, 1)
    (gang,) = running(core, 1, gang=3)
    core.ask(queue="b")
    assert victims(core) == [single]
    core.ask(queue="b")
    assert victims(core) == [gang] * 3


def test_gang_preempts_for_all_its_members_at_once():
    core = two_teams(b=3, m=2, n=2)
    running(core, 1, 1, 1, 1)
    gang = core.ask(3, terms(gang=3), queue="b")
    assert len(victims(core)) == 3
    assert len(held(gang)) == 3


def test_queue_takes_only_up_to_its_guarantee_and_leaves_others_theirs():
    core = two_teams(5, 5, n=8)
    array = core.ask(100, queue="a")
    core.schedule()
    asker = core.ask(100, queue="b")
    victims(core)
    assert (len(held(array)), len(held(asker))) == (5, 3)


def test_slot_that_will_come_free_soon_is_recalled_and_stopped_only_if_it_is_late():
    core = Core(config(queue("a"), queue("b", 1, properties={"preemption.delay": "1s"})), n=2)
    (quick,) = running(core, 1)
    running(core, 1)
    core.wait(2)
    core.rm.at_boundary(held(quick)[0])
    core.ask(queue="b")
    core.schedule()
    assert core.wait(1) == [Recalled(held(quick)[0])]
    (revoked,) = core.wait(SOON)
    assert isinstance(revoked, Revoked) and revoked.allocation is held(quick)[0]


def test_guarantee_wins_over_room_held_for_another_queue_s_gang():
    core = two_teams(b=1, n=4)
    running(core, 1)
    core.ask(4, terms(gang=4), queue="a")
    core.wait(5)
    asker = core.ask(queue="b")
    assert victims(core) == []
    assert len(held(asker)) == 1


def test_nothing_is_preempted_for_applications_that_may_not_run():
    core = Core(config(queue("a"), queue("b", 4, maxapplications=1)), n=4)
    running(core, 1, 1, 1, 1)
    for _ in range(3):
        core.ask(queue="b")
    assert len(victims(core)) == 1


def test_user_limit_never_triggers_preemption():
    limits = [{"users": ["ann"], "maxresources": {"vcore": 2}}]
    core = Core(config(queue("a"), queue("b", 2), root={"limits": limits}), n=2)
    running(core, 1, 1)
    asker = core.ask(queue="b")
    assert victims(core) == []
    assert core.why(asker).reason == "user-limit"


def test_ask_tied_to_a_node_evicts_there_whatever_the_guarantees():
    core = two_teams(a=4, m=2, n=2)
    asks = running(core, 1, 1, 1, 1)
    pinned = core.ask(1, terms(node="m"), queue="b")
    assert victims(core) == [asks[2]]
    assert held(pinned)[0].node.id == "m"


@pytest.mark.parametrize(("enabled", "kept"), [(False, [6, 4]), (True, [4, 2])])
def test_lowered_maximum_stops_nothing_unless_asked_to(enabled, kept):
    def with_maximum(most):
        team = queue(
            "t", max=most, queues=[queue("a", 2), queue("b")], properties={"quota.preemption.delay": "10s"}
        )
        return config(team, preemption={"quotapreemptionenabled": enabled})

    core = Core(with_maximum(10))
    core.add_node("n", cpus(10))
    asks = [core.ask(6, queue="root.t.a"), core.ask(4, queue="root.t.b")]
    core.schedule()
    core.rm.configure(with_maximum(6))
    assert core.comply(core.wait(9)) == []
    victims(core)
    assert [len(held(ask)) for ask in asks] == kept


@pytest.mark.parametrize(("nodes", "victim", "stopped"), [(4, terms(4), 1), (16, terms(gang=4), 4)])
def test_room_that_one_victim_frees_serves_every_ask_that_fits_in_it(nodes, victim, stopped):
    core = two_teams(b=4, **{f"n{number}": 16 // nodes for number in range(nodes)})
    for _ in range(4):
        core.ask(victim.gang or 1, victim, queue="a")
    core.schedule()
    asker = core.ask(4, queue="b")
    assert len(victims(core)) == stopped
    assert len(held(asker)) == 4


def test_what_counts_is_the_guarantee_for_the_resource_that_is_short():
    def team(name, **guaranteed):
        return {"name": name, "resources": {"guaranteed": guaranteed}}

    core = Core(config(team("a", vcore=4, memory=4), team("b", vcore=6, fpga=1), queue("c")))
    core.add_node("n", cpus(8, memory=100, fpga=1))
    unguaranteed = core.ask(4, queue="c")
    core.schedule()
    core.ask(4, terms(resources={"memory": 10}), queue="a")
    core.schedule()
    core.ask(4, queue="b")
    assert set(victims(core)) == {unguaranteed}

    core = Core(config(team("a", vcore=4), team("b", vcore=4, fpga=1)))
    core.add_node("n", cpus(8, fpga=1))
    with_fpga = core.ask(1, terms(resources={"fpga": 1}), queue="a")
    core.schedule()
    core.ask(1, terms(resources={"fpga": 1}), queue="b")
    assert victims(core) == [with_fpga]


def test_guarantee_is_delivered_when_both_a_parent_s_maximum_and_the_nodes_are_full():
    team = queue("p", 4, 4, queues=[queue("x", 2), queue("y", 2)])
    core = Core(config(team, queue("a")), n1=2, n2=2, n3=2, n4=2)
    running(core, 1, 1, 1, 1, queue="root.p.y")
    running(core, 1, 1, 1, 1)
    asker = core.ask(1, terms(2), queue="root.p.x")
    victims(core)
    assert held(asker)


def test_hopeless_asks_keep_nobody_from_their_guarantee():
    unsorted = {"application.sort.priority": "disabled"}
    core = Core(config(queue("a"), queue("b", 50, properties=unsorted)), **{f"n{n}": 8 for n in range(500)})
    core.ask(4000, queue="a")
    core.schedule()
    for size in range(8, 0, -1):
        core.ask(1, terms(size, priority=-1), queue="b")
    asker = core.ask(queue="b")
    for _ in range(5):
        core.comply(core.wait(31))
    assert held(asker)
