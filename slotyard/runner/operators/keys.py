"""The hash that routes a key. Keys that are equal get the same one, in every process and every version.

Stored state depends on these values, so a rule may be added but never changed.
"""

import dataclasses
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum, Flag
from fractions import Fraction
from functools import lru_cache
from math import inf
from pathlib import PurePath, PureWindowsPath
from typing import Final, Never, cast
from uuid import UUID
from zlib import crc32

from slotyard.runner.program import OperatorFailed

_Rule = Callable[[Never], int]
"""Digests a key of the type that it is listed for. Keys that differ may share a digest."""

_PRIME: Final = 2**61 - 1
_GOLDEN: Final = 0x9E3779B97F4A7C15
_MASK: Final = 2**32 - 1
_MICROSECOND: Final = timedelta(microseconds=1)


def stable_hash(key: object) -> int:
    """From 0 and below 2**32. The multiplication is there because a CRC alone is linear in its input."""
    return _digest(key) * _GOLDEN >> 32 & _MASK


def routes(keys: list[object], count: int) -> list[int]:
    """`stable_hash(key) % count` of each."""
    digests: Iterable[int] = map(_digest, keys)
    if set(map(type, keys)) == {str}:
        with suppress(UnicodeEncodeError):
            digests = list(map(crc32, map(str.encode, cast("list[str]", keys))))
    return [(digest * _GOLDEN >> 32 & _MASK) % count for digest in digests]


def _digest(key: object) -> int:
    rule = _RULES.get(type(key)) or _rule_for(cast("type", type(key)))
    return rule(cast("Never", key))


def _text(key: str) -> int:
    return crc32(str.encode(key, "utf-8", "surrogatepass"))


def _integer(key: int) -> int:
    """Every number is digested as its value modulo a prime, so its type makes no difference."""
    return crc32(int.__mod__(key, _PRIME).to_bytes(8, "little"))


def _ratio(key: float | Fraction) -> int:
    if key != key:
        raise _not_a_number(key)
    if key in (inf, -inf):
        return int(key > 0)
    above, below = key.as_integer_ratio()
    return _integer(above * pow(below, -1, _PRIME) if below % _PRIME else 0)


def _decimal(key: Decimal) -> int:
    sign, digits, exponent = key.as_tuple()
    if isinstance(exponent, str):
        return _ratio(float("nan") if key.is_nan() else float(key))
    return _integer(int(Decimal((sign, digits, 0))) * pow(10, exponent, _PRIME))


def _complex(key: complex) -> int:
    return _sequence((key.real, key.imag)) if key.imag else _ratio(key.real)


def _sequence(key: Iterable[object]) -> int:
    digest = 1
    for part in key:
        digest = (digest + _digest(part)) * _GOLDEN >> 32 & _MASK
    return digest


def _set(key: frozenset[object]) -> int:
    return sum(map(stable_hash, key)) & _MASK


def _span(key: timedelta) -> int:
    return _integer((key.days * 86_400 + key.seconds) * 1_000_000 + key.microseconds)


def _moment(key: datetime | time) -> int:
    """Two times in one zone are equal whatever their `fold`, so it must not choose the offset."""
    if key != key:
        raise _not_a_number(key)
    days = key.toordinal() if isinstance(key, datetime) else 0
    seconds = ((days * 24 + key.hour) * 60 + key.minute) * 60 + key.second
    offset = (key.replace(fold=0) if key.fold else key).utcoffset() or timedelta()
    if isinstance(key, time):  # These are compared without their offsets' microseconds.
        offset = timedelta(offset.days, offset.seconds)
    return _integer(seconds * 1_000_000 + key.microsecond - offset // _MICROSECOND)


def _path(key: PurePath) -> int:
    return _text(str(key).lower() if isinstance(key, PureWindowsPath) else str(key))


def _member(key: Enum) -> int:
    return _digest(key.value if isinstance(key, Flag) else key.name)


def _not_a_number(key: object) -> OperatorFailed:
    return OperatorFailed(
        f"a key is or holds {key!r}, which is not equal to itself; drop such records, or key them by None"
    )


def _date(key: date) -> int:
    return _integer(key.toordinal())


def _uuid(key: UUID) -> int:
    return _integer(key.int)


def _bytes(key: bytes) -> int:
    return crc32(key)


def _class(key: type) -> int:
    return _text(key.__name__)


_RULES: Final[dict[type, _Rule]] = {
    type(None): lambda _: 0x4E6F6E65,
    str: _text,
    bytes: _bytes,
    int: _integer,
    bool: _integer,
    float: _ratio,
    Fraction: _ratio,
    Decimal: _decimal,
    complex: _complex,
    tuple: _sequence,
    frozenset: _set,
    datetime: _moment,
    time: _moment,
    date: _date,
    timedelta: _span,
    UUID: _uuid,
    PurePath: _path,
}


@lru_cache(maxsize=256)
def _rule_for(kind: type) -> _Rule:
    """A key follows the rule of the class that decides what it is equal to."""
    judge = next(each for each in kind.__mro__ if "__eq__" in vars(each))
    if judge in _RULES:
        return _RULES[judge]
    if judge is object and issubclass(kind, Enum | type):
        return _member if issubclass(kind, Enum) else _class
    if dataclasses.is_dataclass(judge) and _is_generated(vars(judge)["__eq__"]):
        names = [each.name for each in dataclasses.fields(judge) if each.compare and each.hash is not False]
        return lambda key: _sequence([getattr(key, name) for name in names])
    if judge.__module__.partition(".")[0] in ("numpy", "pandas") and (rule := _scientific_rule(kind)):
        return rule
    why = "equal only to itself" if judge is object else "compared by rules of its own"
    raise OperatorFailed(
        f"a key is or holds a {kind.__name__}, which is {why}, so equal keys might not meet; use text, "
        "numbers, tuples or frozen dataclasses"
    )


def _is_generated(method: object) -> bool:
    return getattr(getattr(method, "__code__", None), "co_filename", "") == "<string>"


def _scientific_rule(kind: type) -> _Rule | None:
    """For the scalars of NumPy and pandas, which need not be installed."""
    bases = {each.__name__ for each in kind.__mro__}
    if "timedelta64" in bases:  # It passes for an integer, but its value depends on its unit.
        return None
    if bases & {"integer", "bool", "bool_"}:
        return lambda key: _integer(int(key))
    if "floating" in bases:
        return _ratio
    if "complexfloating" in bases:
        return _complex
    return next((_RULES[each] for each in (str, bytes, datetime, timedelta) if issubclass(kind, each)), None)
