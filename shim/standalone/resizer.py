"""Asks the core for the new sizes that applied manifests want, and tells the JobManager the answers."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Final

import grpc
import structlog

from shim.context import Context
from slotyard.manifests.model import Workload
from slotyard.wire.channels import Metadata
from slotyard.wire.v1 import jobs_pb2, resizes_pb2, resizes_pb2_grpc, shim_pb2_grpc
from slotyard.wire.v1 import shim_pb2 as pb

log = structlog.get_logger()

Flush = Callable[[], Awaitable[None]]
"""Returns once the core has every ask that has been sent."""

_REFUSALS: Final = (
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.NOT_FOUND,
)


@dataclass(frozen=True, slots=True)
class _Wanted:
    resize: pb.ManifestResize
    resized: Workload
    keys: list[str]
    """The pods that there are, without those that fewer replicas would remove."""


class Resizer:
    """A resize stays in the journal until it is answered, and asking for a size twice is harmless."""

    def __init__(self, channel: grpc.aio.Channel, metadata: Metadata, flush: Flush) -> None:
        self._core: resizes_pb2_grpc.ResizesAsyncStub = resizes_pb2_grpc.ResizesStub(channel)  # type: ignore[assignment]
        self._shim: shim_pb2_grpc.ShimAsyncStub = shim_pb2_grpc.ShimStub(channel)  # type: ignore[assignment]
        self._metadata = metadata
        self._flush = flush
        self._wanted: dict[str, _Wanted] = {}
        self._taken: dict[str, str] = {}
        """The id of each manifest's latest resize, which the JobManager lists until it has the answer."""
        self._due = asyncio.Event()

    def take_in(self, workload: Workload, stored: pb.StoredManifest) -> None:
        if not stored.resizes:
            self.forget(workload.name)
        elif self._taken.get(workload.name) != (first := stored.resizes[0]).id:
            resized = workload.resized(first.vcore, first.memory, first.replicas)
            keys = list(resized.pods(stored.revision))[: workload.replicas]
            self._wanted[workload.name] = _Wanted(first, resized, keys)
            self.wake()

    def forget(self, name: str) -> None:
        self._wanted.pop(name, None)
        self._taken.pop(name, None)

    def wake(self) -> None:
        self._due.set()

    async def run(self, context: Context, answered: Callable[[Iterable[str]], bool]) -> None:
        """`answered` tells whether the core has accepted these pods' application. Only then can it judge."""
        while True:
            await self._due.wait()
            self._due.clear()
            for name in list(self._wanted):
                if (wanted := self._wanted.get(name)) and answered(wanted.keys):
                    self._taken[name] = self._wanted.pop(name).resize.id
                    await self._resize(context, wanted)

    async def _resize(self, context: Context, wanted: _Wanted) -> None:
        # An ask that crossed the resize would keep the old size.
        context.pause_asks(wanted.keys)
        refusal = await self._request(context, wanted)
        context.resume_asks(wanted.keys, None if refusal else wanted.resized.template.ask)
        name, resize = wanted.resized.name, wanted.resize
        if refusal:
            log.warning("resize_refused", manifest=name, cause=refusal)
        else:
            log.info("pods_resized", manifest=name, vcore=resize.vcore, memory=resize.memory)
        report = pb.ReportResizeRequest(manifest=name, id=resize.id, refusal=refusal)
        await self._shim.ReportResize(report, metadata=self._metadata)

    async def _request(self, context: Context, wanted: _Wanted) -> str:
        """Why the core refuses, or nothing."""
        size = jobs_pb2.Size(cpus=wanted.resize.vcore / 1000, memory=wanted.resize.memory)
        application = wanted.resized.template.application.id
        await self._flush()
        keys = context.known_to_core(wanted.keys)
        while keys:
            request = resizes_pb2.ResizeApplicationRequest(id=application, keys=keys, size=size)
            try:
                await self._core.ResizeApplication(request, metadata=self._metadata)
                break
            except grpc.RpcError as error:
                if error.code() not in _REFUSALS:
                    raise
                refusal = error.details() or "the core gave no reason"
            # The refusal may be about a pod that has ended meanwhile.
            await self._flush()
            asked, keys = keys, context.known_to_core(keys)
            if keys == asked:
                return refusal
        return ""
