"""How functions, arguments and results are pickled, and what a runner needs to load them."""

import io
import os
import pickle
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Final, NamedTuple
from weakref import WeakKeyDictionary

import cloudpickle

ATOMS: Final = frozenset({type(None), bool, int, float, complex, str, bytes})
"""Types that plain pickle, which is eight times quicker to start than cloudpickle, treats the same."""

blob_directory = ""
"""In a runner, where its node keeps the job's blobs."""

_namespaces: dict[str, dict[str, object]] = {}
_initialized = False
_defined_here: WeakKeyDictionary[type, bool] = WeakKeyDictionary()
"""The classes that have travelled by value, to or from this process."""


class Code(NamedTuple):
    """A call's function and what it depends on. It is pickled as a plain tuple."""

    modules: str
    """The blob that holds the submitter's local modules as a zip file, or ""."""
    initializer: bytes
    function: bytes
    scope: int | None
    """Calls whose code is equal, scope included, share one loaded function. None if each needs its own."""


class InBlob:
    """Stands in a pickle for a value that travels as a blob, and unpickles as that value."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __reduce__(self) -> tuple[object, ...]:
        return load_blob, (self.name,)


def load_blob(name: str) -> object:
    with open(os.path.join(blob_directory, name), "rb") as file:
        return pickle.load(file)


def dumps(value: object) -> bytes:
    if type(value) in ATOMS:
        return pickle.dumps(value, 5)
    with io.BytesIO() as file:
        Pickler(file, 5).dump(value)
        return file.getvalue()


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> object:
        if type(value) is CodeType:
            # Since 3.1.3 cloudpickle drops the file's name, without which a traceback shows no source.
            make, arguments = self.dispatch_table[CodeType](value)
            return make, tuple(value.co_filename if each == "<dynamic-code>" else each for each in arguments)
        reduced = cloudpickle.Pickler.reducer_override(self, value)
        if reduced is not NotImplemented and isinstance(value, type) and len(reduced) == 6:
            _defined_here.setdefault(value, True)
            make, arguments, state, _, _, set_state = reduced
            return make, arguments, (set_state, state), None, None, _restore_class
        return reduced


def travelled_classes() -> list[type]:
    return list(_defined_here)


def _restore_class(kind: type, state: tuple[Callable[[object, object], None], object]) -> None:
    """A class that comes home keeps its own methods. Copies would not see its module's globals."""
    set_state, own_state = state
    if not _defined_here.setdefault(kind, False):
        set_state(kind, own_state)


class _SharingPickler(Pickler):
    def reducer_override(self, value: object) -> object:
        reduced = super().reducer_override(value)
        if type(value) is FunctionType and isinstance(reduced, tuple):
            make, arguments, state, _, _, set_state = reduced
            return make, arguments, (set_state, state), None, None, _restore_function
        return reduced


def dumps_sharing_globals(value: object) -> bytes:
    """Like `dumps`, but functions that travel by value see the globals that the initializer has set.

    A function from `__main__` carries its own copy of the globals that it uses. Without this, the usual way
    to use an initializer, which is to assign a global, would have no effect.
    """
    with io.BytesIO() as file:
        _SharingPickler(file, 5).dump(value)
        return file.getvalue()


def run_initializer(pickled: bytes) -> None:
    global _initialized
    initializer, arguments = pickle.loads(pickled)
    _initialized = True
    before = {module: dict(namespace) for module, namespace in _namespaces.items()}
    initializer(*arguments)
    # A constant or a function that it only read must not hide a newer one that comes with a call.
    for module, old in before.items():
        _namespaces[module] = {
            name: value
            for name, value in _namespaces[module].items()
            if name not in old or old[name] is not value or type(value) not in ATOMS | {FunctionType}
        }


def _restore_function(function: FunctionType, state: tuple[Callable[[object, object], None], object]) -> None:
    set_state, own_state = state
    set_state(function, own_state)
    module = function.__globals__.get("__name__", "")
    if _initialized:
        function.__globals__.update(_namespaces.get(module, ()))
    else:
        _namespaces.setdefault(module, function.__globals__)
