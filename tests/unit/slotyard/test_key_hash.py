import enum
from collections import Counter, namedtuple
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath
from uuid import UUID

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slotyard.runner.operators.keys import routes, stable_hash
from slotyard.runner.program import OperatorFailed

Point = namedtuple("Point", "x y")
Colour = enum.Enum("Colour", "RED")
Level = enum.IntEnum("Level", "LOW")
Tag = enum.StrEnum("Tag", {"A": "word"})


class Text(str):
    pass


class Caseless(str):
    def __eq__(self, other):
        return self.lower() == other.lower()

    def __hash__(self):
        return hash(self.lower())


@dataclass(frozen=True)
class Account:
    number: float
    note: str = field(default="", compare=False)


@dataclass(frozen=True)
class Lenient:
    number: int

    def __eq__(self, other):
        return True

    def __hash__(self):
        return 0


class Autumn(tzinfo):
    def utcoffset(self, moment):
        return timedelta(hours=1 - moment.fold)


AUTUMN = Autumn()
NOON = datetime(2020, 1, 1, 12, tzinfo=UTC)
PLUS_ONE = timezone(timedelta(hours=1))

# Stored state depends on these numbers. They never change.
EQUAL_KEYS = [
    (2389155323, [None]),
    (3219615265, ["word", Text("word"), Tag.A]),
    (2937027381, ["é\udc80"]),
    (3219615265, [b"word"]),
    (438489943, [1, 1.0, True, Decimal("1.00"), Fraction(1), 1 + 0j, Level.LOW]),
    (2443496911, [0, -0.0, False, Decimal("-0")]),
    (3537558034, [-2.5, Decimal("-2.5"), Fraction(-5, 2)]),
    (2684539411, [10**22, 1e22, Decimal("1e22")]),
    (1562193301, [Decimal("1e999999999"), Decimal("10e999999998")]),
    (2654435769, [float("inf"), Decimal("Infinity")]),
    (3963534544, [1 + 2j]),
    (2162116667, [(1, "a"), Point(1.0, "a")]),
    (2444295930, [frozenset([1, 9, "a"]), frozenset(["a", 9.0, True])]),
    (651932277, [NOON, NOON.astimezone(PLUS_ONE)]),
    (308454331, [NOON.replace(tzinfo=AUTUMN), NOON.replace(tzinfo=AUTUMN, fold=1)]),
    (2932693889, [datetime(2020, 1, 2, 3, 4, 5, 6)]),
    (2977312517, [date(2020, 1, 1)]),
    (1333651045, [time(12, tzinfo=UTC), time(13, tzinfo=PLUS_ONE)]),
    (1020673117, [timedelta(days=1), timedelta(hours=24)]),
    (1987169621, [UUID(int=2**100)]),
    (1137183871, [Path("a//b/"), PurePosixPath("a/b")]),
    (3538938023, [PureWindowsPath("C:/A"), PureWindowsPath("c:\\a")]),
    (3999539852, [Account(7, "one"), Account(7.0, "other")]),
    (3339404287, [Colour.RED]),
    (2745579497, [int]),
]


@pytest.mark.parametrize(("expected", "keys"), EQUAL_KEYS)
def test_equal_keys_have_one_fixed_hash(expected, keys):
    assert all(key == keys[0] for key in keys)
    assert {stable_hash(key) for key in keys} == {expected}
    assert routes(keys[:1], 1000) == [expected % 1000]


@settings(max_examples=50)
@given(st.floats(allow_nan=False, allow_infinity=False))
def test_a_number_has_one_hash_in_every_type(number):
    assert stable_hash(number) == stable_hash(Decimal(number)) == stable_hash(Fraction(number))
    assert stable_hash(int(number)) == stable_hash(float(int(number)))


@pytest.mark.parametrize("make", [str, int, lambda n: n << 70, lambda n: n / 8, lambda n: (n % 64, n // 64)])
def test_regular_keys_spread_evenly(make):
    shares = Counter(routes([make(number) for number in range(4096)], 8))
    assert len(shares) == 8
    assert max(shares.values()) < 600


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (float("nan"), "not equal to itself"),
        ((1, Decimal("NaN")), "not equal to itself"),
        (object(), "equal only to itself"),
        (Caseless("a"), "Caseless, which is compared by rules of its own"),
        (Lenient(1), "rules of its own"),
    ],
)
def test_a_key_that_might_not_meet_its_equals_is_refused(key, message):
    with pytest.raises(OperatorFailed, match=message):
        routes(["fine", key], 2)


def test_numpy_scalars_meet_python_values():
    for key in (numpy.int8(3), numpy.uint64(2**63), numpy.float32(0.1), numpy.float64(2), numpy.bool_(True)):
        assert stable_hash(key) == stable_hash(key.item())
    assert stable_hash(numpy.str_("a")) == stable_hash("a")
    for key in (numpy.datetime64("2020"), numpy.timedelta64(1, "s"), numpy.float32("nan")):
        with pytest.raises(OperatorFailed):
            stable_hash(key)
