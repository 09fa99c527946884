"""A resize against asks that are on their way, and against a core that refuses or goes away."""

import asyncio

import grpc
import pytest

from shim.context import Context
from shim.messages import Ask, Pod
from shim.standalone.resizer import Resizer
from slotyard.daemon import first_to_end
from slotyard.manifests.reading import read_manifests
from slotyard.wire.v1 import jobs_pb2, resizes_pb2_grpc, shim_pb2_grpc
from slotyard.wire.v1 import shim_pb2 as pb
from tests.pods import as_text, container, deployment

(WEB,) = read_manifests(as_text(deployment("web", 3, container(requests={"cpu": 1}))), "m").workloads
KEYS = list(WEB.pods("1"))


class World(resizes_pb2_grpc.ResizesServicer, shim_pb2_grpc.ShimServicer):
    """Two pods have asked. The third would ask just as the core gets the resize."""

    def __init__(self, *codes, ending=None):
        self.codes, self.ending, self.context, self.calls = list(codes), ending, Context(), []
        self.reported = asyncio.Event()
        for key in KEYS:
            self.context.add_pod(Pod(key, key, WEB.template.application, WEB.template.ask))
        self.context.take()
        self.context.application("web").accepted()
        self.context.take()
        self.context.application("web").ask_timed_out(KEYS[2])

    def asks(self):
        return [each.pod.ask.resources for each in self.context.take() if isinstance(each, Ask)]

    async def flush(self):
        self.calls.append("flush")

    async def ResizeApplication(self, request, context):
        self.calls.append((list(request.keys), request.size.cpus, self.asks()))
        if self.ending:
            self.context.remove_pod(self.ending)
        if self.codes:
            await context.abort(self.codes.pop(), "the bound")
        return jobs_pb2.ResizeResponse()

    async def ReportResize(self, request, context):
        self.refusal = request.refusal
        self.reported.set()
        return pb.ReportResizeResponse()

    async def resize(self):
        server = grpc.aio.server()
        shim_pb2_grpc.add_ShimServicer_to_server(self, server)
        resizes_pb2_grpc.add_ResizesServicer_to_server(self, server)
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        await server.start()
        try:
            async with grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
                resizer, wanted = (
                    Resizer(channel, (), self.flush),
                    pb.ManifestResize(id="2", vcore=500, replicas=3),
                )
                resizer.take_in(WEB, pb.StoredManifest(revision="1", resizes=[wanted]))
                await first_to_end(resizer.run(self.context, lambda _: True), self.reported.wait())
        finally:
            await server.stop(None)


def test_an_ask_waits_for_the_answer_and_has_the_new_size():
    asyncio.run((world := World()).resize())

    assert world.calls == ["flush", (KEYS[:2], 0.5, [])]
    assert (world.refusal, world.asks()) == ("", [{"vcore": 500}])


def test_after_a_refusal_it_has_the_old_size():
    asyncio.run((world := World(grpc.StatusCode.FAILED_PRECONDITION)).resize())

    assert (world.refusal, world.asks()) == ("the bound", [{"vcore": 1000}])


def test_a_pod_that_ends_meanwhile_does_not_cost_the_others_their_resize():
    asyncio.run((world := World(grpc.StatusCode.NOT_FOUND, ending=KEYS[0])).resize())

    assert (world.refusal, world.calls[-1][0]) == ("", KEYS[1:2])


def test_a_broken_connection_is_no_refusal():
    world = World(grpc.StatusCode.UNAVAILABLE)

    with pytest.raises(grpc.RpcError):
        asyncio.run(world.resize())

    assert not world.reported.is_set()
