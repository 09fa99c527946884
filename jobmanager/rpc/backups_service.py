"""The Backups service: streams a consistent copy of the cluster's state."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Final

from jobmanager.access.audit import Audit, Ring
from jobmanager.identity import Identity
from jobmanager.journal.database import Deposed
from jobmanager.rpc.contexts import Stream, as_status
from jobmanager.runtime import Runtime
from slotyard.errors import ClusterUnavailable, Refused
from slotyard.wire.v1 import backups_pb2 as pb
from slotyard.wire.v1 import backups_pb2_grpc

_UNREAD_SECONDS: Final = 120
"""While a backup is under way, the history is not pruned and the database's log cannot be reused."""


class BackupsService(backups_pb2_grpc.BackupsServicer):
    def __init__(self, runtime: Runtime, identity: Identity, audit: Audit) -> None:
        self._runtime = runtime
        self._identity = identity
        self._audit = audit

    async def TakeBackup(  # type: ignore[override]
        self, request: pb.TakeBackupRequest, context: Stream[object, pb.BackupChunk]
    ) -> None:
        """It writes nothing to the disk, so it also works when that is full."""
        from jobmanager.backup import backup_of

        runtime, loop = self._runtime, asyncio.get_running_loop()
        self._audit.record("backup", "", ring=Ring.CLUSTER)
        async with as_status(context), runtime.blobs.dropping:
            await runtime.caught_up()
            thread = ThreadPoolExecutor(1, "backup")
            chunks = backup_of(runtime.journal, runtime.blobs, self._identity)
            try:
                while data := await loop.run_in_executor(thread, next, chunks, b""):
                    async with asyncio.timeout(_UNREAD_SECONDS):
                        await context.write(pb.BackupChunk(data=data))
            except TimeoutError:
                raise Refused(f"the backup has not been read for {_UNREAD_SECONDS} s\ntake another") from None
            except Deposed as error:
                raise ClusterUnavailable(str(error)) from None
            finally:
                thread.submit(chunks.close)
                thread.shutdown(wait=False)
