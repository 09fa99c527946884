"""Pickles a call: its function once where that is safe, and its large parts as blobs."""

import pickle
import sys
import threading
from collections.abc import Callable, Mapping
from itertools import count
from typing import Final, NamedTuple
from weakref import WeakValueDictionary

from slotyard import limits
from slotyard.calls.blobs import Blob, BlobTable
from slotyard.calls.fingerprint import ingredients, may_keep_state
from slotyard.calls.local_modules import LocalModules
from slotyard.runner import values
from slotyard.runner.values import ATOMS, InBlob
from slotyard.wire.v1 import calls_pb2

_FUNCTIONS_KEPT: Final = 128
_SCALARS: Final = ATOMS - {str, bytes}


class Callee(NamedTuple):
    message: bytes
    """A serialized Callee."""
    code: bytes
    blobs: tuple[Blob, ...]


class Packer:
    def __init__(self, initializer: Callable[..., object] | None, initargs: tuple[object, ...]) -> None:
        self.blobs = BlobTable()
        self._dumps = values.dumps_sharing_globals if initializer else values.dumps
        self._by_identity: WeakValueDictionary[int, Blob] = WeakValueDictionary()
        self._callees: dict[tuple[int, ...], tuple[Callee, list[object]]] = {}
        self._maps = count(1)
        self._modules = LocalModules()
        self._modules_lock = threading.Lock()
        self._modules_counted = 0
        self._modules_blob: Blob | None = None
        self._initializer_blobs: list[Blob] = []
        self._initializer = b""
        if initializer:
            pickled = self._dumps((initializer, initargs))
            self._initializer = self._small("the initializer", pickled, self._initializer_blobs)

    def callee(self, function: object) -> Callee:
        if len(sys.modules) != self._modules_counted:
            self._refresh_modules()
        parts = ingredients(function)
        if parts is None:
            return self._pack_function(function)
        key = tuple(map(id, parts))
        known = self._callees.get(key)
        if known is None:
            if len(self._callees) >= _FUNCTIONS_KEPT:
                self._callees.clear()
            # The parts are kept with it, so that no other object can take one of their ids.
            known = self._callees[key] = (self._pack_function(function), parts)
        return known[0]

    def callee_of_map(self, function: object) -> Callee:
        """The calls of one `map` share a loaded callable, as those of one chunk do in a process pool."""
        if not may_keep_state(function):
            return self.callee(function)
        if len(sys.modules) != self._modules_counted:
            self._refresh_modules()
        return self._pack_function(function, next(self._maps))

    def call(
        self, callee: Callee, args: tuple[object, ...], kwargs: Mapping[str, object]
    ) -> tuple[Callee, bytes]:
        """The pickled arguments, and the callee with any blobs that they add."""
        if not kwargs and _SCALARS.issuperset(map(type, args)):
            pickled = pickle.dumps((args, kwargs), 5)
            if len(pickled) <= limits.INLINE_BYTES:
                return callee, pickled
        blobs: list[Blob] = []
        pickled = self._pack_arguments(args, kwargs, blobs)
        return (_callee(callee.code, [*callee.blobs, *blobs]) if blobs else callee), pickled

    def _pack_arguments(
        self, args: tuple[object, ...], kwargs: Mapping[str, object], blobs: list[Blob]
    ) -> bytes:
        if not any(map(_is_long_text, (*args, *kwargs.values()))):
            pickled = self._dumps((args, kwargs))
            if len(pickled) <= limits.INLINE_BYTES:
                return pickled
        # One at a time, so that calls which share a large argument and differ in a small one share its blob.
        stand_ins = {id(value): self._stand_in(value, blobs) for value in (*args, *kwargs.values())}
        call = (
            [stand_ins[id(value)] for value in args],
            {name: stand_ins[id(value)] for name, value in kwargs.items()},
        )
        return self._small("the call's arguments", self._dumps(call), blobs)

    def _stand_in(self, value: object, blobs: list[Blob]) -> object:
        blob = self._by_identity.get(id(value))
        if blob is None or blob.source is not value:
            pickled = self._dumps(value)
            if len(pickled) <= limits.INLINE_BYTES // 2:
                return value
            blob = self.blobs.add("an argument", pickled)
            if _is_long_text(value):
                blob.source, self._by_identity[id(value)] = value, blob
        blobs.append(blob)
        return InBlob(blob.name)

    def _small(self, what: str, pickled: bytes, blobs: list[Blob]) -> bytes:
        if len(pickled) <= limits.INLINE_BYTES:
            return pickled
        blobs.append(self.blobs.add(what, pickled))
        return pickle.dumps(InBlob(blobs[-1].name), 5)

    def _pack_function(self, function: object, scope: int | None = None) -> Callee:
        if scope is None and not may_keep_state(function):
            scope = 0
        modules = self._modules_blob
        blobs = [*self._initializer_blobs, *([modules] if modules else [])]
        pickled = self._small("the function", self._dumps(function), blobs)
        code = values.Code(modules.name if modules else "", self._initializer, pickled, scope)
        return _callee(pickle.dumps(tuple(code), 5), blobs)

    def _refresh_modules(self) -> None:
        with self._modules_lock:
            counted = len(sys.modules)
            if archive := self._modules.refresh():
                self._modules_blob = self.blobs.add("the local modules", archive)
            self._callees.clear()
            self._modules_counted = counted


def _callee(code: bytes, blobs: list[Blob]) -> Callee:
    message = calls_pb2.Callee(code=code, blobs=[blob.name for blob in blobs])
    return Callee(message.SerializeToString(), code, tuple(blobs))


def _is_long_text(value: object) -> bool:
    return (type(value) is bytes or type(value) is str) and len(value) > limits.INLINE_BYTES
