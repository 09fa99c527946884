"""Checks the way to a cluster: its access file, its JobManagers and its dashboard. No token is sent."""

import http.client
import socket
import ssl
import stat
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from shlex import quote
from typing import Final
from urllib.parse import urlsplit

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from slotyard.errors import InvalidRequest, PermissionDenied
from slotyard.wire import channels
from slotyard.wire.access import Access, distinct, parse_addresses, split_address
from slotyard.wire.leader import TERM_KEY
from slotyard_cli.checkup.findings import Finding, Level
from slotyard_cli.interrupts import aside

SECONDS: Final = 3
DASHBOARD_SECONDS: Final = 20
"""A JobManager loads its web server for the first visitor, which is slow on a busy machine."""
_SEE_LOG: Final = "look at the JobManager's log"
_NEW_FILE: Final = "get a new access file from this cluster's admin"


class _Silent(Exception):
    pass


@dataclass(frozen=True, slots=True)
class _Answer:
    finding: Finding
    others: tuple[str, ...] = ()
    """The JobManagers that a leader names."""


def check_access_file(file: Path) -> Finding:
    mode = stat.S_IMODE(file.stat().st_mode)
    if mode & 0o027:
        message = f"{file} holds a token, and its mode {mode:03o} lets others at it"
        return Finding("access", Level.WARNING, message, f"chmod 600 {quote(str(file))}")
    return Finding("access", Level.OK, f"{file} is {'open to its group' if mode & 0o040 else 'private'}")


def check_jobmanagers(access: Access) -> list[Finding]:
    """While one of them answers, one that does not is only a warning."""
    answers = _ask_all(access, access.addresses)
    named = distinct(other for each in answers for other in each.others if other not in access.addresses)
    findings = [each.finding for each in (*answers, *_ask_all(access, named))]
    if all(each.level is Level.ERROR for each in findings):
        return findings
    return [replace(each, level=Level.WARNING) if each.level is Level.ERROR else each for each in findings]


def check_dashboard(url: str, ca: str) -> Finding:
    if not url:
        return Finding("dashboard", Level.NOT_CHECKED, "the access file names no dashboard")
    try:
        status = _get_health(url, ca)
    except ssl.SSLError:
        cause, fix = "does not have the access file's certificate", _NEW_FILE
    except _Silent:
        cause, fix = f"took the connection, and then timed out after {DASHBOARD_SECONDS} s", _SEE_LOG
    except OSError as error:
        cause, fix = _unreachable(error)
    except (http.client.HTTPException, ValueError):
        cause, fix = "is not a dashboard's address", _NEW_FILE
    else:
        if status == http.client.OK:
            return Finding("dashboard", Level.OK, f"{url} answers")
        cause, fix = f"answers /healthz with status {status}", _SEE_LOG
    return Finding("dashboard", Level.WARNING, f"{url} {cause}", fix)


def _get_health(url: str, ca: str) -> int:
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.netloc, timeout=DASHBOARD_SECONDS)
    if parts.scheme == "https":
        context = ssl.create_default_context(cadata=ca or None)
        context.check_hostname = not ca  # Only that one certificate is trusted, at any address.
        connection = http.client.HTTPSConnection(parts.netloc, timeout=DASHBOARD_SECONDS, context=context)
    socket.create_connection((connection.host, connection.port), SECONDS).close()
    try:
        with closing(connection):
            connection.request("GET", f"{parts.path.rstrip('/')}/healthz")
            return connection.getresponse().status
    except TimeoutError:
        raise _Silent from None


def _ask_all(access: Access, addresses: Sequence[str]) -> list[_Answer]:
    asked = {each: aside(partial(_ask, replace(access, address=each))) for each in addresses}
    answers = []
    for address, answer in asked.items():
        try:
            answers.append(answer.result(2 * SECONDS + 1))
        except TimeoutError as error:
            answers.append(_failure(address, *_unreachable(error)))
    return answers


def _ask(target: Access) -> _Answer:
    address = target.address
    try:
        with channels.open_channel(target) as channel:
            # gRPC words all failures to connect much alike, and a socket tells them apart.
            socket.create_connection(split_address(address), SECONDS).close()
            check = health_pb2_grpc.HealthStub(channel).Check
            answer, call = check.with_call(health_pb2.HealthCheckRequest(), timeout=SECONDS)
    except PermissionDenied:
        return _failure(address, "is beyond loopback, and the access file has no certificate", _NEW_FILE)
    except (OSError, UnicodeError) as error:
        return _failure(address, *_unreachable(error))
    except grpc.RpcError as error:
        return _failure(address, *_unwilling(error, target))
    if answer.status != health_pb2.HealthCheckResponse.SERVING:
        return _Answer(Finding("jobmanager", Level.OK, f"{address} stands by"))
    others: tuple[str, ...] = ()
    with suppress(InvalidRequest):
        term = channels.trailer(call.trailing_metadata(), TERM_KEY) or ""
        others = parse_addresses(term.rpartition(" ")[2], "the leader")
    message = f"{address} answers{' over TLS' if target.ca else ''}"
    return _Answer(Finding("jobmanager", Level.OK, message), others)


def _failure(address: str, cause: str, fix: str) -> _Answer:
    return _Answer(Finding("jobmanager", Level.ERROR, f"{address} {cause}", fix))


def _unreachable(error: Exception) -> tuple[str, str]:
    """The cause, and the fix."""
    if isinstance(error, ConnectionRefusedError):
        return "refused the connection", "start its JobManager (a local one: slotyard up), or check the port"
    if isinstance(error, TimeoutError):
        return f"timed out after {SECONDS} s", "check that the machine is up, and that no firewall hides it"
    if isinstance(error, socket.gaierror | UnicodeError):
        return "has a host name that does not resolve", "check DNS, or give another address with --address"
    return f"cannot be reached: {error}", "check the network, and any VPN or tunnel that leads there"


def _unwilling(error: grpc.RpcError, target: Access) -> tuple[str, str]:
    if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
        return (
            f"took the connection, and then timed out after {SECONDS} s",
            "its process is paused or overloaded, or is no JobManager: look at its log",
        )
    if isinstance(channels.to_error(error, target.address), PermissionDenied):
        return "fails the TLS handshake: it does not have the access file's certificate", _NEW_FILE
    unless = "" if target.ca else ", or wants TLS and the access file has no certificate"
    return f"is no JobManager{unless}", f"check the port, or {_NEW_FILE}"
