"""An Executor's large values: each is sent to the cluster once, however many calls use it."""

import threading
from collections.abc import Iterable
from typing import Final
from weakref import WeakValueDictionary

from slotyard import limits
from slotyard.blobs import blob_name, check_value_size
from slotyard.wire.session import Session

_KEPT_BYTES: Final = limits.GIB
_KEPT_COUNT: Final = 10_000
"""Above these, blobs that no unanswered call needs are deleted from the cluster, oldest first."""


class Blob:
    """It is needed for as long as something refers to it."""

    __slots__ = ("__weakref__", "data", "name", "size", "source")

    def __init__(self, name: str, data: bytes) -> None:
        self.name = name
        self.size = len(data)
        self.data = data
        """Empty once the cluster has it."""
        self.source: object = None
        """The immutable object that it was made from, kept so that its id stays its own."""


class BlobTable:
    def __init__(self) -> None:
        self._needed: WeakValueDictionary[str, Blob] = WeakValueDictionary()
        self._stored: dict[str, int] = {}
        self._stored_bytes = 0
        self._adding = threading.Lock()
        self._sending = threading.Lock()

    def add(self, what: str, data: bytes) -> Blob:
        check_value_size(what, len(data))
        name = blob_name(data)
        with self._adding:
            return self._needed.setdefault(name, Blob(name, data))

    def send(self, session: Session, job: int, blobs: Iterable[Blob]) -> None:
        """Makes sure that the cluster has these."""
        with self._sending:
            for blob in blobs:
                if blob.name not in self._stored:
                    self._make_room(session, job)
                    self._put(session, job, blob)
                blob.data = b""

    def _put(self, session: Session, job: int, blob: Blob) -> None:
        session.put_bytes(job, blob.data)
        self._stored[blob.name] = blob.size
        self._stored_bytes += blob.size

    def _make_room(self, session: Session, job: int) -> None:
        for _ in range(min(len(self._stored), 16)):
            if self._stored_bytes <= _KEPT_BYTES and len(self._stored) <= _KEPT_COUNT:
                return
            name = next(iter(self._stored))
            size = self._stored.pop(name)
            if name in self._needed:
                self._stored[name] = size
            else:
                self._stored_bytes -= size
                session.delete_blob(job, name)
