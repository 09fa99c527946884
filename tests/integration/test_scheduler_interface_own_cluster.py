"""A plain gRPC client as the shim of the JobManager's own cluster, and restarts on either side."""

from contextlib import ExitStack

import pytest

from slotyard import Command
from slotyard.wire.v1 import shim_pb2, shim_pb2_grpc
from tests.cluster import Cluster
from tests.integration.si_client import SILENCE, Manager, fails_with
from tests.integration.yards import Yard
from tests.pods import container, pod
from tests.si import amounts, application, ask, existing, node, release, removal, request_for, resource
from tests.support import until


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("si"))
    try:
        yield cluster.start(taskmanagers=1, slots=2)
    finally:
        cluster.close()


@pytest.fixture
def connect(running):
    """Registers anew, on a connection of its own. What the test leaves behind is removed."""
    with ExitStack() as stack:

        def connect(rm_id="local"):
            return stack.enter_context(Manager(running, rm_id)).register()

        yield connect
        last = connect()
        last.send(removal())
        until(lambda: last.usage() == (0, 0))


def holding(shim, *asks):
    assert shim.send(application()).accepted == ["app"]
    return shim.send(*asks).new


def test_a_shim_shares_the_taskmanagers_and_the_queues_with_jobs(running, connect):
    shim, client = connect(), running.client()
    (held,) = holding(shim, ask(cpus=2))
    assert (held.nodeID, held.partitionName, held.queueName) == ("node1", "[local]default", "root.default")

    job = client.submit(Command(["true"], scratch=True))
    until(lambda: shim.usage() == (2, 1))
    name = f"job-{job.id}"
    assert "no application" in shim.send(ask(app=name), release(app=name)).rejected["k"]
    assert "kept for jobs" in shim.send(application(name), removal(name)).rejected[name]

    shim.send(release(held.UUID))
    assert job.wait(30).state == "FINISHED"
    assert shim.hear() == SILENCE


def test_it_can_neither_add_nodes_nor_touch_the_taskmanagers(connect):
    shim = connect()
    heard = shim.send(node(), node("node1", action="DECOMISSION"), node("node1", action="DRAIN_NODE"))
    assert "register under another id" in heard.rejected["n1"]
    assert len(holding(shim, ask(count=2))) == 2


def test_registering_again_replays_allocations_and_drops_waiting_asks(connect):
    held = holding(first := connect(), ask(count=3))

    second = connect()

    with fails_with("ABORTED"):
        first.streams["UpdateAllocation"].read()
    assert (second.hear().new, second.usage()) == (held, (2, 0))
    assert "of user ann" in second.send(application(user="bob")).rejected["app"]
    assert second.send(application()).accepted == ["app"]
    heard = second.send(release(held[0].UUID))
    assert (heard.ends, heard.new) == ({held[0].UUID: "STOPPED_BY_RM"}, [])


def test_the_first_response_is_the_replay_even_if_that_is_empty(connect):
    shim = connect()
    stream = shim.stream("UpdateAllocation")
    stream.write(request_for("local", ask()))
    assert not stream.read().ListFields()
    assert stream.read().rejected


def test_a_revocation_that_was_not_confirmed_is_announced_again(connect):
    shim = connect()
    holding(shim, ask("holder", placeholder=True, taskGroupName="g"))
    announced = shim.send(ask("real", taskGroupName="g")).released

    heard = connect().hear()

    assert (heard.keys, heard.released) == (["holder"], announced) and announced


def test_a_release_is_confirmed_once_its_process_has_ended_even_to_the_next_shim(running, connect, tmp_path):
    yard, shim = Yard(running), connect()
    script = "trap 'touch told' TERM; touch started; until [ -e end ]; do sleep 0.02; done"
    yard.apply(pod("app", container(script, workingDir=str(tmp_path))))
    key = yard.pod("app").key
    (held,) = holding(shim, ask(key))
    bind = shim_pb2.BindRequest(allocation=held.UUID, pod=key, container="main")
    shim_pb2_grpc.ShimStub(shim.channel).Bind(bind, metadata=shim.token)
    until((tmp_path / "started").exists)

    assert shim.send(removal()) == SILENCE
    until((tmp_path / "told").exists)
    second = connect()
    heard = second.send(application())
    assert (heard.new, heard.released, second.usage()) == ([held], [], (1, 0))

    (tmp_path / "end").touch()
    heard = second.wait(lambda heard: heard.released)
    assert (heard.ends, heard.states) == ({held.UUID: "STOPPED_BY_RM"}, ["Completing"])
    yard.delete("app")


def test_after_a_jobmanager_restart_the_own_cluster_is_replayed_and_another_recovers_by_itself(
    running, connect
):
    shim, other = connect(), connect("other")
    kept, released = holding(shim, ask(count=3, resourceAsk=resource(vcore=1000, memory=5)))[:2]
    (third,) = shim.send(release(released.UUID)).new
    other.send(node())
    (foreign,) = holding(other, ask())

    running.jobmanager.kill()
    running.jobmanager.start()
    running.await_nodes("node1")

    with Manager(running, "other") as unregistered, fails_with("FAILED_PRECONDITION"):
        unregistered.hear()
    shim, other = connect(), connect("other")
    replayed = shim.hear().new
    assert sorted(replayed, key=lambda each: int(each.UUID)) == [kept, third]
    assert amounts(kept.resourcePerAlloc) == {"vcore": 1000, "memory": 5}
    assert not shim.send(ask("next")).new
    (later,) = shim.send(release(kept.UUID)).new
    assert later.UUID not in (kept.UUID, released.UUID, third.UUID)

    assert other.hear() == SILENCE and other.send(application()).accepted
    assert other.send(node(existingAllocations=[existing(foreign.UUID)])).accepted
    fresh = {each.UUID for each in other.send(ask(count=4)).new}
    assert len(fresh - {foreign.UUID}) == 3


def test_a_taskmanager_that_stops_takes_its_allocations_along(running, connect):
    shim = connect()
    running.start_taskmanager("spare", "--slots", 3)
    (held,) = holding(shim, ask(cpus=3))

    running.taskmanagers["spare"].stop()

    heard = shim.wait(lambda heard: heard.released)
    assert heard.ends == {held.UUID: "STOPPED_BY_RM"} and "spare" in heard.released[0].message
    assert connect().hear().new == []
