"""How state is divided among subtasks, so that their number can change."""

from collections.abc import Sequence
from typing import Final, TypeVar

from slotyard.runner.operators.keys import routes

_T = TypeVar("_T")
_FEWEST_GROUPS: Final = 128
_MOST_GROUPS: Final = 32_768


def default_key_groups(parallelism: int) -> int:
    """It leaves room to grow by half."""
    wanted = parallelism + parallelism // 2
    return min(max(1 << (wanted - 1).bit_length(), _FEWEST_GROUPS), _MOST_GROUPS)


def groups_of(keys: list[object], key_groups: int) -> list[int]:
    return routes(keys, key_groups)


def owner(group: int, parallelism: int, key_groups: int) -> int:
    return group * parallelism // key_groups


def owned_groups(index: int, parallelism: int, key_groups: int) -> range:
    return range(-(-index * key_groups // parallelism), -(-(index + 1) * key_groups // parallelism))


def share_of(lists: Sequence[Sequence[_T]], index: int, parallelism: int) -> list[_T]:
    """What one subtask restores of the items that each earlier subtask had."""
    if len(lists) == parallelism:
        return list(lists[index])
    items = [item for each in lists for item in each]
    size, extra = divmod(len(items), parallelism)
    start = index * size + min(index, extra)
    return items[start : start + size + (index < extra)]
