"""A gRPC call's context as the services use it: reading, writing, and errors as status codes."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NoReturn, Protocol, TypeVar

import grpc

from slotyard.errors import SlotyardError
from slotyard.wire.channels import STATUS_CODES

_In = TypeVar("_In", covariant=True)
_Out = TypeVar("_Out", contravariant=True)
_T = TypeVar("_T")


class Call(Protocol):
    async def abort(self, code: grpc.StatusCode, details: str) -> NoReturn: ...


class Stream(Call, Protocol[_In, _Out]):
    async def read(self) -> _In: ...

    async def write(self, message: _Out) -> None: ...


async def messages(stream: Stream[_T, NoReturn]) -> AsyncIterator[_T]:
    while (message := await stream.read()) is not grpc.aio.EOF:
        yield message


@asynccontextmanager
async def as_status(call: Call) -> AsyncIterator[None]:
    try:
        yield
    except SlotyardError as error:
        # Details travel in a header, whose size is limited.
        await call.abort(STATUS_CODES.get(type(error), grpc.StatusCode.INTERNAL), str(error)[:1500])
