"""The protocol of si.v1.Scheduler, for a resource manager that brings its own nodes."""

import time

import pytest

from slotyard.wire.v1 import si_pb2 as si
from tests.integration.si_client import SILENCE, Manager, fails_with, jobmanager, queues_text
from tests.si import (
    amounts,
    application,
    ask,
    existing,
    node,
    release,
    removal,
    resource,
    withdrawal,
)

GPU = {"si/node-partition": "gpu"}


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with jobmanager(tmp_path_factory.mktemp("si")) as cluster:
        yield cluster


@pytest.fixture
def bare(running):
    with Manager(running, "rm") as manager:
        yield manager.register()


@pytest.fixture
def rm(bare):
    """With the node n1, of 4 CPUs, and the application app."""
    assert bare.tell(node()).accepted == ["n1"]
    assert bare.tell(application()).accepted == ["app"]
    return bare


def uuids(heard):
    return [each.UUID for each in heard.new]


def test_a_node_adds_to_the_maximum_of_its_partition(bare):
    heard = bare.send(
        node(), node("g1", 8, attributes=GPU), node(), node("n2", attributes={"si/node-partition": "tpu"})
    )

    assert heard.accepted == ["n1", "g1"]
    assert heard.rejected == {
        "n1": "there is already a node n1",
        "n2": 'cluster rm has no partition "tpu"; it has default, gpu',
    }
    assert (bare.queue().max.cpus, bare.queue(partition="gpu").max.cpus) == (4, 8)


def test_an_update_replaces_only_what_it_carries_and_evicts_nothing(rm):
    assert len(rm.send(ask(count=9)).new) == 4
    assert rm.send(node(cpus=1, action="UPDATE"), node("unknown", action="UPDATE")) == SILENCE
    assert (rm.usage(), rm.queue().max.cpus) == ((4, 5), 1)

    assert rm.send(node(cpus=None, action="UPDATE", occupiedResource=resource(vcore=2000))) == SILENCE
    assert len(rm.send(node(cpus=7, action="UPDATE")).new) == 1
    assert len(rm.send(node(cpus=None, action="UPDATE", occupiedResource=resource())).new) == 2
    assert rm.queue().max.cpus == 7


def test_what_is_occupied_at_creation_is_not_handed_out(bare):
    bare.send(node(occupiedResource=resource(vcore=3000)))
    bare.send(application())
    assert len(bare.send(ask(count=4)).new) == 1


def test_a_drained_node_takes_nothing_until_it_is_schedulable_again(rm):
    assert rm.send(*[node(action="DRAIN_NODE")] * 2) == SILENCE
    assert not rm.send(ask()).new
    assert rm.send(*[node(action="DRAIN_TO_SCHEDULABLE")] * 2).keys == ["k"]


def test_decommissioning_releases_allocations_whose_asks_do_not_return(rm):
    held = uuids(rm.send(ask(count=2)))
    rm.send(node("n2"))

    heard = rm.send(node(action="DECOMISSION"))

    assert (heard.ends, heard.new) == (dict.fromkeys(held, "STOPPED_BY_RM"), [])
    assert (rm.usage(), rm.queue().max.cpus) == ((0, 0), 4)


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        (application("b", partitionName="tpu"), 'no partition "tpu"'),
        (application("b", user=""), "ugi.user is empty"),
        (application("app"), "already an application app"),
        (application("b", user="mallory"), "mallory"),
        (application("b", "root.fair", placeholderAsk=resource(vcore=1)), "fifo"),
        (application("b", "root.small", placeholderAsk=resource(vcore=3000)), "maximum of queue root.small"),
        (application("b", "no such queue"), "cannot name a queue"),
    ],
)
def test_a_rejected_application_gets_a_reason_and_no_state(rm, wrong, cause):
    heard = rm.send(wrong)
    assert cause in heard.rejected[wrong.applicationID]
    assert not heard.accepted and not heard.updated


def test_each_change_of_state_is_reported_with_its_time(rm):
    before = time.time_ns()
    first = rm.send(ask())
    assert first.states == ["Accepted", "Starting"]
    assert all(before <= each.stateTransitionTimestamp <= time.time_ns() for each in first.updated)
    assert rm.send(ask("second")).states == ["Running"]
    assert rm.send(release()).states == ["Completing"]
    assert rm.send(ask("third")).states == ["Running"]


def test_removal_drops_asks_and_allocations_and_frees_the_id(rm):
    held = uuids(rm.send(ask(count=6)))

    heard = rm.send(removal(), removal("unknown"))

    assert (heard.ends, heard.states) == (dict.fromkeys(held, "STOPPED_BY_RM"), ["Completing", "Completed"])
    assert rm.usage() == (0, 0)
    assert "no application" in rm.send(ask()).rejected["k"]
    assert rm.send(application()).accepted == ["app"]


def test_a_request_adds_applications_before_it_removes_any(bare):
    heard = bare.send(removal(), application())
    assert (heard.accepted, heard.states[-1]) == (["app"], "Completed")


def test_allocations_share_their_asks_key_and_have_uuids_of_their_own(rm):
    heard = rm.send(ask(count=3))

    assert len(set(uuids(heard))) == 3
    for each in heard.new:
        assert (each.allocationKey, each.applicationID, each.nodeID) == ("k", "app", "n1")
        assert (each.partitionName, each.queueName) == ("[rm]default", "root.default")
        assert amounts(each.resourcePerAlloc) == {"vcore": 1000}


def test_a_known_key_is_replaced_and_its_allocations_stay(rm):
    rm.send(ask(count=9))
    assert rm.usage() == (4, 5)
    assert rm.send(ask(cpus=3, count=2)) == SILENCE
    assert rm.usage() == (4, 6)


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        (ask(partitionName="tpu"), 'no partition "tpu"'),
        (ask(partitionName="gpu"), 'no application "app"'),
        (ask(app="other"), 'no application "other"'),
        (ask(cpus=0), "no resources"),
        (ask(count=0), "maxAllocations is 0"),
    ],
)
def test_a_wrong_ask_is_rejected(rm, wrong, cause):
    assert cause in rm.send(wrong).rejected["k"]
    assert rm.usage() == (0, 0)


def test_an_ask_too_large_for_every_node_waits_and_is_passed(rm):
    heard = rm.send(ask("huge", cpus=9), ask("small"))
    assert (heard.keys, heard.rejected) == (["small"], {})
    assert rm.send(node("n2", 9)).keys == ["huge"]


def test_the_higher_priority_is_served_first_and_a_class_name_counts_as_zero(rm):
    priorities = {
        "low": si.Priority(priorityValue=-1),
        "named": si.Priority(priorityClassName="system-critical"),
        "high": si.Priority(priorityValue=1),
    }
    heard = rm.send(*(ask(key, priority=priority) for key, priority in priorities.items()))
    assert [each.allocationKey for each in heard.new] == ["high", "named", "low"]


def test_asks_are_withdrawn_by_key_or_all_at_once_but_not_by_an_acknowledgement(rm):
    rm.send(*(ask(key, cpus=5) for key in "abc"), ask("held"))

    assert rm.send(withdrawal("a"), withdrawal("b", kind="TIMEOUT"), withdrawal("unknown")) == SILENCE
    assert rm.usage() == (1, 10)
    assert rm.send(withdrawal()) == SILENCE
    assert rm.usage() == (1, 0)


def test_a_request_goes_from_asks_to_ask_releases_to_allocation_releases(rm):
    rm.send(ask("old", cpus=4))
    heard = rm.send(release(), withdrawal("dropped"), ask("dropped"), ask("kept"))
    assert (heard.keys, [each.allocationKey for each in heard.released]) == (["kept"], ["old"])


@pytest.mark.parametrize("kind", ["STOPPED_BY_RM", "UNKNOWN_TERMINATION_TYPE", 99])
def test_a_release_is_matched_by_uuid_alone_and_confirmed_once(rm, kind):
    first, _ = uuids(rm.send(ask(count=2)))

    (confirmed,) = rm.send(release(first, "other", kind), release("unknown")).released

    assert (confirmed.UUID, confirmed.terminationType) == (first, si.STOPPED_BY_RM)
    assert (confirmed.partitionName, confirmed.applicationID) == ("[rm]default", "app")
    assert confirmed.allocationKey == "k"
    assert rm.send(confirmed) == SILENCE
    assert rm.usage() == (1, 0)


def test_an_empty_uuid_frees_all_of_one_applications_allocations(rm):
    rm.send(application("other"))
    held = uuids(rm.send(ask(count=2)))
    rm.send(ask(app="other"))
    assert rm.send(release()).ends == dict.fromkeys(held, "STOPPED_BY_RM")
    assert rm.usage() == (1, 0)


def test_an_ask_may_require_a_nodes_attribute(rm):
    assert not rm.send(ask(tags={"slotyard/require/disk": "ssd"})).new
    assert [each.nodeID for each in rm.send(node("n2", attributes={"disk": "ssd"})).new] == ["n2"]


def test_existing_allocations_are_charged_beyond_the_maximum_and_not_echoed(bare):
    bare.send(application(queue="root.small"))
    orphan = existing("orphan", placeholder=True)

    heard = bare.send(node(existingAllocations=[existing("u1", cpus=2), existing("u2"), orphan]))

    assert (heard.accepted, heard.new, heard.states) == (["n1"], [], ["Accepted", "Starting", "Running"])
    assert bare.send(ask()) == SILENCE and bare.usage("root.small") == (3, 1)
    heard = bare.send(release("u1"), release("orphan"))
    assert (heard.ends, heard.keys) == ({"u1": "STOPPED_BY_RM"}, ["k"])


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        (existing(""), "UUID is empty"),
        (existing("good"), "another allocation has the UUID"),
        (existing("u", on="n9"), "not this node"),
        (existing("u", app="other"), 'no application "other"'),
    ],
)
def test_one_wrong_existing_allocation_rejects_the_whole_node(bare, wrong, cause):
    bare.send(application())
    heard = bare.send(node(existingAllocations=[existing("good"), wrong]))
    assert cause in heard.rejected["n1"]
    assert (heard.updated, bare.usage()) == ([], (0, 0))
    assert bare.send(node(existingAllocations=[existing("good")])).accepted == ["n1"]


def test_one_request_can_take_a_node_away_and_bring_it_back(rm):
    (uuid,) = uuids(rm.send(ask()))
    heard = rm.send(node(action="DECOMISSION"), node(existingAllocations=[existing(uuid)]))
    assert (heard.accepted, len(heard.released), rm.usage()) == (["n1"], 1, (1, 0))
    assert rm.send(release(uuid)).ends == {uuid: "STOPPED_BY_RM"}


def test_registering_again_wipes_the_cluster_in_silence_and_ends_the_old_streams(rm):
    before, old = uuids(rm.send(ask(count=5))), list(rm.streams.values())

    rm.register()

    assert (rm.hear(), rm.usage()) == (SILENCE, (0, 0))
    for stream in old:
        with fails_with("ABORTED", "registered again"):
            stream.read()
    assert rm.send(application()).accepted + rm.send(node()).accepted == ["app", "n1"]
    assert set(before).isdisjoint(uuids(rm.send(ask(count=4))))


def test_resource_managers_use_the_same_names_and_cannot_reach_each_other(running, rm):
    (uuid,) = uuids(rm.send(ask()))
    with Manager(running, "other") as other:
        other.register().send(node(cpus=2))
        other.send(application())
        assert len(other.send(ask(count=4)).new) == 2

        foreign = {"partitionName": "[rm]default"}
        assert list(other.send(ask("x", **foreign), release(uuid), release(**foreign)).rejected) == ["x"]
        assert list(other.send(removal(**foreign), application("y", **foreign)).rejected) == ["y"]
        other.send(node(action="DECOMISSION"))
        other.register()

    assert (rm.hear(), rm.usage()) == (SILENCE, (1, 0))


@pytest.mark.parametrize("name", ["gpu", "GPU", "[rm]gpu"])
def test_partitions_have_their_own_nodes_and_applications(rm, name):
    rm.send(node("g1", attributes={"si/node-partition": name}))
    rm.send(application(partitionName=name))
    (new,) = rm.send(ask(partitionName=name)).new
    assert (new.nodeID, new.partitionName) == ("g1", "[rm]gpu")
    assert (rm.usage(partition="gpu"), rm.usage()) == ((1, 0), (0, 0))


def test_a_partition_that_leaves_the_file_takes_its_nodes_and_applications_along(rm):
    rm.send(node("g1", attributes=GPU))
    rm.send(application("trainer", partitionName="gpu"))
    held = uuids(rm.send(ask(app="trainer", count=5, partitionName="gpu")))
    rm.send(ask())

    rm.apply(queues_text("default"))
    try:
        heard = rm.hear()
        assert (heard.ends, heard.states[-1]) == (dict.fromkeys(held, "STOPPED_BY_RM"), "Completed")
        assert (
            "no partition" in rm.send(ask(app="trainer", partitionName="gpu"), *heard.released).rejected["k"]
        )
        assert rm.usage() == (1, 0)
    finally:
        rm.apply(queues_text("default", "gpu"))
    assert rm.send(node("g1", attributes=GPU)).accepted == ["g1"]
