"""The releases that the core starts over si.v1.Scheduler: placeholders, their timeouts, and preemption."""

import time

import pytest

from slotyard.wire.v1 import si_pb2 as si
from tests.integration.si_client import SILENCE, Manager, jobmanager
from tests.si import (
    REQUIRED_NODE,
    application,
    ask,
    existing,
    node,
    release,
    resource,
)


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


def gang(rm, members, style="Soft", timeout=60_000, **fields):
    """Adds the application `gang`, and asks for its placeholders."""
    total = resource(vcore=members * 1000)
    options = {"gangSchedulingStyle": style, "executionTimeoutMilliSeconds": timeout, **fields}
    assert rm.send(application("gang", placeholderAsk=total, **options)).accepted == ["gang"]
    return rm.send(ask("holder", "gang", count=members, placeholder=True, taskGroupName="workers"))


def member(key="real", **fields):
    return ask(key, "gang", taskGroupName="workers", **fields)


def test_a_real_ask_gets_its_placeholders_node_once_the_release_is_confirmed(rm):
    rm.send(node("n2"))
    placed = gang(rm, 2)
    assert [(each.placeholder, each.taskGroupName) for each in placed.new] == [(True, "workers")] * 2
    assert placed.states == ["Accepted", "Starting"]

    heard = rm.send(member(resourceAsk=resource(vcore=500)))
    (replaced,) = heard.released
    assert (replaced.terminationType, heard.new, rm.usage()[0]) == (si.PLACEHOLDER_REPLACED, [], 2)

    heard = rm.send(replaced)
    (real,) = heard.new
    assert real.nodeID == next(each.nodeID for each in placed.new if each.UUID == replaced.UUID)
    assert (real.allocationKey, real.placeholder, real.taskGroupName) == ("real", False, "workers")
    assert (heard.released, heard.states, rm.usage()) == ([], [], (1.5, 0))


def test_releasing_everything_spares_the_allocation_that_is_not_announced_yet(rm):
    gang(rm, 2)
    (replaced,) = rm.send(member()).released
    heard = rm.send(replaced, release(app="gang"))
    assert (heard.keys, len(heard.released), rm.usage()) == (["real"], 1, (1, 0))


def test_a_real_ask_larger_than_its_placeholders_times_them_out_and_goes_the_usual_way(rm):
    held = uuids(gang(rm, 4))
    heard = rm.send(member(cpus=2))
    assert (heard.ends, heard.new) == (dict.fromkeys(held, "TIMEOUT"), [])
    assert rm.send(*heard.released).keys == ["real"]


def test_asks_beyond_the_placeholders_go_the_usual_way(rm):
    gang(rm, 1)
    heard = rm.send(member(count=2))
    assert (heard.keys, list(heard.ends.values())) == (["real"], ["PLACEHOLDER_REPLACED"])


@pytest.mark.parametrize(
    ("style", "during", "after"),
    [("Hard", "Failing", "Failed"), ("Soft", "Resuming", "Accepted"), ("hard", "Resuming", "Accepted")],
)
def test_an_incomplete_gang_times_out_and_stays_charged_until_it_confirms(rm, style, during, after):
    heard = rm.wait(lambda heard: heard.released, gang(rm, 6, style, timeout=50))

    assert heard.ends == dict.fromkeys(uuids(heard), "TIMEOUT")
    assert [(each.allocationKey, each.terminationType) for each in heard.releasedAsks] == [
        ("holder", si.TIMEOUT)
    ]
    assert (heard.states, heard.updated[-1].message) == (["Accepted", during], "ResourceReservationTimeout")
    assert rm.usage() == (4, 0)

    assert rm.send(*heard.releasedAsks, *heard.released[1:]) == SILENCE
    last = rm.send(heard.released[0])
    assert (last.states, last.released, rm.usage()) == ([after], [], (0, 0))
    assert rm.send(member()).keys == ([] if after == "Failed" else ["real"])


def test_a_complete_gang_loses_only_its_unused_placeholders(rm):
    gang(rm, 3, "Hard", timeout=1000)
    heard = rm.wait(lambda heard: len(heard.released) == 3, rm.send(member()))

    # On a slow machine, the timeout may come before the real ask.
    assert list(heard.ends.values())[1:] == ["TIMEOUT"] * 2
    rm.send(*heard.released)
    assert "Failing" not in heard.states and rm.usage() == (1, 0)


def test_the_time_since_creation_counts_against_the_timeout(rm):
    tags = {"yunikorn.apache.org/creationTime": str(int(time.time()) - 3600)}
    heard = rm.wait(lambda heard: heard.released, gang(rm, 6, "Hard", timeout=0, tags=tags))
    assert heard.states[-1] == "Failing"


@pytest.mark.parametrize(("answer", "reply"), [("PREEMPTED_BY_SCHEDULER", []), ("STOPPED_BY_RM", ["red"])])
def test_a_victim_stays_charged_until_its_release_comes_back(rm, answer, reply):
    rm.send(application("red", "root.red"), application("blue", "root.blue"))
    (victim,) = uuids(rm.send(ask("willing", "red")))
    rm.send(ask("unwilling", "red", count=3, tags={"slotyard/allow-preempt-self": "false"}))

    heard = rm.wait(lambda heard: heard.released, rm.send(ask("owed", "blue")))
    assert (heard.ends, heard.new) == ({victim: "PREEMPTED_BY_SCHEDULER"}, [])
    assert "root.blue" in heard.released[0].message and rm.usage("root.red") == (4, 0)

    rm.send(ask("latecomer", "red", priority=si.Priority(priorityValue=-1)))
    heard = rm.send(release(victim, kind=answer))
    assert (heard.keys, [each.applicationID for each in heard.released]) == (["owed"], reply)


def test_an_ask_may_forgo_preemption(rm):
    rm.send(application("red", "root.red"), application("blue", "root.blue"))
    rm.send(ask("all", "red", count=4))
    meek = ask("meek", "blue", tags={"slotyard/allow-preempt-other": "false"})
    heard = rm.wait(lambda heard: heard.released, rm.send(meek, ask("bold", "blue")))
    assert len(heard.released) == 1
    assert rm.send(*heard.released).keys == ["bold"]


def test_a_required_node_is_used_and_cleared_whatever_the_queues(rm):
    rm.send(application("daemon"))
    rm.send(ask(count=4))
    rm.send(node("n2"))

    heard = rm.wait(
        lambda heard: heard.released, rm.send(ask("pinned", "daemon", tags={REQUIRED_NODE: "n1"}))
    )

    assert (list(heard.ends.values()), heard.new) == (["PREEMPTED_BY_SCHEDULER"], [])
    assert [(each.allocationKey, each.nodeID) for each in rm.send(*heard.released).new] == [("pinned", "n1")]


def test_a_recovered_placeholder_can_be_replaced(bare):
    bare.send(application("gang", placeholderAsk=resource(vcore=1000)))
    bare.send(
        node(existingAllocations=[existing("u", app="gang", placeholder=True, taskGroupName="workers")])
    )
    heard = bare.send(member())
    assert heard.ends == {"u": "PLACEHOLDER_REPLACED"}
    assert bare.send(*heard.released).keys == ["real"]
