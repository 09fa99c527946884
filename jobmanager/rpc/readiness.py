"""Turns calls away while a JobManager stands by, cannot be sure that it leads, or cannot save changes."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Final, TypeVar

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from jobmanager.rpc.contexts import Call
from jobmanager.runtime import Runtime
from slotyard.wire.channels import LEADER_KEY
from slotyard.wire.serving import HEALTH, refusal

_Request = TypeVar("_Request")
_Response = TypeVar("_Response")

_NOT_SERVING: Final = health_pb2.HealthCheckResponse(status=health_pb2.HealthCheckResponse.NOT_SERVING)
_PROOF_SECONDS: Final = 3
_NEED_ROOM: Final = frozenset(
    [
        "ApplyConfig",
        "ApplyManifests",
        "DeleteManifests",
        "CreateToken",
        "RotateTokens",
        "ResizeJob",
        "ResizeApplication",
        "SavepointJob",
    ]
)
"""Submissions see to it themselves. Cancelling and revoking hold at once, and are answered when saved."""


class NotServing(health_pb2_grpc.HealthServicer):  # type: ignore[misc]
    """A standby's health."""

    def __init__(self) -> None:
        self.closing = asyncio.Event()
        """Ends the watches, so that the port closes with no call cut short."""

    async def Check(self, request: object, context: object) -> object:
        return _NOT_SERVING

    async def Watch(self, request: object, context: Call) -> AsyncIterator[object]:
        yield _NOT_SERVING
        await self.closing.wait()
        await context.abort(grpc.StatusCode.UNAVAILABLE, "this JobManager no longer stands by")


class StandingBy(grpc.aio.ServerInterceptor):
    def __init__(self) -> None:
        self.leader = ""
        """Its address, if that is known."""

    async def intercept_service(
        self,
        continuation: Callable[
            [grpc.HandlerCallDetails], Awaitable["grpc.RpcMethodHandler[_Request, _Response] | None"]
        ],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> "grpc.RpcMethodHandler[_Request, _Response] | None":
        if handler_call_details.method.startswith(HEALTH):
            return await continuation(handler_call_details)
        return _not_leading(self.leader)


class Leading(grpc.aio.ServerInterceptor):
    """Holds each call until the JobManager is sure that it still leads. A full disk refuses some."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    async def intercept_service(
        self,
        continuation: Callable[
            [grpc.HandlerCallDetails], Awaitable["grpc.RpcMethodHandler[_Request, _Response] | None"]
        ],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> "grpc.RpcMethodHandler[_Request, _Response] | None":
        if not self._runtime.journal.leads():
            try:
                async with asyncio.timeout(_PROOF_SECONDS):
                    await self._runtime.leading()
            except TimeoutError:
                return _not_leading("")
        handler = await continuation(handler_call_details)
        # One with no serializer is a refusal already, and a stranger is told nothing more.
        if self._runtime.backlog.cause and handler and handler.response_serializer:
            name = handler_call_details.method.rpartition("/")[2]
            if name in _NEED_ROOM:
                return refusal(grpc.StatusCode.FAILED_PRECONDITION, self._runtime.refusal)
        return handler


def _not_leading(leader: str) -> "grpc.RpcMethodHandler[_Request, _Response]":
    where = f"the leader is at {leader}" if leader else "no leader is known"
    details = f"this JobManager is standing by, and {where}"
    return refusal(grpc.StatusCode.UNAVAILABLE, details, ((LEADER_KEY, leader),))
