"""Resizes jobs and applications, and passes new sizes to the shims that bring their own nodes."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import suppress
from typing import Final

from jobmanager.access.authority import Authority
from jobmanager.access.callers import CALLER, Role
from jobmanager.core.decisions import Decision, Resized
from jobmanager.core.objects import Allocation, Application
from jobmanager.core.resizing import Change, covered_by
from jobmanager.execution.plan import JobId, JobPlan, VertexLabel
from jobmanager.rpc.contexts import Call, as_status
from jobmanager.rpc.job_lookup import find_application, find_vertex
from jobmanager.rpc.resource_manager import ResourceManager
from jobmanager.rpc.si_registrations import ResourceManagers
from jobmanager.rpc.streams import check_rescale
from jobmanager.rpc.views import allocation_status
from jobmanager.runtime import Runtime
from jobmanager.scheduling.admission import why_too_large
from jobmanager.scheduling.events import Now
from jobmanager.scheduling.scheduler import DefaultScheduler
from slotyard import limits
from slotyard.durations import format_duration
from slotyard.errors import InvalidRequest, NotFound, Refused
from slotyard.resources import MEMORY, VCORE, Resources
from slotyard.sizes import format_size
from slotyard.wire.checks import check_size
from slotyard.wire.v1 import jobs_pb2, resizes_pb2_grpc
from slotyard.wire.v1 import resizes_pb2 as pb
from slotyard.wire.values import seconds_of

_RECHECK_SECONDS: Final = 0.25
_ORDERS_PER_MESSAGE: Final = 1000


class ResizesService(resizes_pb2_grpc.ResizesServicer):
    def __init__(self, runtime: Runtime, managers: ResourceManagers, authority: Authority) -> None:
        self._rights, self._audit = authority.rights, authority.audit
        self._runtime = runtime
        self._dispatcher = runtime.dispatcher
        self._rm = runtime.dispatcher.rm
        self._managers = managers
        self._changed = asyncio.Event()
        self._unsent: list[dict[Allocation, None]] = []
        """For each WatchResizes stream."""
        self._dispatcher.shim_listeners.append(self._hear)

    async def resize_job(self, request: jobs_pb2.ResizeJobRequest) -> jobs_pb2.ResizeResponse:
        await self._rights.require_job(request.id, "resize it")
        job = self._dispatcher.jobs.get(JobId(request.id))
        if job is None or job.stopping:
            state = job.graph.state if job else (await self._runtime.stored_summary(request.id)).state
            raise Refused(f"job {request.id} is {state}, so there is nothing to resize")
        change = _change_from(request.size)
        numbers = _vertices_meant(request, job)
        labels = [job.graph.vertices[number].plan.label for number in numbers]
        parallelism, time_limit = _settings_from(request, job.graph.plan, labels)
        if not (change.names or parallelism or time_limit):
            raise InvalidRequest("give a new size: cpus, memory, factor, parallelism or time")
        if change.memory == 0 and any(label.memory_max for label in labels):
            raise Refused(f"the memory of job {request.id} grows from its request, so that cannot be 0")
        if parallelism and job.stream:
            check_rescale(job, parallelism)
        application, keys = job.holdings.application, job.ask_keys(numbers)
        assert application
        if change.names and (cause := self._rm.why_not_resize(application, change, keys)):
            raise Refused(cause)
        if (change.names or parallelism) and (
            cause := why_too_large(
                self._rm, self._runtime.dispatcher.prospects, job.graph, change, parallelism
            )
        ):
            raise Refused(cause)
        with self._runtime.event() as now:
            job.resize(numbers, change, parallelism, time_limit, now)
        asked = _described(request.size, parallelism, time_limit)
        self._audit.record(
            "resize", f"job {request.id}", asked + f", of {request.vertex}" * bool(request.vertex)
        )
        await self._runtime.durable()
        if request.wait:
            await self._runtime.until(
                request.id,
                lambda: (
                    _has_converged(application, keys) and (job.ended or not (parallelism and job.resizing))
                ),
            )
            if request.id not in self._dispatcher.jobs:
                raise Refused(f"job {request.id} ended as {job.graph.state} before the resize was complete")
        return await self._response(application, keys)

    async def ResizeApplication(
        self, request: pb.ResizeApplicationRequest, context: Call
    ) -> jobs_pb2.ResizeResponse:
        async with as_status(context):
            async with self._managers.turn():
                application = find_application(self._rm, request.id, request.partition)
                if not application.submission.job:
                    if CALLER.get().role is not Role.SHIM:
                        self._rights.require_application(application, "resize it")
                    self._resize(application, _change_from(request.size), frozenset(request.keys))
                    self._audit.record("resize", f"application {application.id}", _described(request.size))
            if job := application.submission.job:
                return await self.resize_job(
                    jobs_pb2.ResizeJobRequest(id=job, size=request.size, wait=request.wait)
                )
            keys = frozenset(request.keys)
            await self._until(lambda: not request.wait or _has_converged(application, keys))
            return await self._response(application, keys)

    async def WatchResizes(
        self, request: pb.WatchResizesRequest, context: Call
    ) -> AsyncIterator[pb.ResizeOrders]:
        async with as_status(context):
            manager = self._managers.with_own_nodes(request.cluster)
            unsent = dict.fromkeys(manager.known.uuids)
            sent: dict[str, int] = {}
            self._unsent.append(unsent)
            try:
                while self._managers.by_id.get(manager.id) is manager:
                    orders = [order for each in unsent if (order := _order_for(each, manager))]
                    orders = [order for order in orders if sent.get(order.uuid) != order.generation]
                    unsent.clear()
                    sent = {uuid: each for uuid, each in sent.items() if uuid in manager.known.by_uuid}
                    sent.update((order.uuid, order.generation) for order in orders)
                    for start in range(0, len(orders), _ORDERS_PER_MESSAGE):
                        yield pb.ResizeOrders(
                            cluster=manager.id, orders=orders[start : start + _ORDERS_PER_MESSAGE]
                        )
                    await self._until(
                        lambda: bool(unsent) or self._managers.by_id.get(manager.id) is not manager
                    )
            finally:
                self._unsent = [each for each in self._unsent if each is not unsent]
            raise Refused(f"{manager.id} has registered again\nwatch anew")

    async def ConfirmResizes(self, request: pb.ResizeOrders, context: Call) -> pb.ConfirmResizesResponse:
        async with as_status(context), self._managers.turn():
            known = self._managers.with_own_nodes(request.cluster).known.by_uuid
            with self._runtime.event():
                for order in request.orders:
                    if allocation := known.get(order.uuid):
                        in_force = Resources({VCORE: order.vcore, MEMORY: order.memory})
                        self._rm.confirm_size(allocation, order.generation, in_force, order.refusal[:1000])
            return pb.ConfirmResizesResponse()

    def _resize(self, application: Application, change: Change, keys: Collection[str]) -> None:
        if not change.names:
            raise InvalidRequest("give a new size: cpus, memory or factor")
        asks, allocations = covered_by(application, keys)
        if application.ended or not (asks or allocations):
            which = " with those keys" if keys else ""
            raise NotFound(f"application {application.id} holds and waits for nothing{which}")
        if cause := self._rm.why_not_resize(application, change, keys):
            raise Refused(cause)
        with self._runtime.event():
            self._rm.resize(application, change, keys)
            if application.partition == self._rm.home.name:
                self._dispatcher.home_shim.asks_resized(application, asks)

    async def _response(self, application: Application, keys: Collection[str]) -> jobs_pb2.ResizeResponse:
        held = covered_by(application, keys)[1]
        allocations = [allocation_status(each, self._managers.uuid_of(each)) for each in held]
        await self._runtime.durable()
        return jobs_pb2.ResizeResponse(allocations=allocations)

    async def _until(self, condition: Callable[[], bool]) -> None:
        """A release is no decision of the core's, so the condition is also looked at now and then."""
        await self._runtime.durable()
        while not condition():
            with suppress(TimeoutError):
                async with asyncio.timeout(_RECHECK_SECONDS):
                    await self._changed.wait()

    def _hear(self, decision: Decision, now: Now) -> None:
        if isinstance(decision, Resized):
            for unsent in self._unsent:
                unsent[decision.allocation] = None
            self._changed.set()
            self._changed = asyncio.Event()


def _change_from(size: jobs_pb2.Size) -> Change:
    check_size(size)
    return Change(
        round(size.cpus * 1000) if size.HasField("cpus") else None,
        size.memory if size.HasField("memory") else None,
        size.factor if size.HasField("factor") else None,
    )


def _described(size: jobs_pb2.Size, parallelism: int = 0, time_limit: float = 0) -> str:
    settings = (
        (size.HasField("cpus"), f"cpus {size.cpus:g}"),
        (size.HasField("memory"), f"memory {format_size(size.memory)}"),
        (size.HasField("factor"), f"factor {size.factor:g}"),
        (parallelism, f"parallelism {parallelism}"),
        (time_limit, f"time {format_duration(time_limit)}"),
    )
    return ", ".join(text for given, text in settings if given)


def _vertices_meant(request: jobs_pb2.ResizeJobRequest, job: DefaultScheduler) -> list[int]:
    plan = job.graph.plan
    if not request.vertex:
        every = range(len(plan.vertices))
        return [each for each in every if plan.dataflow or job.graph.vertices[each].unfinished] or list(every)
    if plan.dataflow:
        raise Refused(f"the operators of job {request.id} share their slots, so they are resized together")
    return [job.graph.number_of(find_vertex(request.id, plan, request.vertex).first)]


def _settings_from(
    request: jobs_pb2.ResizeJobRequest, plan: JobPlan, labels: Sequence[VertexLabel]
) -> tuple[int, float]:
    """The new parallelism and time limit, each 0 if it stays."""
    label, time_limit = plan.label, seconds_of(request.time_limit)
    if label.bound_to:
        raise Refused(
            f"job {request.id} runs a container of {label.application}\nresize its pod or Deployment, by name"
        )
    if request.HasField("parallelism") and request.parallelism < 1:
        raise InvalidRequest("parallelism must be 1 or more")
    if request.parallelism and (gang := next((each for each in labels if each.gang), None)):
        what = f"step {gang.name} of job {request.id}" if len(plan.vertices) > 1 else f"job {request.id}"
        raise Refused(f"{what} is a gang, whose {gang.gang} tasks all run at once")
    if (
        request.parallelism
        and plan.dataflow
        and plan.dataflow.slots_at_once > 1
        and not plan.dataflow.streaming
    ):
        raise Refused(f"job {request.id} has pipelined edges, so its tasks all run at once")
    if request.HasField("time_limit") and not 0 < time_limit <= limits.DURATION_SECONDS:
        raise InvalidRequest("time must be above zero, and at most ten years")
    return request.parallelism, time_limit


def _has_converged(application: Application, keys: Collection[str]) -> bool:
    return not any(each.resizing for each in covered_by(application, keys)[1])


def _order_for(allocation: Allocation, manager: ResourceManager) -> pb.ResizeOrder | None:
    uuid, size = manager.known.uuids.get(allocation), allocation.ordered
    if uuid is None or size is None:
        return None
    return pb.ResizeOrder(uuid=uuid, generation=allocation.generation, vcore=size[VCORE], memory=size[MEMORY])
