"""Turns the JobManager's manifests into pods, runs them in their allocations, and reports their phases."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Final

import grpc

from shim.context import Context
from shim.messages import Abandon, Admit, Allocation, Bind, Evict, Pod, ToBackend
from shim.standalone.jobs import Jobs
from shim.standalone.pod_run import PodRun, Run
from shim.standalone.resizer import Flush, Resizer
from slotyard.daemon import first_to_end
from slotyard.errors import InvalidRequest
from slotyard.manifests.encoding import decode
from slotyard.manifests.model import FINAL_PHASES, Phase, RestartPolicy, Template
from slotyard.wire.channels import Metadata
from slotyard.wire.v1 import shim_pb2 as pb
from slotyard.wire.v1 import shim_pb2_grpc

_CONNECT_SECONDS: Final = 60


@dataclass(slots=True)
class _Live:
    """A pod that has not ended."""

    template: Template
    has_started: bool = False
    """In an earlier allocation, or before a restart."""
    answered: bool = False
    """The core has accepted its application, or holds an allocation for it."""
    run: PodRun | None = None
    task: asyncio.Task[None] | None = None


class Standalone:
    own_nodes = False
    _context: Context

    def __init__(
        self, channel: grpc.aio.Channel, metadata: Metadata, cluster_id: str | None, flush: Flush
    ) -> None:
        self._stub: shim_pb2_grpc.ShimAsyncStub = shim_pb2_grpc.ShimStub(channel)  # type: ignore[assignment]
        self._metadata = metadata
        self._cluster_id = cluster_id
        self._jobs = Jobs(channel, metadata)
        self._resizer = Resizer(channel, metadata, flush)
        self._keys: dict[str, dict[str, str]] = {}
        """Each manifest's pods, ended or not."""
        self._live: dict[str, _Live] = {}
        self._earlier_runs: dict[str, dict[str, Run]] = {}
        self._reports: dict[str, pb.PodStatus] = {}
        self._report_due = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._failure: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()

    async def connect(self) -> str:
        self._changes = self._stub.WatchManifests(pb.WatchManifestsRequest(), metadata=self._metadata)
        async with asyncio.timeout(_CONNECT_SECONDS):
            first = await self._changes.read()
        if not isinstance(first, pb.ManifestChanges):
            raise ConnectionError
        self._first = first
        if self._cluster_id not in (None, first.cluster_id):
            raise InvalidRequest(
                f"--cluster-id is {self._cluster_id}, but the JobManager's is {first.cluster_id}\n"
                "leave the flag out, or start the JobManager with the same --cluster-id"
            )
        return first.cluster_id

    async def recover(self, context: Context) -> None:
        self._context = context
        listed = await self._stub.ListBindings(pb.ListBindingsRequest(), metadata=self._metadata)
        for each in listed.bindings:
            self._earlier_runs.setdefault(each.allocation, {})[each.container] = Run(each.run, each.job)
        self._take_in(self._first)
        self._first.Clear()

    async def run(self) -> None:
        try:
            resizing = self._resizer.run(self._context, self._are_answered)
            await first_to_end(self._watch(), self._report(), resizing, self._until_failure())
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    def obey(self, instruction: ToBackend) -> None:
        key = instruction.allocation.key if isinstance(instruction, Bind) else instruction.key
        if (pod := self._live.get(key)) is None:
            return
        pod.answered = True
        self._resizer.wake()
        match instruction:
            case Admit():
                self._wait_or_fail(key, pod, "")
            case Bind(allocation):
                self._start(pod, allocation)
            case Evict(_, reason):
                # The JobManager stops the jobs, and holds the resources until they have ended.
                self._stop(pod)
                self._wait_or_fail(key, pod, reason)
            case Abandon(_, phase, reason):
                self._end(key, phase, reason)

    async def _watch(self) -> None:
        while isinstance(changes := await self._changes.read(), pb.ManifestChanges):
            self._take_in(changes)

    def _take_in(self, changes: pb.ManifestChanges) -> None:
        applied = [(decode(each.workload), each.revision) for each in changes.applied]
        wanted = {name: dict[str, str]() for name in changes.deleted}
        wanted |= {workload.name: workload.pods(revision) for workload, revision in applied}
        known = {name: self._keys.pop(name, {}) for name in wanted}
        # Removals come first, so that an application whose pods are all replaced starts afresh.
        for key in [key for name, keys in known.items() for key in keys if key not in wanted[name]]:
            if pod := self._live.pop(key, None):
                self._stop(pod)
            self._context.remove_pod(key)
        ended = {status.key for status in changes.pods if status.phase in FINAL_PHASES}
        started = {status.key for status in changes.pods if status.containers}
        admitted = {status.key for status in changes.pods}
        for workload, _ in applied:
            self._keys[workload.name], template = wanted[workload.name], workload.template
            for key, name in wanted[workload.name].items():
                if key not in known[workload.name] and key not in ended:
                    self._live[key] = _Live(template, key in started)
                    self._context.add_pod(Pod(key, name, template.application, template.ask, key in admitted))
        for name in changes.deleted:
            self._resizer.forget(name)
        for (workload, _), stored in zip(applied, changes.applied, strict=True):
            self._resizer.take_in(workload, stored)

    def _are_answered(self, keys: Iterable[str]) -> bool:
        return all(self._live[key].answered for key in keys if key in self._live)

    def _start(self, pod: _Live, allocation: Allocation) -> None:
        key, earlier = allocation.key, self._earlier_runs.pop(allocation.uuid, {})
        if not earlier and _is_spent(pod):
            self._wait_or_fail(key, pod, "")
            return
        self._set(key, Phase.RUNNING if earlier else Phase.PENDING, "it is starting", allocation.node)
        pod.run = PodRun(pod.template, allocation, earlier, self._jobs, partial(self._runs, allocation))
        pod.task = asyncio.create_task(self._follow(pod.run, allocation))
        pod.task.add_done_callback(self._reap)
        self._tasks.add(pod.task)

    async def _follow(self, run: PodRun, allocation: Allocation) -> None:
        outcome = await run.run()
        self._live[allocation.key].task = None
        phase = Phase.SUCCEEDED if outcome.succeeded else Phase.FAILED
        self._end(allocation.key, phase, outcome.message, allocation.node)

    def _runs(self, allocation: Allocation, message: str) -> None:
        self._context.pod_bound(allocation.key)
        self._set(allocation.key, Phase.RUNNING, message, allocation.node)

    def _stop(self, pod: _Live) -> None:
        if pod.task:
            pod.task.cancel()
        pod.has_started |= bool(pod.run and pod.run.has_started)
        pod.run = pod.task = None

    def _wait_or_fail(self, key: str, pod: _Live, reason: str) -> None:
        """For a pod with no allocation."""
        if _is_spent(pod):
            self._end(key, Phase.FAILED, reason or "it lost its allocation while no shim was connected")
        else:
            self._set(key, Phase.PENDING, reason)
            self._context.requeue_pod(key)

    def _end(self, key: str, phase: Phase, message: str, node: str = "") -> None:
        self._stop(self._live.pop(key))
        self._set(key, phase, message, node)

    def _set(self, key: str, phase: Phase, message: str, node: str = "") -> None:
        self._reports[key] = pb.PodStatus(key=key, phase=phase, node=node, message=message)
        self._report_due.set()

    async def _report(self) -> None:
        while True:
            await self._report_due.wait()
            self._report_due.clear()
            reports, self._reports = self._reports.values(), {}
            await self._stub.ReportPods(pb.ReportPodsRequest(pods=reports), metadata=self._metadata)
            # Only now that their ends are in the journal, or a restart would take them for lost.
            for status in reports:
                if status.phase in FINAL_PHASES and status.key not in self._live:
                    self._context.remove_pod(status.key, finished=True)

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) and not self._failure.done():
            self._failure.set_result(error)

    async def _until_failure(self) -> None:
        raise await self._failure


def _is_spent(pod: _Live) -> bool:
    return pod.has_started and pod.template.restart_policy is RestartPolicy.NEVER
