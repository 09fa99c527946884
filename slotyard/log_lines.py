"""Reads a job's logs from the cluster, and keeps the lines of different tasks apart."""

from collections.abc import Iterator
from typing import Final, NamedTuple

from slotyard import limits
from slotyard.digits import number_in
from slotyard.errors import InvalidRequest
from slotyard.options import whole_number
from slotyard.status import task_name
from slotyard.wire.session import Session
from slotyard.wire.v1 import jobs_pb2 as pb

STDOUT: Final = pb.LogChunk.STREAM_STDOUT
STDERR: Final = pb.LogChunk.STREAM_STDERR
_LONGEST_HELD: Final = limits.MIB


class Piece(NamedTuple):
    stream: int
    data: bytes
    vertex: str = ""
    """The step that wrote it, in a job of several."""
    task: int = 0


def select_task(task: int | str | None) -> pb.TaskSelector | None:
    """From an index, or from "VERTEX:INDEX"."""
    if task is None:
        return None
    vertex, _, index = str(task).strip().rpartition(":")
    if number_in(index) is None or not vertex.isprintable():
        raise InvalidRequest(f"task: {str(task)[:100]!r} is not an index, or VERTEX:INDEX")
    return pb.TaskSelector(vertex=vertex, index=int(index))


def logs_request(
    job: int, task: int | str | None, attempt: int | None, tail: int | None, follow: bool
) -> pb.ReadLogsRequest:
    return pb.ReadLogsRequest(
        id=job,
        task=select_task(task),
        attempt=None if attempt is None else whole_number(attempt, "attempt", 0, 2**31 - 1),
        tail=None if tail is None else whole_number(tail, "tail", 0, limits.AMOUNT),
        follow=follow,
    )


def read_logs(session: Session, request: pb.ReadLogsRequest, whole_lines: bool) -> Iterator[list[Piece]]:
    """Output as it arrives. With `whole_lines`, the start of a line is held back until its end has come."""
    held: dict[tuple[str, int, int, int], bytes] = {}
    begun: set[tuple[str, int, int]] = set()
    for response in session.stream(session.jobs.ReadLogs, request, resumable=request.follow):
        request.resume_token = response.resume_token
        pieces = []
        for chunk in response.chunks:
            key = (chunk.vertex, chunk.index, chunk.attempt, chunk.stream)
            if chunk.attempt and request.all_attempts and key[:3] not in begun:
                begun.add(key[:3])
                again = f"[slotyard: task {task_name(*key[:2])} runs again, as attempt {chunk.attempt}]\n"
                pieces.append(Piece(STDERR, again.encode()))
            if chunk.stream not in (STDOUT, STDERR):
                for stream in (STDOUT, STDERR):
                    if rest := held.pop((*key[:3], stream), b""):
                        pieces.append(Piece(stream, rest, *key[:2]))
                if chunk.data:
                    pieces.append(Piece(STDERR, b"\n[slotyard: %b]\n" % chunk.data))
            elif not whole_lines:
                pieces.append(Piece(chunk.stream, chunk.data, *key[:2]))
            else:
                data = held.pop(key, b"") + chunk.data
                cut = (
                    len(data) if len(data) > _LONGEST_HELD else max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
                )
                pieces.append(Piece(chunk.stream, data[:cut], *key[:2]))
                if data[cut:]:
                    held[key] = data[cut:]
        yield pieces
    yield [Piece(stream, rest, vertex, index) for (vertex, index, _, stream), rest in held.items()]
