"""The si.v1.Scheduler service: registrations, and the streams of each resource manager."""

import asyncio
from collections.abc import Callable
from typing import Final, TypeVar

import grpc
import structlog

from jobmanager.core.decisions import Allocated, Decision, Revoked, StateChanged, application_in
from jobmanager.core.objects import Allocation
from jobmanager.rpc.contexts import Call, Stream, as_status
from jobmanager.rpc.resource_manager import ResourceManager
from jobmanager.rpc.si_outbox import Outbox
from jobmanager.runtime import Runtime
from jobmanager.scheduling.events import Now
from slotyard import limits
from slotyard.daemon import first_to_end
from slotyard.errors import InvalidRequest, Refused
from slotyard.wire.checks import check_name
from slotyard.wire.v1 import si_pb2 as pb
from slotyard.wire.v1 import si_pb2_grpc

log = structlog.get_logger()

_Request = TypeVar("_Request", pb.AllocationRequest, pb.ApplicationRequest, pb.NodeRequest)
_Response = TypeVar("_Response")

_SILENCE_SECONDS: Final = 0.5


class ResourceManagers:
    def __init__(self, runtime: Runtime) -> None:
        self.by_id: dict[str, ResourceManager] = {}
        self._runtime = runtime
        self._dispatcher = runtime.dispatcher
        self._revoked: dict[Allocation, Revoked] = {}
        """In the JobManager's own cluster, for a shim that registers again before it has confirmed them."""
        self._dispatcher.shim_listeners.append(self._hear)

    def register(self, rm_id: str) -> None:
        check_name("rmID", rm_id)
        if not rm_id or "[" in rm_id or "]" in rm_id:
            raise InvalidRequest("rmID must not be empty, nor hold a square bracket")
        if rm_id not in self.by_id and len(self.by_id) >= limits.RESOURCE_MANAGERS:
            raise Refused(f"{limits.RESOURCE_MANAGERS} resource managers have registered, which is the limit")
        journal, rm = self._runtime.journal, self._dispatcher.rm
        manager = ResourceManager(rm_id, self._dispatcher, f"{journal.id}-{journal.epoch}-")
        with self._runtime.event() as now:
            if old := self.by_id.pop(rm_id, None):
                old.close()
            if old and not old.own_cluster:
                rm.remove_cluster(rm_id)
            # What has been decided so far is none of the new registration's business.
            self._dispatcher.place(now)
            self.by_id[rm_id] = manager
            if manager.own_cluster:
                manager.replay([each for each in self._revoked.values() if each.allocation.live])
            else:
                rm.add_cluster(rm_id)
        log.info("resource_manager_registered", cluster=rm_id, again=old is not None)

    def uuid_of(self, allocation: Allocation) -> str:
        manager = self.by_id.get(_cluster_of(allocation.application.partition))
        return manager.uuids.get(allocation, "") if manager else ""

    def _hear(self, decision: Decision, now: Now) -> None:
        cluster = _cluster_of(application_in(decision).partition)
        if cluster == self._dispatcher.cluster_id:
            _log_decision(decision)
            if isinstance(decision, Revoked):
                self._revoked = {each: why for each, why in self._revoked.items() if each.live}
                self._revoked[decision.allocation] = decision
        if manager := self.by_id.get(cluster):
            manager.hear(decision, now)


class SchedulerService(si_pb2_grpc.SchedulerServicer):
    def __init__(self, runtime: Runtime, managers: ResourceManagers) -> None:
        self._runtime = runtime
        self._managers = managers

    async def RegisterResourceManager(
        self, request: pb.RegisterResourceManagerRequest, context: Call
    ) -> pb.RegisterResourceManagerResponse:
        async with as_status(context):
            self._managers.register(request.rmID)
            return pb.RegisterResourceManagerResponse()

    async def UpdateAllocation(  # type: ignore[override]
        self, request_iterator: object, context: Stream[pb.AllocationRequest, pb.AllocationResponse]
    ) -> None:
        await self._serve(context, lambda manager: manager.allocations, ResourceManager.update_allocations)

    async def UpdateApplication(  # type: ignore[override]
        self, request_iterator: object, context: Stream[pb.ApplicationRequest, pb.ApplicationResponse]
    ) -> None:
        await self._serve(context, lambda manager: manager.applications, ResourceManager.update_applications)

    async def UpdateNode(  # type: ignore[override]
        self, request_iterator: object, context: Stream[pb.NodeRequest, pb.NodeResponse]
    ) -> None:
        await self._serve(context, lambda manager: manager.nodes, ResourceManager.update_nodes)

    async def _serve(
        self,
        stream: Stream[_Request, _Response],
        outbox_of: Callable[[ResourceManager], Outbox[_Response]],
        update: Callable[[ResourceManager, _Request, Now], None],
    ) -> None:
        async with as_status(stream):
            first = asyncio.ensure_future(stream.read())
            try:
                manager, named = await self._whose(first)
                outbox = outbox_of(manager)
                outbox.streams.insert(len(outbox.streams) if named else 0, stream)
                outbox.notify()
                try:
                    await first_to_end(
                        self._receive(first, stream, manager, outbox, update),
                        self._send(stream, manager, outbox),
                    )
                finally:
                    outbox.streams.remove(stream)
                    outbox.notify()
            finally:
                first.cancel()
        if outbox.closed:
            await stream.abort(grpc.StatusCode.ABORTED, f"{manager.id} has registered again")

    async def _whose(self, first: "asyncio.Future[_Request]") -> tuple[ResourceManager, bool]:
        """The manager that the first request names. A stream that only listens is the only manager's."""
        managers = self._managers.by_id
        while True:
            await asyncio.wait([first], timeout=_SILENCE_SECONDS)
            if first.done() and first.result() is not grpc.aio.EOF:
                return self._named(first.result().rmID), True
            foreign = [each for each in managers.values() if not each.own_cluster]
            if len(foreign) == 1:
                return foreign[0], False
            if first.done():
                raise InvalidRequest("a stream starts with a request that holds its rmID")

    def _named(self, rm_id: str) -> ResourceManager:
        if rm_id not in self._managers.by_id:
            raise Refused(
                f"resource manager {rm_id[:256]!r} is not registered\ncall RegisterResourceManager first"
            )
        return self._managers.by_id[rm_id]

    async def _receive(
        self,
        first: "asyncio.Future[_Request]",
        stream: Stream[_Request, _Response],
        manager: ResourceManager,
        outbox: Outbox[_Response],
        update: Callable[[ResourceManager, _Request, Now], None],
    ) -> None:
        request = await first
        while request is not grpc.aio.EOF and not outbox.closed:
            if self._named(request.rmID) is not manager:
                raise InvalidRequest(f"this stream is {manager.id}'s; open another for {request.rmID}")
            with self._runtime.event() as now:
                self._runtime.dispatcher.rm.advance(now.steady)
                update(manager, request, now)
            while outbox.full and not outbox.closed:
                await outbox.changed()
            request = await stream.read()
        # It has no more to say, and listens on until another stream takes over.
        while not outbox.closed and stream not in outbox.streams[:-1]:
            await outbox.changed()

    async def _send(
        self, stream: Stream[_Request, _Response], manager: ResourceManager, outbox: Outbox[_Response]
    ) -> None:
        while not outbox.closed:
            if (response := outbox.take(stream)) is None:
                await outbox.changed()
                continue
            written = False
            try:
                if manager.own_cluster:
                    await self._runtime.durable()
                await stream.write(response)
                written = True
            finally:
                if not written:
                    outbox.put_back(response)


def _cluster_of(partition: str) -> str:
    return partition[1 : partition.index("]")]


def _log_decision(decision: Decision) -> None:
    application = application_in(decision)
    bound = log.bind(
        application=application.id, partition=application.partition, queue=application.queue.path
    )
    match decision:
        case StateChanged():
            bound.info("application_state", state=decision.state.value)
        case Allocated():
            pending = {queue.path: dict(queue.pending) for queue in application.queue.lineage}
            for each in decision.allocations:
                granted = dict(each.granted)
                bound.info(
                    "allocated", allocation=each.id, node=each.node.id, resources=granted, pending=pending
                )
        case Revoked():
            bound.info("allocation_revoked", allocation=decision.allocation.id, message=decision.message)
