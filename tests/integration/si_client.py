"""A resource manager made of a plain gRPC client, which can tell that nothing more has been said."""

import json
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from queue import SimpleQueue

import grpc
import pytest

from slotyard.wire.access import read_access
from slotyard.wire.channels import metadata
from slotyard.wire.v1 import queues_pb2
from slotyard.wire.v1 import si_pb2 as si
from slotyard.wire.v1.queues_pb2_grpc import QueuesStub
from slotyard.wire.v1.si_pb2_grpc import SchedulerStub
from tests.cluster import Cluster
from tests.queues import queue
from tests.si import application, ask, node, request_for
from tests.support import until

MARK = "\tmark"
"""An id that is always rejected. Its rejection follows all that was due on that stream before."""
METHODS = {
    si.NodeRequest: "UpdateNode",
    si.ApplicationRequest: "UpdateApplication",
    si.AllocationRequest: "UpdateAllocation",
}
_MARKS = {"UpdateNode": node(MARK), "UpdateApplication": application(MARK), "UpdateAllocation": ask(MARK)}

_QUICK = {"properties": {"preemption.delay": "10ms"}}
QUEUES = [
    queue("default"),
    queue("small", max=2),
    queue("fair", properties={"application.sort.policy": "fair"}),
    queue("red", guaranteed=2, **_QUICK),
    queue("blue", guaranteed=2, **_QUICK),
]


def queues_text(*partitions):
    """Everyone but mallory may use the same queues in each partition."""
    root = queue("root", submitacl="ann,bob", queues=QUEUES)
    return json.dumps({"partitions": [{"name": name, "queues": [root]} for name in partitions]})


@contextmanager
def jobmanager(directory):
    """With no TaskManager, and the partitions `default` and `gpu`."""
    (directory / "queues.yaml").write_text(queues_text("default", "gpu"))
    cluster = Cluster(directory)
    try:
        cluster.start_jobmanager("--queues", directory / "queues.yaml")
        yield cluster
        assert cluster.jobmanager.process.poll() is None
    finally:
        cluster.close()


@contextmanager
def fails_with(code, text=""):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert (caught.value.code().name, text in caught.value.details()) == (code, True), caught.value


@dataclass
class Heard:
    new: list = field(default_factory=list)
    released: list = field(default_factory=list)
    releasedAsks: list = field(default_factory=list)
    accepted: list = field(default_factory=list)
    """Ids."""
    rejected: dict = field(default_factory=dict)
    """Reasons by key or id."""
    updated: list = field(default_factory=list)

    def add(self, response):
        for described, items in response.ListFields():
            if described.name == "rejected":
                self.rejected |= {_id_of(each): each.reason for each in items}
            else:
                getattr(self, described.name).extend(
                    map(_id_of, items) if described.name == "accepted" else items
                )

    @property
    def keys(self):
        return sorted(each.allocationKey for each in self.new)

    @property
    def states(self):
        return [each.state for each in self.updated]

    @property
    def ends(self):
        return {each.UUID: si.TerminationType.Name(each.terminationType) for each in self.released}


SILENCE = Heard()


def _id_of(item):
    return getattr(item, item.DESCRIPTOR.fields_by_number[1].name)


class Stream:
    def __init__(self, method, token):
        self._requests = SimpleQueue()
        self.call = method(iter(self._requests.get, None), metadata=token, timeout=100)
        self.call.add_done_callback(lambda _: self.half_close())

    def write(self, request):
        self._requests.put(request)

    def read(self):
        return next(self.call)

    def half_close(self):
        self._requests.put(None)


class Manager:
    """Its channel has gRPC's default settings, the limit of 4 MiB on a response included."""

    def __init__(self, cluster, rm_id, address=None):
        self.id, self.streams = rm_id, {}
        access = read_access(cluster.access)
        access = replace(access, address=address or access.address)
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        self.channel = grpc.insecure_channel(access.address, options)
        self.stub, self.token = SchedulerStub(self.channel), metadata(access)
        self._queues = QueuesStub(self.channel)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.channel.close()

    def register(self):
        request = si.RegisterResourceManagerRequest(rmID=self.id, policyGroup="queues")
        self.stub.RegisterResourceManager(request, metadata=self.token, timeout=30)
        self.streams = {}
        return self

    def open(self, method):
        return Stream(getattr(self.stub, method), self.token)

    def stream(self, method):
        if method not in self.streams:
            self.streams[method] = self.open(method)
        return self.streams[method]

    def send(self, *items):
        """Sends one request, and returns everything that the core has had to say by the time it is done."""
        request = request_for(self.id, *items)
        first = METHODS[type(request)]
        self.stream(first).write(request)
        return self.hear(first, *(method for method in _MARKS if method != first))

    def tell(self, *items):
        """Like `send`, but it leaves the other streams alone."""
        request = request_for(self.id, *items)
        self.stream(METHODS[type(request)]).write(request)
        return self.hear(METHODS[type(request)])

    def hear(self, *methods, into=None):
        heard = into or Heard()
        for method in methods or _MARKS:
            self.stream(method).write(request_for(self.id, _MARKS[method]))
            while heard.rejected.pop(MARK, None) is None:
                heard.add(self.streams[method].read())
        return heard

    def wait(self, condition, heard=None):
        """Goes on from `heard`, until the condition holds of all that has been said."""
        heard = heard or Heard()
        until(lambda: condition(self.hear(into=heard)))
        return self.hear(into=heard)

    def queue(self, name="root", partition="default"):
        found = self._queues.ListQueues(queues_pb2.ListQueuesRequest(), metadata=self.token).queues
        (one,) = (each for each in found if (each.partition, each.name) == (f"[{self.id}]{partition}", name))
        return one

    def usage(self, name="root", partition="default"):
        """CPUs allocated, and pending."""
        found = self.queue(name, partition)
        return found.allocated.cpus, found.pending.cpus

    def apply(self, text):
        assert self._queues.ApplyConfig(queues_pb2.Config(text=text), metadata=self.token).applied
