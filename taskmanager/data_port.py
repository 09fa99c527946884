"""The TaskManager's own port. It listens on loopback, and says whether the node is connected."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from slotyard.errors import Refused
from slotyard.files import write_private
from slotyard.wire.serving import guarded_server, listen


class DataPort(health_pb2_grpc.HealthServicer):  # type: ignore[misc]
    def __init__(self, token: Callable[[], str | None]) -> None:
        self._connected = False
        self._server = guarded_server(token)
        health_pb2_grpc.add_HealthServicer_to_server(self, self._server)

    async def start(self, wanted: int, remembered: Path) -> int:
        """Listens on the port that is wanted or, for 0, on the same one as last time if that is free."""
        port = 0
        if not wanted:
            with suppress(OSError, ValueError, Refused):
                port = self._listen(int(remembered.read_text()))
        if not port:
            port = self._listen(wanted)
            write_private(remembered, f"{port}\n")
        await self._server.start()
        return port

    async def stop(self) -> None:
        await self._server.stop(grace=None)

    def set_connected(self, connected: bool) -> None:
        self._connected = connected

    async def Check(self, request: object, context: "grpc.aio.ServicerContext[object, object]") -> object:
        answer = health_pb2.HealthCheckResponse
        return answer(status=answer.SERVING if self._connected else answer.NOT_SERVING)

    def _listen(self, port: int) -> int:
        return listen(self._server, "127.0.0.1", port, None, "--data-port")
