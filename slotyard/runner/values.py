"""How functions, arguments and results are pickled, and what a runner needs to load them."""

import io
import os
import pickle
from collections.abc import Callable
from types import FunctionType
from typing import Final, NamedTuple

import cloudpickle

ATOMS: Final = frozenset({type(None), bool, int, float, complex, str, bytes})
"""Types that plain pickle, which is eight times quicker to start than cloudpickle, treats the same."""

blob_directory = ""
"""In a runner, where its node keeps the job's blobs."""

_namespaces: dict[str, dict[str, object]] = {}
_initialized = False


class Code(NamedTuple):
    """A call's function and what it depends on. It is pickled as a plain tuple."""

    modules: str
    """The blob that holds the submitter's local modules as a zip file, or ""."""
    initializer: bytes
    function: bytes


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
    data: bytes = cloudpickle.dumps(value, 5)
    return data


class _SharingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> object:
        reduced = super().reducer_override(value)
        if type(value) is FunctionType and reduced is not NotImplemented:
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


def initializer_done() -> None:
    global _initialized
    _initialized = True


def _restore_function(function: FunctionType, state: tuple[Callable[[object, object], None], object]) -> None:
    set_state, own_state = state
    set_state(function, own_state)
    module = function.__globals__.get("__name__", "")
    if _initialized:
        function.__globals__.update(_namespaces.get(module, ()))
    else:
        _namespaces.setdefault(module, function.__globals__)
