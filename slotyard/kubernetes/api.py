"""Requests to the Kubernetes API server, as bytes.

The generated client builds a model of every answer, which costs more than the server spends on a binding.
"""

import asyncio
import random
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Final
from urllib.parse import quote, urlencode

import aiohttp
import msgspec
import structlog
from yarl import URL

from slotyard import __version__
from slotyard.digits import number_in
from slotyard.errors import ClusterUnavailable, InvalidRequest, SlotyardError
from slotyard.kubernetes.credentials import Credentials, Login

log = structlog.get_logger()

JSON: Final = "application/json"
STRATEGIC_PATCH: Final = "application/strategic-merge-patch+json"

CONNECTIONS: Final = 32
"""More only adds TLS handshakes: the server is the limit well before this."""
_LONGEST_LINE: Final = 64 << 20
_ATTEMPTS: Final = 10
_LONGEST_WAIT: Final = 30
_GROUPS: Final = {
    "csinodes": "/apis/storage.k8s.io/v1",
    "priorityclasses": "/apis/scheduling.k8s.io/v1",
    "poddisruptionbudgets": "/apis/policy/v1",
}
_BROKEN: Final = (aiohttp.ClientError, OSError)

Query = Mapping[str, str]


class ApiError(SlotyardError):
    """The server said no. `message` is its own text, and `str()` adds the way out."""

    def __init__(
        self, status: int, reason: str, message: str, causes: tuple[str, ...] = (), advice: str = ""
    ) -> None:
        super().__init__(f"Kubernetes answered {status} {reason}: {message}\n{advice}".rstrip())
        self.status, self.reason, self.message, self.causes = status, reason, message, causes

    @property
    def is_disruption_budget(self) -> bool:
        return "DisruptionBudget" in self.causes


class NoAnswer(ClusterUnavailable):
    """The request may or may not have been carried out."""


class Untrusted(NoAnswer):
    """The server's certificate was refused, which waiting is unlikely to cure."""


class _Cause(msgspec.Struct):
    reason: str = ""


class _Details(msgspec.Struct):
    causes: list[_Cause] = []


class _Status(msgspec.Struct):
    message: str
    code: int = 500
    reason: str = ""
    details: _Details | None = None


def path_of(resource: str, name: str | None = None, subresource: str = "", *, namespace: str = "") -> str:
    """`path_of("pods", "web", "binding", namespace="ml")` is /api/v1/namespaces/ml/pods/web/binding."""
    parts = [_GROUPS.get(resource, "/api/v1")]
    if namespace:
        parts += ["namespaces", _segment(namespace)]
    parts.append(resource)
    if name is not None:
        parts.append(_segment(name))
    if subresource:
        parts.append(subresource)
    return "/".join(parts)


def error_of(body: bytes, status: int = 0, reason: str = "", advice: str = "") -> ApiError:
    """From a Status object, or from the plain text that flow control and proxies send."""
    try:
        told = msgspec.json.decode(body, type=_Status)
    except (msgspec.DecodeError, UnicodeError):
        return ApiError(status or 500, reason, body[:300].decode(errors="replace").strip(), advice=advice)
    causes = tuple(cause.reason for cause in told.details.causes) if told.details else ()
    return ApiError(status or told.code, told.reason or reason, told.message, causes, advice)


def take_lines(begun: bytearray, piece: bytes) -> list[bytes]:
    """The lines that `piece` completes; the rest stays in `begun`. aiohttp's own lines are too short."""
    *whole, rest = piece.split(b"\n")
    if whole:
        whole[0] = bytes(begun) + whole[0]
        begun.clear()
    begun += rest
    return whole


@asynccontextmanager
async def connect(
    kubeconfig: Path | None, *, connections: int = CONNECTIONS, timeout: float = 30
) -> AsyncIterator["Api"]:
    """Loads the credentials, or the pod's own for None, and dials nothing yet.

    `timeout` is how long the server may be silent when an answer is due.
    """
    credentials = Credentials(kubeconfig)
    login = await credentials.login()
    async with aiohttp.ClientSession(
        # Api bounds the requests itself, so that a queue of them holds up no watch.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=60),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept-Encoding",),
    ) as session:
        yield Api(session, credentials, login, connections, timeout)


class Api:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        credentials: Credentials,
        login: Login,
        connections: int,
        timeout: float,
    ) -> None:
        self.server: Final = login.server
        self.namespace: Final = login.namespace
        """That of the kubeconfig's context, or of the pod."""
        self._session, self._credentials, self._timeout = session, credentials, timeout
        self._limits = aiohttp.ClientTimeout(total=4 * timeout, connect=timeout, sock_read=timeout)
        self._turns = asyncio.Semaphore(connections)

    async def request(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        *,
        query: Query | None = None,
        content_type: str = JSON,
    ) -> bytes:
        """The body of a 2xx answer. Raises ApiError for another, and NoAnswer if the outcome is unknown."""
        async with self._turns:
            try:
                async with await self._open(
                    method, path, query, body, content_type, self._limits
                ) as response:
                    return await response.read()
            except _BROKEN as error:
                raise self._no_answer(error) from None

    async def lines(self, path: str, query: Query, seconds: float) -> AsyncGenerator[list[bytes], None]:
        """The lines of an answer that the server ends within `seconds`, in batches as they arrive."""
        limits = aiohttp.ClientTimeout(connect=self._timeout, sock_read=seconds + self._timeout)
        begun = bytearray()
        try:
            async with await self._open("GET", path, query, None, JSON, limits) as response:
                async for piece in response.content.iter_any():
                    if whole := take_lines(begun, piece):
                        yield whole
                    if len(begun) > _LONGEST_LINE:
                        raise NoAnswer(f"{self.server} sent a line of more than {_LONGEST_LINE} bytes")
        except _BROKEN as error:
            raise self._no_answer(error) from None
        if begun.strip():
            raise NoAnswer(f"{self.server} stopped in the middle of a line")

    async def _open(
        self,
        method: str,
        path: str,
        query: Query | None,
        body: bytes | None,
        content_type: str,
        limits: aiohttp.ClientTimeout,
    ) -> aiohttp.ClientResponse:
        """Repeats only what the server has turned away unread: stale credentials, and flow control."""
        url = URL(f"{self.server}{path}?{urlencode(query)}" if query else self.server + path, encoded=True)
        attempt = 0
        while True:
            attempt += 1
            login = await self._credentials.login()
            response = await self._session.request(
                method,
                url,
                data=body,
                headers=_headers(login, content_type),
                timeout=limits,
                allow_redirects=False,
                ssl=login.tls,
                server_hostname=login.server_name,
                proxy=login.proxy,
            )
            if 200 <= response.status < 300:
                return response
            error = await self._refusal(response)
            if attempt == _ATTEMPTS:
                raise error
            if error.status == 429 and not error.is_disruption_budget:
                log.debug("kubernetes_throttled", path=path, attempt=attempt)
                await asyncio.sleep(_wait_for(response.headers.get("Retry-After", "")))
            elif error.status != 401 or attempt > 1 or await self._credentials.replace(login) == login:
                raise error

    async def _refusal(self, response: aiohttp.ClientResponse) -> ApiError:
        async with response:
            body = await response.read()
        advice = ""
        if response.status == 401:
            advice = (
                f"{self.server} does not accept the credentials of {self._credentials.source}; renew them"
            )
        elif response.status == 403 and b" cannot " in body:
            advice = "bind this user to its role in deploy/kubernetes/rbac.yaml"
        error = error_of(body, response.status, response.reason or "", advice)
        if error.status in (502, 504):  # The server, or a balancer before it, gave up on a running request.
            raise NoAnswer(str(error))
        return error

    def _no_answer(self, error: Exception) -> NoAnswer:
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            return Untrusted(
                f"the certificate of {self.server} is not trusted: {error.certificate_error}\n"
                f"check the server's name and the certificate authority in {self._credentials.source}"
            )
        cause = "it is silent" if isinstance(error, TimeoutError) else str(error) or type(error).__name__
        return NoAnswer(f"no answer from the Kubernetes API server at {self.server}: {cause}")


def _headers(login: Login, content_type: str) -> dict[str, str]:
    headers = {"Accept": JSON, "Content-Type": content_type, "User-Agent": f"slotyard/{__version__}"}
    if login.authorization:
        headers["Authorization"] = login.authorization
    return headers


def _wait_for(retry_after: str) -> float:
    """With jitter, so that requests turned away together do not come back together."""
    asked = number_in(retry_after)
    return min(1 if asked is None else asked, _LONGEST_WAIT) + random.uniform(0, 0.5)


def _segment(name: str) -> str:
    # An empty name would turn a request for one object into one for all.
    if name in ("", ".", ".."):
        raise InvalidRequest(f"{name!r} is not the name of a Kubernetes object")
    return quote(name, safe="")
