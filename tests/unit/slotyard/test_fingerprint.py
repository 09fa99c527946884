"""A function's pickle is reused only while nothing that went into it has changed."""

import math
import pickle
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slotyard.calls.fingerprint import ingredients
from slotyard.calls.packing import Packer
from slotyard.runner.values import Code

SOURCE = """
first = second = third = None

def helper(default=None):
    return second, default

def make():
    cell = None
    def function(default=None, **_):
        return first, (lambda: third)(), helper(), cell, default, function_attribute(), helper.__doc__
    return function

def function_attribute():
    return getattr(helper, "attribute", None)
"""

atoms = st.sampled_from([None, 0, 0.0, -0.0, False, 1, 1.0, True, "", b"", math, len, int]) | st.integers()
contents = st.recursive(
    atoms, lambda inner: st.tuples(inner, inner) | st.lists(inner, max_size=2), max_leaves=3
)
CHANGES = {
    "global": lambda space, function, value: space.update(first=value),
    "helper's global": lambda space, function, value: space.update(second=value),
    "inner global": lambda space, function, value: space.update(third=value),
    "cell": lambda space, function, value: setattr(function.__closure__[0], "cell_contents", value),
    "default": lambda space, function, value: setattr(function, "__defaults__", (value,)),
    "helper's default": lambda space, function, value: setattr(space["helper"], "__defaults__", (value,)),
    "attribute": lambda space, function, value: setattr(space["helper"], "attribute", value),
    "docstring": lambda space, function, value: setattr(space["helper"], "__doc__", repr(value)),
    "redefinition": lambda space, function, value: exec(f"def helper(_=0): return {repr(value)!r}", space),
    "in place": lambda space, function, value: grow(function()),
}


def grow(value):
    if isinstance(value, list | tuple):
        for item in value:
            grow(item)
    if isinstance(value, list):
        value.append(0)


def script():
    space = {"__name__": "__main__"}
    exec(SOURCE, space)
    return space, space["make"]()


@given(st.lists(st.tuples(st.sampled_from(sorted(CHANGES)), contents), max_size=8))
def test_packed_function_always_behaves_as_the_function_does_now(changes):
    packer, (space, function) = PACKER, script()
    for change, value in [("global", None), *changes]:
        CHANGES[change](space, function, value)
        loaded = pickle.loads(Code(*pickle.loads(packer.callee(function).code)).function)
        assert repr(loaded()) == repr(function())


PACKER = Packer(None, ())


@given(atoms)
def test_closures_over_the_same_constant_share_one_pickle(value):
    def make():
        return lambda: (value, math.pi)

    assert PACKER.callee(make()) is PACKER.callee(make())


@pytest.mark.parametrize("value", [[], {}, bytearray(), object(), ([],), [].append, partial(abs)])
def test_anything_mutable_prevents_reuse(value):
    assert ingredients(value) is None
    assert ingredients(lambda: value) is None
    assert ingredients(lambda default=value: default) is None
    assert ingredients(lambda *, keyword=value: keyword) is None


def test_recursion_and_empty_cells_end_the_search():
    def recursive():
        return recursive(), recursive()

    def early():
        return unset

    assert ingredients(recursive) is None
    assert ingredients(early) is None
    unset = 1
    assert ingredients(early) is not None
