"""The calls by which a container's run becomes a job, and is followed to its end."""

import asyncio
from typing import Final, NamedTuple

import grpc

from slotyard.wire.channels import Metadata
from slotyard.wire.v1 import shim_pb2, shim_pb2_grpc

_BINDS_AT_ONCE: Final = 64
_REFUSALS: Final = (
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
)


class Outcome(NamedTuple):
    succeeded: bool
    message: str


class CannotStart(Exception):
    """The JobManager refuses one container. Asking again would not help, and other pods are not concerned."""


class Jobs:
    def __init__(self, channel: grpc.aio.Channel, metadata: Metadata) -> None:
        self._shim: shim_pb2_grpc.ShimAsyncStub = shim_pb2_grpc.ShimStub(channel)  # type: ignore[assignment]
        self._metadata = metadata
        self._turns = asyncio.Semaphore(_BINDS_AT_ONCE)

    async def start(self, allocation: str, pod: str, container: str, run: int) -> int | None:
        """The job, or None if the pod or its allocation has gone."""
        request = shim_pb2.BindRequest(allocation=allocation, pod=pod, container=container, run=run)
        try:
            async with self._turns:
                return (await self._shim.Bind(request, metadata=self._metadata)).job
        except grpc.RpcError as error:
            if error.code() in _REFUSALS:
                raise CannotStart(f"container {container} cannot start: {error.details()}") from None
            if error.code() is not grpc.StatusCode.NOT_FOUND:
                raise
            return None

    async def outcome(self, pod: str, job: int) -> Outcome | None:
        """None if the pod has gone."""
        request = shim_pb2.WaitRunRequest(pod=pod, job=job)
        try:
            ended = await self._shim.WaitRun(request, metadata=self._metadata)
        except grpc.RpcError as error:
            if error.code() is not grpc.StatusCode.NOT_FOUND:
                raise
            return None
        return Outcome(ended.succeeded, ended.message)
