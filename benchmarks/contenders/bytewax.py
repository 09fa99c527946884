"""Bytewax with one process for each slot, and no recovery store."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Final

from benchmarks import corpus, environments
from benchmarks.contenders import SLOTS, Counted, CountWords

# The network namespace is the measurement's own, so these ports are free.
ADDRESSES: Final = [f"127.0.0.1:{2101 + slot}" for slot in range(SLOTS)]


def count(program: str, path: Path) -> Counted:
    with corpus.divided(path, SLOTS) as directory:
        processes = ([directory, slot, *ADDRESSES] for slot in range(SLOTS))
        return environments.count_with("bytewax", program, *processes)


def word_counter() -> AbstractContextManager[CountWords]:
    return nullcontext(partial(count, "bytewax_words"))


def running_counter() -> AbstractContextManager[CountWords]:
    return nullcontext(partial(count, "bytewax_stream"))
