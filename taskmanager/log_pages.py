"""Answers the JobManager's request for a page of logs."""

from itertools import groupby
from typing import Final

from slotyard import limits
from slotyard.wire.v1 import jobs_pb2
from slotyard.wire.v1 import taskmanagers_pb2 as pb
from taskmanager import logs

_STREAMS: Final = {
    logs.STDOUT: jobs_pb2.LogChunk.STREAM_STDOUT,
    logs.STDERR: jobs_pb2.LogChunk.STREAM_STDERR,
    logs.NOTICE: jobs_pb2.LogChunk.STREAM_NOTICE,
}


def read_page(directory: str, fetch: pb.FetchLogs) -> pb.LogPage:
    page, budget = pb.LogPage(request=fetch.request), limits.BATCH_BYTES
    for cursor in fetch.logs:
        path, position, skip = logs.log_path(directory, cursor.subtask, cursor.attempt), cursor.position, 0
        try:
            if fetch.HasField("tail") and not cursor.HasField("position"):
                position, skip = logs.tail_of(path, fetch.tail)
            chunks, position, end = logs.read_log(path, position, budget)
        except OSError as error:
            chunks, end, skip = (
                [(logs.NOTICE, f"the log cannot be read: {error.strerror}".encode())],
                position,
                0,
            )
        if skip and chunks and chunks[0][0] != logs.NOTICE:
            chunks[0] = (chunks[0][0], chunks[0][1][skip:])
        part = page.parts.add(position=position, end=end)
        for stream, run in groupby(chunks, key=lambda chunk: chunk[0]):
            if data := (b"; " if stream == logs.NOTICE else b"").join(data for _, data in run):
                part.chunks.add(stream=_STREAMS.get(stream, _STREAMS[logs.STDOUT]), data=data)
                budget -= len(data)
        if budget <= 0 or position < end:
            break
    return page
