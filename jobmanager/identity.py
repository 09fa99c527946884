"""What a JobManager keeps the same across restarts: its ports, its token and its certificate."""

import asyncio
import secrets
import socket
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Final

import grpc
import structlog

from jobmanager.access.callers import Role
from jobmanager.access.own_tokens import DAEMON_ROLES, daemon_token, own_token_document
from slotyard.digits import number_in
from slotyard.errors import Refused
from slotyard.files import write_private
from slotyard.wire.access import Access, is_loopback, join_address, read_access, split_address
from slotyard.wire.serving import listen, own_certificate

log = structlog.get_logger()

KEPT_FILE: Final = "identity.json"
CERTIFICATE_FILE: Final = "tls.pem"
_WILDCARDS = ("0.0.0.0", "::")


class Identity:
    def __init__(
        self,
        state_dir: Path,
        host: str,
        advertise: str | None,
        port: int = 0,
        shared: Mapping[Role, Path] = {},
    ) -> None:
        """`shared` is for copies of its access files, for those who should not see the journal."""
        self.state_dir = state_dir
        self.standbys: tuple[str, ...] = ()
        self.listening = asyncio.Event()
        """Set once it has first listened."""
        self._interface, self._shared = host, shared
        self._host = (advertise or (socket.gethostname() if host in _WILDCARDS else host)).strip("[]")
        # Apart from the access file, which users may move, edit or delete.
        self._kept_file = state_dir / KEPT_FILE
        kept = read_access(self._kept_file) if self._kept_file.exists() else None
        self._port = port or (split_address(kept.address)[1] if kept else 0)
        self.dashboard_port = _port_in(kept.dashboard) if kept else 0
        self._published: Access | None = None
        self.token = kept.token if kept else secrets.token_hex(32)
        self.credentials: grpc.ServerCredentials | None = None
        self.pem = ""
        """The key and the certificate, if it uses TLS."""
        self._certificate = ""
        _warn_if_only_loopback(host)
        if not (is_loopback(host) and is_loopback(self._host)):
            self._load_certificate()

    @property
    def address(self) -> str:
        return join_address(self._host, self._port)

    @property
    def dashboard(self) -> str:
        return f"http{'s' * bool(self.credentials)}://{join_address(self._host, self.dashboard_port)}"

    @property
    def access(self) -> Access:
        return Access(self.address, self.token, self._certificate, self.standbys, self.dashboard)

    def document(self) -> bytes:
        return own_token_document(self.token, self.state_dir)

    def use_certificate(self, pem: str) -> None:
        """Takes the one that all JobManagers of a journal share in place of its own."""
        if pem != self.pem:
            write_private(self.state_dir / CERTIFICATE_FILE, pem)
            self._load_certificate()

    def listen(self, server: grpc.aio.Server) -> None:
        self._port = listen(server, self._interface, self._port, self.credentials, "--port or --host")
        if not self.listening.is_set():
            self.access.save(self._kept_file)
        self.listening.set()

    def publish(self) -> Access:
        """Writes the access files, unless it has already written the same."""
        if (access := self.access) == self._published:
            return access
        access.save(self._kept_file)
        for role in DAEMON_ROLES:
            self.for_daemon(role).save(self.state_dir / f"{role}-access.json")
        for role, file in self._shared.items():
            try:
                (self.for_daemon(role) if role in DAEMON_ROLES else access).save(file)
            except OSError as error:
                raise Refused(f"cannot write the access file {file}: {error.strerror}") from None
        # Last, so that an admin can repeat a rotation that stops short.
        access.save(self.state_dir / "access.json")
        self._published = access
        return access

    def for_daemon(self, role: Role) -> Access:
        return replace(self.access, token=daemon_token(self.token, role))

    def rotate(self) -> None:
        self.token = secrets.token_hex(32)
        try:
            self.publish()
        except OSError as error:
            raise Refused(
                f"cannot write the access files in {self.state_dir}: {error.strerror}\n"
                "mend that, and rotate again"
            ) from None

    def _load_certificate(self) -> None:
        file = self.state_dir / CERTIFICATE_FILE
        self.credentials, self._certificate = own_certificate(file, self._host)
        self.pem = file.read_text()


def _warn_if_only_loopback(host: str) -> None:
    """Debian maps a machine's own name to 127.0.1.1, so listening on that name shuts other machines out."""
    if is_loopback(host):
        return
    try:
        addresses = {str(found[4][0]) for found in socket.getaddrinfo(host, None)}
    except (OSError, UnicodeError):
        return  # Binding fails next, and says so.
    if all(map(is_loopback, addresses)):
        log.warning(
            "host_is_only_loopback",
            cause=f"{host} is {', '.join(sorted(addresses))} here, which no other machine can reach",
            way_out=f"use --host 0.0.0.0 --advertise {host}",
        )


def _port_in(url: str) -> int:
    port = number_in(url.rpartition(":")[2]) or 0
    return port if port < 65536 else 0
