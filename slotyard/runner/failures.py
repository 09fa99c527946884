"""Pickles a call's exception with what plain pickle drops: its traceback, its notes and its chain."""

import io
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType, TracebackType, WrapperDescriptorType
from typing import Final

from slotyard.runner.values import Pickler

_FRAMES_AT_EACH_END: Final = 40
_CHAIN: Final = ("__cause__", "__context__", "__suppress_context__")


def dumps(error: BaseException) -> bytes:
    """A chain that cannot be pickled becomes a note, so that the exception itself keeps its type."""
    try:
        return _dumps(error)
    except Exception:
        if earlier := error.__cause__ or error.__context__:
            text = "".join(traceback.format_exception(earlier)).rstrip()
            error.add_note(f"It followed an exception that could not be pickled:\n{text}")
        error.__cause__ = error.__context__ = None
        return _dumps(error)


def _dumps(error: BaseException) -> bytes:
    with io.BytesIO() as file:
        _FailurePickler(file, 5).dump(error)
        return file.getvalue()


class _FailurePickler(Pickler):
    # tblib's own reducer for exceptions skips `__init__`, which loses fields such as `SystemExit.code`.
    def reducer_override(self, value: object) -> object:
        if isinstance(value, TracebackType):
            from tblib.pickling_support import pickle_traceback

            return pickle_traceback(_shortened(value))
        if not isinstance(value, BaseException):
            return super().reducer_override(value)
        kind = type(value)
        registered = self.dispatch_table.get(kind)
        reduced = registered(value) if registered else value.__reduce_ex__(5)
        if isinstance(reduced, str):
            return reduced
        make, arguments, *rest = reduced
        if not registered and _has_only_its_own_init(kind):
            make, arguments = _construct, (kind, *arguments)
        names = [name for name in (*_CHAIN, "__traceback__", "__notes__") if hasattr(value, name)]
        state = (rest[0] if rest else None, {name: getattr(value, name) for name in names})
        return make, arguments, state, None, None, _restore


def _has_only_its_own_init(kind: type[BaseException]) -> bool:
    """Plain pickle calls such a class with its `args`, which are seldom what its `__init__` takes."""
    own = [
        isinstance(getattr(kind, name), FunctionType) for name in ("__init__", "__reduce__", "__reduce_ex__")
    ]
    return own == [True, False, False]


def _construct(kind: type[BaseException], *arguments: object) -> BaseException:
    base = next(
        each for each in kind.__mro__ if isinstance(vars(each).get("__init__"), WrapperDescriptorType)
    )
    new: Callable[..., BaseException] = (
        base.__new__ if isinstance(kind.__new__, FunctionType) else kind.__new__
    )
    error = new(kind, *arguments)
    with suppress(TypeError):  # Its own `__init__` may have given the built-in one other arguments, or none.
        vars(base)["__init__"](error, *arguments)
    return error


def _restore(error: BaseException, state: tuple[dict[str, object] | None, dict[str, object]]) -> None:
    own, fields = state
    if own is not None:
        error.__setstate__(own)
    for name, value in fields.items():
        setattr(error, name, value)


def _shortened(first: TracebackType) -> TracebackType | None:
    """Without the middle of a long traceback, since each frame is a level of recursion for pickle."""
    entries = [first]
    while following := entries[-1].tb_next:
        entries.append(following)
    del entries[_FRAMES_AT_EACH_END:-_FRAMES_AT_EACH_END]
    rebuilt = None
    for entry in reversed(entries):
        rebuilt = TracebackType(rebuilt, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return rebuilt
