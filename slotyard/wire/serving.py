"""A gRPC server on which every call but a health check needs the token."""

import hmac
from collections.abc import Awaitable, Callable
from typing import TypeVar

import grpc

from slotyard.errors import Refused
from slotyard.wire.access import join_address
from slotyard.wire.channels import SHARED_OPTIONS

_Request = TypeVar("_Request")
_Response = TypeVar("_Response")


class _TokenCheck(grpc.aio.ServerInterceptor):
    def __init__(self, token: Callable[[], str | None]) -> None:
        self._token = token

    async def intercept_service(
        self,
        continuation: Callable[
            [grpc.HandlerCallDetails], Awaitable["grpc.RpcMethodHandler[_Request, _Response] | None"]
        ],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> "grpc.RpcMethodHandler[_Request, _Response] | None":
        if not handler_call_details.method.startswith("/grpc.health.v1.Health/"):
            offered = dict(handler_call_details.invocation_metadata).get("authorization", "")
            scheme, _, token = str(offered).partition(" ")
            expected = self._token()
            if not (
                expected
                and scheme.lower() == "bearer"
                and hmac.compare_digest(token.encode(), expected.encode())
            ):
                # A streaming handler, so that the refusal comes before any request is read.
                return grpc.stream_stream_rpc_method_handler(_refuse)
        return await continuation(handler_call_details)


async def _refuse(requests: object, context: "grpc.aio.ServicerContext[object, object]") -> None:
    await context.abort(
        grpc.StatusCode.UNAUTHENTICATED,
        "the token is missing or wrong\n"
        "use this cluster's access file, or send `authorization: Bearer TOKEN`",
    )


def guarded_server(token: Callable[[], str | None]) -> grpc.aio.Server:
    options = [
        *SHARED_OPTIONS,
        ("grpc.so_reuseport", 0),
        ("grpc.http2.min_ping_interval_without_data_ms", 5000),
        ("grpc.http2.max_ping_strikes", 0),
        ("grpc.keepalive_permit_without_calls", 1),
    ]
    return grpc.aio.server(interceptors=[_TokenCheck(token)], options=options)


def listen(
    server: grpc.aio.Server, host: str, port: int, credentials: grpc.ServerCredentials | None, flag: str
) -> int:
    """Binds the port, and returns its number."""
    address = join_address(host, port)
    try:
        return (
            server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
        )
    except RuntimeError:
        raise Refused(
            f"cannot listen on {address}: the port is in use, or the address is not this machine's\n"
            f"choose another with {flag}"
        ) from None
