"""One request as its handler sees it: checked parameters, and a stand-in for a gRPC call's context."""

import json
from typing import NoReturn

import grpc
from aiohttp import web

from jobmanager.web.office import Office
from slotyard.digits import number_in
from slotyard.errors import InvalidRequest, SlotyardError
from slotyard.json_form import to_json
from slotyard.wire.channels import STATUS_CODES


class Visit:
    def __init__(self, request: web.Request, office: Office) -> None:
        self.request = request
        self.office = office
        self.runtime = office.runtime
        self.dispatcher = office.runtime.dispatcher

    @property
    def job(self) -> int:
        return parse_count(self.request.match_info["job"], "the job's id")

    def text(self, name: str) -> str:
        return self.request.query.get(name, "").encode(errors="replace").decode().strip()

    def number(self, name: str) -> int | None:
        return parse_count(text, name) if (text := self.text(name)) else None

    def takes_only(self, *names: str) -> None:
        """A filter that went unheeded would pass for one that matched everything."""
        if unknown := [name for name in self.request.query if name not in names]:
            known = ", ".join(names) or "none"
            raise InvalidRequest(f"there is no parameter {unknown[0][:40]!a}: this route takes {known}")

    async def fields(self) -> dict[str, str]:
        """Those of its JSON body that are not blank."""
        try:
            body = json.loads(await self.request.read() or b"{}")
        except (ValueError, RecursionError):
            body = None
        if not isinstance(body, dict) or not all(isinstance(value, str) for value in body.values()):
            raise InvalidRequest("the body must be a JSON object of strings")
        cleaned = {name: value.encode(errors="replace").decode().strip() for name, value in body.items()}
        return {name: value for name, value in cleaned.items() if value}

    async def abort(self, code: grpc.StatusCode, details: str) -> NoReturn:
        raise next((kind for kind, its in STATUS_CODES.items() if its is code), SlotyardError)(details)

    def time_remaining(self) -> None:
        return None


def answer(value: object, status: int = 200) -> web.Response:
    return web.Response(text=to_json(value), content_type="application/json", status=status)


def parse_count(text: str, what: str) -> int:
    if (count := number_in(text)) is None:
        raise InvalidRequest(f"{what} must be a whole number, not {text[:40]!r}")
    return count
