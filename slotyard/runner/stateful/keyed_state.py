"""Cuts keyed state into key groups for a checkpoint, and keeps emitted values apart from it."""

import pickle
from collections import defaultdict
from collections.abc import Iterator, Mapping
from copy import deepcopy
from math import inf
from typing import TypeVar, cast

from slotyard.runner.operators.base import pack
from slotyard.runner.streaming.base import State
from slotyard.runner.streaming.groups import groups_of
from slotyard.runner.values import ATOMS

_T = TypeVar("_T")


def save(entries: Mapping[object, object], key_groups: int, watermark: float = -inf) -> State:
    members: defaultdict[int, list[object]] = defaultdict(list)
    keys = list(entries)
    for key, group in zip(keys, groups_of(keys, key_groups), strict=True):
        members[group].append(key)
    keyed = {group: pack((some, [entries[key] for key in some])) for group, some in members.items()}
    return State(keyed, union=[float(watermark).hex().encode()] if watermark > -inf else [])


def saved_entries(state: State) -> Iterator[tuple[object, object]]:
    for data in state.keyed.values():
        yield from zip(*pickle.loads(data), strict=True)


def saved_watermark(state: State) -> float:
    return max((float.fromhex(each.decode()) for each in state.union), default=-inf)


def detached(value: _T) -> _T:
    """A value that shares nothing mutable with this one."""
    kind = type(value)
    if kind in ATOMS or (kind is tuple and ATOMS.issuperset(map(type, cast("tuple[object, ...]", value)))):
        return value
    try:
        return cast("_T", pickle.loads(pickle.dumps(value, 5)))
    except (pickle.PicklingError, AttributeError, TypeError):
        # Several times slower, but it need not name a class that came from the user's script.
        return deepcopy(value)
