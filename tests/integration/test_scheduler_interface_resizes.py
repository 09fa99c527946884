"""slotyard.v1.Resizes and the multiplier, for a resource manager that brings its own nodes."""

import math

import pytest

from slotyard.wire.v1 import resizes_pb2 as pb
from slotyard.wire.v1.jobs_pb2 import Size
from slotyard.wire.v1.queues_pb2 import GetApplicationRequest
from slotyard.wire.v1.queues_pb2_grpc import QueuesStub
from slotyard.wire.v1.resizes_pb2_grpc import ResizesStub
from tests.integration.si_client import Manager, fails_with, jobmanager
from tests.si import amounts, application, ask, node, release, resource

GIB = 2**30


class Resizing(Manager):
    def resize(self, app="app", keys=(), **size):
        request = pb.ResizeApplicationRequest(id=app, partition="[rm]default", keys=keys, size=Size(**size))
        return ResizesStub(self.channel).ResizeApplication(request, metadata=self.token, timeout=30)

    def watch(self, cluster="rm"):
        """Gives the orders one by one."""
        request = pb.WatchResizesRequest(cluster=cluster)
        self.watching = ResizesStub(self.channel).WatchResizes(request, metadata=self.token, timeout=30)
        return (order for batch in self.watching for order in batch.orders)

    def confirm(self, *orders, cluster="rm"):
        request = pb.ResizeOrders(cluster=cluster, orders=orders)
        ResizesStub(self.channel).ConfirmResizes(request, metadata=self.token, timeout=30)

    def application(self):
        request = GetApplicationRequest(id="app", partition="[rm]default")
        return QueuesStub(self.channel).GetApplication(request, metadata=self.token, timeout=30)

    def allocate(self, *arguments, **fields):
        (new,) = self.send(ask(*arguments, **fields)).new
        return new


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with jobmanager(tmp_path_factory.mktemp("si")) as cluster:
        yield cluster


@pytest.fixture
def rm(running):
    """With the node n1, of 4 CPUs and 8Gi, and the application app."""
    with Resizing(running, "rm") as manager:
        manager.register().tell(node(schedulableResource=resource(vcore=4000, memory=8 * GIB)))
        assert manager.tell(application()).accepted == ["app"]
        yield manager


def test_growth_is_charged_at_once_and_in_force_when_confirmed(rm):
    held, orders = rm.allocate(), rm.watch()

    (answer,) = rm.resize(cpus=3, memory=GIB).allocations

    order = next(orders)
    assert (order.uuid, order.vcore, order.memory) == (held.UUID, 3000, GIB)
    assert (answer.granted.cpus, answer.wanted.cpus, rm.usage()) == (1, 3, (3, 0))
    rm.confirm(order)
    (answer,) = rm.resize(cpus=3).allocations
    assert (answer.granted.cpus, answer.granted.memory, rm.usage()) == (3, GIB, (3, 0))


def test_shrinking_frees_nothing_until_it_is_confirmed(rm):
    rm.allocate("big", cpus=4)
    assert rm.send(ask("next", cpus=2)).new == []

    rm.resize(keys=["big"], factor=0.5)

    order = next(rm.watch())
    assert (order.vcore, rm.hear().new, rm.usage()) == (2000, [], (4, 2))
    rm.confirm(order)
    assert rm.wait(lambda heard: heard.new).keys == ["next"]
    assert rm.usage() == (4, 0)


def test_growth_waits_for_room_ahead_of_new_work(rm):
    rm.tell(application("other"))
    grower, other = rm.allocate("grower", cpus=1), rm.allocate(app="other", cpus=2)

    (answer,) = rm.resize(keys=["grower"], cpus=4).allocations

    assert (answer.granted.cpus, answer.wanted.cpus, rm.usage()[0]) == (1, 4, 3)
    assert rm.send(ask("late")).new == []
    assert rm.send(release(other.UUID, "other")).new == []
    order = next(rm.watch())
    assert (order.uuid, order.vcore, rm.usage()) == (grower.UUID, 4000, (4, 1))


def test_a_waiting_ask_is_resized(rm):
    assert rm.send(ask(cpus=64)).new == []

    with fails_with("FAILED_PRECONDITION", "4 CPUs"):
        rm.resize(cpus=128)
    rm.resize(cpus=2)

    (new,) = rm.wait(lambda heard: heard.new).new
    assert amounts(new.resourcePerAlloc) == {"vcore": 2000}


@pytest.mark.parametrize(("queue", "cpus", "bound"), [("default", 5, "4 CPUs"), ("small", 3, "2 CPUs")])
def test_what_could_never_fit_is_refused_with_the_bound(rm, queue, cpus, bound):
    rm.tell(application("bounded", f"root.{queue}"))
    rm.allocate(app="bounded")

    with fails_with("FAILED_PRECONDITION", bound):
        rm.resize("bounded", cpus=cpus)

    (answer,) = rm.resize("bounded", factor=1).allocations
    assert (answer.requested.cpus, answer.wanted.cpus, rm.usage()) == (1, 1, (1, 0))


def test_a_node_may_keep_the_memory(rm):
    rm.allocate(resourceAsk=resource(vcore=2000, memory=4 * GIB))
    rm.resize(cpus=1, memory=GIB)
    order = next(rm.watch())
    order.memory, order.refusal = 4 * GIB, "it uses 3Gi"

    rm.confirm(order)

    assert (rm.queue().allocated.cpus, rm.queue().allocated.memory) == (1, 4 * GIB)
    (shown,) = rm.application().allocations
    assert (shown.granted.memory, shown.refusal) == (4 * GIB, "it uses 3Gi")


def test_a_new_watch_gets_what_is_unconfirmed_and_a_stale_confirmation_is_ignored(rm):
    rm.allocate(cpus=4)
    rm.resize(cpus=3)
    stale = next(rm.watch())
    rm.watching.cancel()
    rm.resize(cpus=1)

    orders = rm.watch()
    assert next(orders) == stale
    rm.confirm(stale)
    latest = next(orders)
    rm.confirm(stale)

    assert (latest.vcore, latest.generation > stale.generation, rm.usage()) == (1000, True, (3, 0))
    rm.confirm(latest, latest, pb.ResizeOrder(uuid="gone", generation=1, vcore=1000))
    assert rm.usage() == (1, 0)


@pytest.mark.parametrize(
    "size",
    [
        {},
        {"cpus": 0},
        {"cpus": -1},
        {"cpus": math.nan},
        {"cpus": math.inf},
        {"memory": -1},
        {"factor": 0},
        {"factor": math.nan},
        {"factor": 1e300},
        {"factor": 2, "cpus": 1},
    ],
    ids=str,
)
def test_a_malformed_size(rm, size):
    rm.allocate()

    with fails_with("INVALID_ARGUMENT"):
        rm.resize(**size)

    assert rm.usage() == (1, 0)


def test_unknown_names(rm):
    rm.allocate()
    with fails_with("NOT_FOUND", "keys"):
        rm.resize(keys=["other"], cpus=1)
    with fails_with("NOT_FOUND", "nobody"):
        rm.resize("nobody", cpus=1)
    with fails_with("FAILED_PRECONDITION", "elsewhere"):
        next(rm.watch("elsewhere"))
    with fails_with("FAILED_PRECONDITION", "elsewhere"):
        rm.confirm(cluster="elsewhere")


@pytest.mark.parametrize("vcore", [-1000, 64_000])
def test_a_confirmation_cannot_claim_what_was_never_granted(rm, vcore):
    rm.allocate()
    rm.resize(cpus=2)
    order = next(rm.watch())
    order.vcore = vcore

    rm.confirm(order)

    assert rm.usage() == (1, 0) and rm.application().allocations[0].refusal


def test_the_multiplier_tag(rm):
    tag = "application.resource.multiplier"
    rm.tell(application("double", tags={tag: "2"}), application("capped", "root.small", tags={tag: "8"}))

    doubled = rm.allocate(app="double", resourceAsk=resource(vcore=500, memory=1024000000))

    assert amounts(doubled.resourcePerAlloc) == {"vcore": 1000, "memory": 2048000000}
    assert amounts(rm.allocate(app="capped").resourcePerAlloc) == {"vcore": 2000}
    assert rm.usage() == (3, 0)
    rm.resize("double", cpus=1)
    assert next(rm.watch()).vcore == 2000
    for bad in ("0.5", "nan", "two", "1001"):
        assert tag in rm.tell(application("wrong", tags={tag: bad})).rejected["wrong"]
