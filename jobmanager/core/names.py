"""Which names of queues, users and groups are legal, and how a message shows one that may not be."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from functools import lru_cache
from typing import Final

QUEUE_NAME: Final = re.compile(r"[a-zA-Z0-9_:#/@-]{1,64}")
QUEUE_NAME_RULE: Final = "a queue's name is 1 to 64 letters, digits and _ - : # / @"
USER_NAME: Final = re.compile(r"[_a-zA-Z][a-zA-Z0-9:#/_.@-]*[$]?")
GROUP_NAME: Final = re.compile(r"[_a-zA-Z][a-zA-Z0-9:_.-]*")

_SPECIAL: Final = frozenset("^$*+?()[{}|")
_SHOWN: Final = 80
# Files written for YuniKorn use Go's syntax, in which these mean something and in Python's do not.
_POSIX_CLASSES: Final = {
    "[:alnum:]": "a-zA-Z0-9",
    "[:alpha:]": "a-zA-Z",
    "[:digit:]": "0-9",
    "[:lower:]": "a-z",
    "[:upper:]": "A-Z",
    "[:word:]": "a-zA-Z0-9_",
    "[:xdigit:]": "a-fA-F0-9",
}


def is_pattern(entries: tuple[str, ...]) -> bool:
    """Whether a filter's list is a regular expression, and not names."""
    return len(entries) == 1 and not _SPECIAL.isdisjoint(entries[0])


@lru_cache(maxsize=256)
def pattern(text: str) -> re.Pattern[str]:
    for name, characters in _POSIX_CLASSES.items():
        text = text.replace(name, characters)
    return re.compile(text, re.ASCII)


def printable(text: str) -> str:
    """Short, on one line, and with no control codes."""
    clipped = text if len(text) <= _SHOWN else text[:_SHOWN] + "..."
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in clipped)


def quoted(text: str) -> str:
    return f'"{printable(text)}"'


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A bracket that names the closest known word, or nothing."""
    return "".join(f' (did you mean "{close}"?)' for close in get_close_matches(word, known, 1))
