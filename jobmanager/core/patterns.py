"""Matches the regular expressions of placement filters in time that is linear in the name.

`re` backtracks, so that `^([a-z]+-?)+$` and one long user name would stop the JobManager. Here it only checks
the syntax and tests single characters, and every path through the pattern is followed at once.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Final

from jobmanager.core import names

STEPS: Final = 4000
"""In a pattern once its counted repeats are written out."""

_Step = re.Pattern[str] | tuple[int, ...]
"""A test of one character or position, or the distances to the steps that may come next."""

_TOKEN: Final = re.compile(
    r"""
      \(\?(?P<flags>[ims]+)\)
    | (?P<group>\((?:\?P<[^>]+>|\?(?P<scoped>[ims]*(?:-[ims]+)?):|(?!\?)))
    | (?P<repeat>[*+?]|\{[0-9]*,[0-9]*\}|\{[0-9]+\})(?P<manner>[?+]?)
    | (?P<unsupported>\(\?..|\\(?![0-7]{3})[1-9])
    | \[\^?\]?(?:\\.|[^\]\\])*\]
    | \\(?:x..|u.{4}|U.{8}|N\{[^}]*\}|[0-7]{1,3}|.)
    | .
    """,
    re.VERBOSE | re.DOTALL,
)
_COUNTS: Final = {"*": "{0,}", "+": "{1,}", "?": "{0,1}"}


class Unsupported(ValueError):
    """Its message follows "which"."""


@lru_cache(maxsize=4096)
def search(pattern: str, name: str) -> bool:
    steps, waiting = compiled(pattern), list[int]()
    for at in range(len(name) + 1):
        due, waiting, seen = [0, *waiting], [], set()
        while due:
            if (number := due.pop()) == len(steps):
                return True
            if number in seen:
                continue
            seen.add(number)
            if isinstance(step := steps[number], tuple):
                due.extend(number + distance for distance in step)
            elif match := step.match(name, at):
                (due if match.end() == at else waiting).append(number + 1)
    return False


@lru_cache(maxsize=256)
def compiled(pattern: str) -> tuple[_Step, ...]:
    """Raises Unsupported, or what `re.compile` does."""
    return tuple(_group(_TOKEN.finditer(names.pattern(pattern).pattern), ()))


def _group(tokens: Iterator[re.Match[str]], flags: tuple[str, ...]) -> list[_Step]:
    """Reads up to the closing bracket. `flags` has those of the groups around it, the innermost first."""
    choices: list[list[_Step]] = []
    steps: list[_Step] = []
    last = 0
    for token in tokens:
        if token["unsupported"] or token["manner"] == "+":
            raise Unsupported(
                f"uses {names.quoted(token[0])}: a filter takes no back-reference, look-around, "
                "possessive repeat, comment, or flag other than i, m and s"
            )
        if token[0] == ")":
            break
        if token[0] == "|":
            choices, steps = [*choices, steps], []
        elif token["flags"]:
            flags = (token["flags"], *flags)
        elif token["repeat"]:
            steps[last:] = _repeat(steps[last:], token["repeat"])
        else:
            last = len(steps)
            inner = (token["scoped"], *flags) if token["scoped"] else flags
            steps += _group(tokens, inner) if token["group"] else [_test(token[0], flags)]
        _check_size(len(steps) + sum(map(len, choices)))
    for choice in choices:
        steps = [(1, len(choice) + 2), *choice, (len(steps) + 1,), *steps]
    return steps


def _test(atom: str, flags: tuple[str, ...]) -> _Step:
    for each in flags:
        atom = f"(?{each}:{atom})"
    return re.compile(atom, re.ASCII)


def _repeat(body: list[_Step], count: str) -> list[_Step]:
    low, comma, high = _COUNTS.get(count, count)[1:-1].partition(",")
    least = int(low or 0)
    most = int(high) if high else least
    _check_size(most * max(len(body), 1))
    if comma and not high:
        return [*body * least, (1, len(body) + 2), *body, (-len(body) - 1,)]
    optional: list[_Step] = [(1, len(body) + 1), *body]
    return body * least + optional * (most - least)


def _check_size(steps: int) -> None:
    if steps > STEPS:
        raise Unsupported(f"passes the limit of {STEPS:,} steps once its repeats are written out")
