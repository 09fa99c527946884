"""The JobManager's blobs: a directory for each job, and one for uploads whose job is yet to come."""

import os
import shutil
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Final

from slotyard.blobs import check_blob_name
from slotyard.errors import NotFound
from slotyard.files import sync_directory

STAGING: Final = 0
_STAGING_SECONDS: Final = 3600


class BlobStore:
    def __init__(self, root: Path) -> None:
        self._root = root
        root.mkdir(mode=0o700, exist_ok=True)

    def directory(self, job: int) -> Path:
        return self._root / str(job)

    def path(self, job: int, name: str) -> Path:
        return self.directory(job) / check_blob_name(name)

    def find(self, job: int, name: str) -> Path:
        path = self.path(job, name)
        if not path.exists():
            owner = f"of job {job}" if job != STAGING else "among the uploads of the last hour"
            raise NotFound(f"there is no blob {name} {owner}")
        return path

    def attach(self, source: Path, job: int) -> None:
        """Gives a job a blob, durably, so that it lasts as long as the job's place in the journal."""
        self.directory(job).mkdir(exist_ok=True)
        with suppress(FileExistsError):
            os.link(source, self.directory(job) / source.name)
        sync_directory(self.directory(job))
        sync_directory(self._root)

    def drop(self, job: int) -> None:
        shutil.rmtree(self.directory(job), ignore_errors=True)

    def drop_all_but(self, jobs: Collection[int]) -> None:
        for directory in self._root.iterdir():
            if directory.name.isdecimal() and (job := int(directory.name)) != STAGING and job not in jobs:
                self.drop(job)

    def expire_uploads(self) -> None:
        with suppress(FileNotFoundError):
            for path in self.directory(STAGING).iterdir():
                if time.time() - path.stat().st_mtime > _STAGING_SECONDS:
                    path.unlink()
