"""The Blobs service: large values in and out, a chunk at a time."""

import asyncio
from collections.abc import AsyncIterator

from jobmanager.execution.plan import JobId
from jobmanager.journal.blobs import STAGING
from jobmanager.rpc.contexts import Call, as_status
from jobmanager.runtime import Runtime
from slotyard import limits
from slotyard.blobs import CHUNK_BYTES, BlobWriter
from slotyard.errors import InvalidRequest, Refused
from slotyard.sizes import format_size
from slotyard.wire.v1 import blobs_pb2 as pb
from slotyard.wire.v1 import blobs_pb2_grpc


class BlobsService(blobs_pb2_grpc.BlobsServicer):
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._blobs = runtime.blobs

    async def PutBlob(self, request_iterator: AsyncIterator[pb.BlobChunk], context: Call) -> pb.BlobRef:
        async with as_status(context):
            chunks = aiter(request_iterator)
            first = await anext(chunks, pb.BlobChunk())
            job, chunk = first.job, first
            if job != STAGING:
                self._require_executor(job)
            limit, what = (
                (limits.UPLOAD_BYTES, "an upload")
                if job == STAGING
                else (limits.VALUE_BYTES + limits.KIB, "a value")
            )
            try:
                with BlobWriter(self._blobs.directory(job)) as blob:
                    await asyncio.to_thread(blob.write, first.data)
                    async for chunk in chunks:
                        if blob.size + len(chunk.data) > limit:
                            raise InvalidRequest(
                                f"the blob passes the limit of {format_size(limit)} on {what}"
                            )
                        await asyncio.to_thread(blob.write, chunk.data)
                    return pb.BlobRef(job=job, name=await asyncio.to_thread(blob.finish, job == STAGING))
            except OSError as error:
                raise Refused(f"the JobManager cannot store {what}: {error.strerror}") from None

    async def GetBlob(self, request: pb.BlobRef, context: Call) -> AsyncIterator[pb.BlobChunk]:
        async with as_status(context):
            with self._blobs.find(request.job, request.name).open("rb") as file:
                while data := await asyncio.to_thread(file.read, CHUNK_BYTES):
                    yield pb.BlobChunk(data=data)

    async def DeleteBlob(self, request: pb.BlobRef, context: Call) -> pb.DeleteBlobResponse:
        async with as_status(context):
            if request.job != STAGING:
                self._require_executor(request.job)
            await asyncio.to_thread(self._blobs.path(request.job, request.name).unlink, missing_ok=True)
            return pb.DeleteBlobResponse()

    def _require_executor(self, job_id: int) -> None:
        job = self._runtime.dispatcher.jobs.get(JobId(job_id))
        if job is None or job.calls is None:
            raise Refused(f"job {job_id} is not a running Executor, so its blobs cannot change")
