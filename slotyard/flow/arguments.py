"""Checks the choices and functions that a flow is given."""

from collections.abc import Sequence
from inspect import isasyncgenfunction, iscoroutinefunction

from slotyard.runner.operators.base import Function
from slotyard.wire.graph_checks import check_choice


def choose(what: str, name: object, known: Sequence[str]) -> None:
    check_choice(what, name if isinstance(name, str) and name else repr(name), known)


def checked_function(kind: str, function: object) -> Function:
    if not callable(function):
        hint = f", as in lambda record: record[{function!r}]" if isinstance(function, str | int) else ""
        raise TypeError(f"{kind} takes a function{hint}, not {type(function).__name__}")
    if iscoroutinefunction(function) or isasyncgenfunction(function):
        raise TypeError(f"{kind} takes a plain function, not an async one; call asyncio.run inside it")
    return function
