"""Tells, in about a microsecond, that a function would pickle as it did before.

Pickling a function by value takes forty times that, which would be half the cost of a short call.
"""

import dis
import sys
from functools import lru_cache
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType

import cloudpickle

from slotyard.runner.values import ATOMS

_ABSENT = object()


def ingredients(function: object) -> list[object] | None:
    """The immutable objects that decide the function's pickle, or None if something mutable does too."""
    found: list[object] = []
    return found if not cloudpickle.list_registry_pickle_by_value() and _gather(function, found, 0) else None


def may_keep_state(function: object) -> bool:
    """Whether a call could change the callable itself. Its module's globals do not count."""
    if not isinstance(function, FunctionType):
        return ingredients(function) is None
    if not function.__closure__ or _is_importable(function):
        return False
    try:
        held = [cell.cell_contents for cell in function.__closure__]
    except ValueError:
        return True
    return _assigns_nonlocal(function.__code__) or not all(
        (parts := ingredients(each)) is not None
        and not any(isinstance(part, CodeType) and _assigns_nonlocal(part) for part in parts)
        for each in held
    )


def _gather(value: object, found: list[object], depth: int) -> bool:
    kind = type(value)
    if kind is FunctionType and isinstance(value, FunctionType) and not _is_importable(value):
        return depth < 4 and _gather_function(value, found, depth + 1)
    found.append(value)
    if kind in ATOMS or kind is FunctionType or value is _ABSENT:
        return True
    if isinstance(value, ModuleType):
        return sys.modules.get(value.__name__) is value and value.__name__ != "__main__"
    if isinstance(value, tuple) and kind is tuple:
        return len(value) < 16 and all(_gather(item, found, depth + 1) for item in value)
    if isinstance(value, BuiltinFunctionType):
        return isinstance(value.__self__, ModuleType)
    return isinstance(value, type) and _is_importable(value)


def _gather_function(function: FunctionType, found: list[object], depth: int) -> bool:
    if function.__dict__ or function.__kwdefaults__:
        return False
    found += (function.__code__, function.__name__, function.__qualname__, function.__module__)
    found.append(function.__doc__)
    namespace = function.__globals__
    parts = [namespace.get(name, _ABSENT) for name in _names(function.__code__)]
    parts.append(function.__defaults__)
    try:
        parts += [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:
        return False
    return all(_gather(part, found, depth) for part in parts)


def _is_importable(value: FunctionType | type) -> bool:
    module = value.__module__
    return module != "__main__" and getattr(sys.modules.get(module), value.__qualname__, None) is value


@lru_cache(maxsize=256)
def _assigns_nonlocal(code: CodeType) -> bool:
    return any(
        step.opname in ("STORE_DEREF", "DELETE_DEREF") and step.argval in code.co_freevars
        for step in dis.get_instructions(code)
    ) or any(_assigns_nonlocal(inner) for inner in code.co_consts if isinstance(inner, CodeType))


@lru_cache(maxsize=256)
def _names(code: CodeType) -> tuple[str, ...]:
    """Every name that the code, or code inside it, might look up as a global."""
    inner = [
        name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names(constant)
    ]
    return tuple(dict.fromkeys([*code.co_names, *inner]))
