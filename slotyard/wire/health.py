"""Asks a daemon whether it is well. No token is sent."""

import ssl
from contextlib import suppress
from typing import Final

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from slotyard.errors import ClusterUnavailable, SlotyardError
from slotyard.wire import channels
from slotyard.wire.access import Access, is_loopback, join_address

_SECONDS: Final = 5


def check_health(target: Access) -> None:
    if not _is_serving(target):
        raise ClusterUnavailable(f"the JobManager at {target.address} is not serving")


def check_data_port(host: str, port: int) -> None:
    host = {"0.0.0.0": "127.0.0.1", "::": "localhost"}.get(host, host)
    address, serving = join_address(host, port), None
    if is_loopback(host):
        with suppress(SlotyardError):
            serving = _is_serving(Access(address, ""))
    if serving is None:
        try:
            # Only the JobManager is told a node's certificate. With no secret to send, any will do.
            certificate = ssl.get_server_certificate((host, port), timeout=_SECONDS)
        except OSError as error:
            raise ClusterUnavailable(
                f"the TaskManager at {address} does not answer: {error.strerror or error}\n"
                "start it, or check --data-port and --data-host"
            ) from None
        serving = _is_serving(Access(address, "", certificate))
    if not serving:
        raise ClusterUnavailable(f"the TaskManager at {address} is not connected to a JobManager")


def _is_serving(target: Access) -> bool:
    with channels.open_channel(target) as channel:
        try:
            answer = health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest(), timeout=_SECONDS
            )
        except grpc.RpcError as error:
            raise channels.to_error(error, target.address) from None
    return bool(answer.status == health_pb2.HealthCheckResponse.SERVING)
