"""Streams of si.v1.Scheduler that break, are replaced or carry nonsense."""

import socket

import pytest

from slotyard import limits
from slotyard.wire.v1 import si_pb2 as si
from tests.integration.si_client import METHODS, SILENCE, Heard, Manager, fails_with, jobmanager
from tests.network import Forwarder, port_of
from tests.si import (
    REQUIRED_NODE,
    application,
    ask,
    existing,
    node,
    release,
    removal,
    request_for,
    resource,
    withdrawal,
)
from tests.support import until

ALLOCATIONS = "UpdateAllocation"
LONG = "x" * 5_000_000
"""More than a client takes in one response."""


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    """Only the id `rm` is ever registered here."""
    with jobmanager(tmp_path_factory.mktemp("si")) as cluster:
        yield cluster


@pytest.fixture
def rm(running):
    """Its application waits for three allocations of the key k, and it has no node."""
    with Manager(running, "rm") as manager:
        manager.register().tell(application())
        manager.send(ask(count=3))
        yield manager


def read_allocations(stream, count):
    heard = Heard()
    while len(heard.new) < count:
        heard.add(stream.read())
    return heard


def test_responses_wait_while_there_is_no_stream(rm):
    for method in (ALLOCATIONS, "UpdateApplication"):
        rm.streams.pop(method).call.cancel()

    rm.tell(node())
    rm.tell(node(action="DECOMISSION"))

    heard = rm.hear()
    assert (heard.keys, heard.states) == (["k"] * 3, ["Starting", "Running", "Completing"])
    assert list(heard.ends) == [each.UUID for each in heard.new]
    assert rm.hear() == SILENCE


def test_a_half_closed_stream_listens_until_another_takes_over(rm):
    old = rm.streams.pop(ALLOCATIONS)
    old.half_close()
    rm.tell(node(cpus=1))
    assert read_allocations(old, 1).keys == ["k"]

    assert rm.hear(ALLOCATIONS) == SILENCE
    assert rm.send(node("n2")).keys == ["k"] * 2
    assert list(old.call) == []


def test_the_newest_stream_gets_the_responses_and_an_older_one_gets_them_back(rm):
    old = rm.streams.pop(ALLOCATIONS)
    rm.hear(ALLOCATIONS)
    assert rm.send(node(cpus=1)).keys == ["k"]

    rm.streams.pop(ALLOCATIONS).call.cancel()
    rm.streams[ALLOCATIONS] = old
    assert rm.send(node("n2")).keys == ["k"] * 2


def test_nothing_is_lost_or_repeated_as_streams_take_over_in_the_middle_of_a_flood(rm):
    count, streams = 4000, [rm.streams.pop(ALLOCATIONS)]
    rm.tell(node(cpus=count + 3))
    for _ in range(20):
        streams[-1].write(request_for("rm", ask(count=count // 20)))
        streams[-1].write(request_for("rm", ask(f"wrong-{len(streams)}", count=0)))
        streams[-1].half_close()
        streams.append(rm.open(ALLOCATIONS))
    heard = Heard()
    rm.streams[ALLOCATIONS] = streams.pop()
    until(lambda: rm.usage() == (count + 3, 0))
    rm.streams[ALLOCATIONS].write(request_for("rm"))

    for stream in streams:
        for response in stream.call:
            heard.add(response)
    rm.wait(lambda heard: len(heard.rejected) == 20, heard)

    assert len(heard.new) == len({each.UUID for each in heard.new}) == count + 3


def test_streams_cancelled_in_the_middle_of_a_flood_repeat_nothing(rm):
    heard = Heard()
    rm.tell(node(cpus=10_000))
    for _ in range(20):
        stream = rm.stream(ALLOCATIONS)
        stream.write(request_for("rm", ask(count=100), ask("wrong", count=0)))
        stream.write(request_for("rm", ask(count=100)))
        heard.add(stream.read())
        rm.streams.pop(ALLOCATIONS).call.cancel()
    rm.hear(into=heard)
    assert 0 < len(heard.new) == len({each.UUID for each in heard.new}) <= rm.usage()[0]


class Cable(Forwarder):
    def finish_request(self, near, client_address):
        self.near = near
        super().finish_request(near, client_address)


def test_responses_outlast_a_dropped_connection(running, rm):
    rm.streams.pop(ALLOCATIONS).half_close()
    with Cable(("127.0.0.1", port_of(running))) as cable, Manager(running, "rm", cable.address) as remote:
        assert remote.hear(ALLOCATIONS) == SILENCE
        until(lambda: open_streams(running) == 1)
        cable.near.shutdown(socket.SHUT_RDWR)
        with fails_with("UNAVAILABLE"):
            remote.streams[ALLOCATIONS].read()
        # What is written before the JobManager sees the connection end is beyond its help.
        until(lambda: open_streams(running) == 0)

    rm.tell(node())
    assert rm.hear(ALLOCATIONS).keys == ["k"] * 3


def open_streams(cluster):
    """How many allocation streams the JobManager's log last showed."""
    events = cluster.jobmanager.events("stream_closed")
    return next(
        (each["left"] for each in reversed(events) if each["responses"] == "AllocationResponse"), None
    )


@pytest.mark.parametrize("half_closed", [False, True])
def test_a_stream_that_only_listens_is_the_sole_resource_managers(rm, half_closed):
    rm.streams.pop(ALLOCATIONS).call.cancel()
    listener = rm.open(ALLOCATIONS)
    if half_closed:
        listener.half_close()
    rm.tell(node())

    assert read_allocations(listener, 3).keys == ["k"] * 3
    assert rm.hear(ALLOCATIONS) == SILENCE


def test_a_stream_that_listened_belongs_to_whoever_it_then_names(running, rm):
    rm.streams.pop(ALLOCATIONS).call.cancel()
    stream = rm.open(ALLOCATIONS)
    rm.tell(node())
    read_allocations(stream, 3)

    with Manager(running, "local") as home:
        home.register().streams[ALLOCATIONS] = stream
        assert "[local]default has no application" in home.tell(ask()).rejected["k"]


@pytest.mark.parametrize(("kind", "method"), METHODS.items())
@pytest.mark.parametrize("rm_id", ["", "stranger", LONG], ids=["empty", "unknown", "long"])
def test_an_unregistered_id_fails_the_stream(rm, kind, method, rm_id):
    for stream in (rm.open(method), rm.stream(method)):
        stream.write(kind(rmID=rm_id))
        with fails_with("FAILED_PRECONDITION", "call RegisterResourceManager first"):
            stream.read()


def test_a_stream_serves_one_resource_manager(running, rm):
    with Manager(running, "local") as home:
        home.register()
    rm.stream(ALLOCATIONS).write(si.AllocationRequest(rmID="local"))
    with fails_with("INVALID_ARGUMENT", "open another for local"):
        rm.stream(ALLOCATIONS).read()


@pytest.mark.parametrize("rm_id", ["", "a]b", "[a", "a\x1b[2J", LONG], ids=lambda text: repr(text[:8]))
def test_an_illegal_id_cannot_register(running, rm_id):
    with Manager(running, rm_id) as manager, fails_with("INVALID_ARGUMENT", "rmID"):
        manager.register()


def test_every_call_needs_the_token(rm):
    rm.token = ()
    with fails_with("UNAUTHENTICATED"):
        rm.register()
    for method in METHODS.values():
        with fails_with("UNAUTHENTICATED"):
            rm.open(method).read()


def test_registrations_are_bounded_and_a_listener_must_then_say_whose_it_is(cluster):
    cluster.start_jobmanager()
    with Manager(cluster, "") as manager:
        for number in range(limits.RESOURCE_MANAGERS):
            manager.id = f"rm{number}"
            manager.register()
        manager.id = "one-more"
        with fails_with("FAILED_PRECONDITION", "which is the limit"):
            manager.register()
        for manager.id in ("local", "rm0"):
            manager.register()

        listener = manager.open(ALLOCATIONS)
        listener.half_close()
        with fails_with("INVALID_ARGUMENT", "rmID"):
            listener.read()


MANY = resource(**{f"r{number}": 1 for number in range(257)})
MALFORMED = {
    "nodeID is empty": node(""),
    "nodeID has 5,000,000 characters": node(LONG),
    "nodeID holds a character": node("n\x1b[2J"),
    "the amount of vcore is negative": node(cpus=-1),
    "the amount of memory is negative": node(occupiedResource=resource(memory=-(2**63))),
    "the attributes have": node(attributes={"a": LONG}),
    "UUID has": node(existingAllocations=[existing("u", UUID=LONG)]),
    "no resources": node(existingAllocations=[existing("u", cpus=0)]),
    "allocationKey holds": node(existingAllocations=[existing("u", allocationKey="\0")]),
    "applicationID is empty": application(""),
    "applicationID has": application(LONG),
    "queueName has": application("b", LONG),
    "has no partition": application("b", partitionName=LONG),
    "ugi.user holds": application("b", user="a\nb"),
    "1,025 groups": application("b", ugi=si.UserGroupInformation(user="ann", groups=["g"] * 1025)),
    "the tags have": application("b", tags={LONG: ""}),
    "is negative": application("b", placeholderAsk=resource(vcore=-1)),
    "allocationKey is empty": ask(""),
    "allocationKey has": ask(LONG),
    "has no application": ask(app=LONG),
    "maxAllocations is -1": ask(count=-1),
    "must be 1 to 100,000": ask(count=2**31 - 1),
    "a resource's name is empty": ask(resourceAsk=resource(**{"": 1})),
    "a resource's name has": ask(resourceAsk=resource(**{LONG: 1})),
    "257 resources": ask(resourceAsk=MANY),
    "taskGroupName has": ask(taskGroupName=LONG),
    "the required node holds": ask(tags={REQUIRED_NODE: "\x07"}),
    "a required label has": ask(tags={"slotyard/require/a": "b" * 600}),
}


def test_a_malformed_item_is_rejected_briefly_and_changes_nothing(rm):
    for cause, item in MALFORMED.items():
        heard = rm.send(item)
        (reason,) = heard.rejected.values()
        assert cause in reason and len(reason) < 500 and reason.isprintable()
        assert not (heard.accepted or heard.updated)
    assert rm.usage() == (0, 3)


def test_nonsense_that_has_no_answer_is_ignored(rm):
    rm.send(node(cpus=3))
    for item in (
        node(action=0),
        node(action=77),
        node(cpus=-1, action="UPDATE"),
        node(LONG, action="DECOMISSION"),
        removal(LONG),
        removal(partitionName="["),
        release(LONG),
        release(partitionName="[rm]"),
        withdrawal(LONG, kind=-1),
        withdrawal(app=""),
    ):
        assert rm.send(item) == SILENCE
    assert (rm.usage(), rm.queue().max.cpus) == ((3, 0), 3)


def test_extreme_numbers_are_taken_exactly(rm):
    most, when = 2**63 - 1, "yunikorn.apache.org/creationTime"
    huge = resource(disk=most)
    rm.send(*(node(name, schedulableResource=huge) for name in ("n1", "n2")))
    for name, timeout, created in (("a", most, "9" * 18), ("b", -most, "²"), ("c", 0, "-1")):
        added = application(name, executionTimeoutMilliSeconds=timeout, tags={when: created})
        assert rm.send(added).accepted == [name]

    top = si.Priority(priorityValue=2**31 - 1)
    heard = rm.send(
        ask("all", "a", count=3, resourceAsk=huge, priority=top, placeholder=True, taskGroupName="g")
    )

    assert [each.resourcePerAlloc for each in heard.new] == [huge] * 2
    assert rm.queue().allocated.named["disk"] == most


def test_bytes_that_are_no_request_end_only_their_stream(rm):
    raw = rm.channel.stream_stream(f"/si.v1.Scheduler/{ALLOCATIONS}")
    with fails_with("INVALID_ARGUMENT", "version 1.0.0"):
        list(raw(iter([b"\xff\xff\xff"]), metadata=rm.token, timeout=30))
    assert rm.send(node()).keys == ["k"] * 3
