"""The calls by which a container's run becomes a job, and is followed to its end."""

import asyncio
from typing import Final, NamedTuple

import grpc

from slotyard.wire.channels import Metadata
from slotyard.wire.v1 import jobs_pb2, jobs_pb2_grpc, shim_pb2, shim_pb2_grpc

_BINDS_AT_ONCE: Final = 64


class Outcome(NamedTuple):
    succeeded: bool
    message: str


class Jobs:
    def __init__(self, channel: grpc.aio.Channel, metadata: Metadata) -> None:
        self._shim: shim_pb2_grpc.ShimAsyncStub = shim_pb2_grpc.ShimStub(channel)  # type: ignore[assignment]
        self._jobs: jobs_pb2_grpc.JobsAsyncStub = jobs_pb2_grpc.JobsStub(channel)  # type: ignore[assignment]
        self._metadata = metadata
        self._turns = asyncio.Semaphore(_BINDS_AT_ONCE)

    async def start(self, allocation: str, pod: str, container: str, run: int) -> int | None:
        """The job, or None if the pod or its allocation has gone."""
        request = shim_pb2.BindRequest(allocation=allocation, pod=pod, container=container, run=run)
        try:
            async with self._turns:
                return (await self._shim.Bind(request, metadata=self._metadata)).job
        except grpc.RpcError as error:
            if error.code() is not grpc.StatusCode.NOT_FOUND:
                raise
            return None

    async def outcome(self, job: int) -> Outcome:
        try:
            status = await self._jobs.WaitJob(jobs_pb2.GetJobRequest(id=job), metadata=self._metadata)
        except grpc.RpcError as error:
            if error.code() is not grpc.StatusCode.NOT_FOUND:
                raise
            return Outcome(False, error.details() or "")
        if status.state == jobs_pb2.JOB_STATE_FINISHED:
            return Outcome(True, "exit code 0")
        # The lines after the first offer flags of `slotyard run`.
        cause = status.failures[0].message if status.failures else status.error
        return Outcome(False, cause.partition("\n")[0])
