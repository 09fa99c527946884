"""PyFlink on the local cluster that its JVM starts, with Python workers in processes of their own."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path

from benchmarks import corpus, environments
from benchmarks.contenders import SLOTS, Counted, CountWords


def count(mode: str, path: Path) -> Counted:
    with corpus.divided(path, SLOTS) as directory:
        return environments.count_with("pyflink", "pyflink_words", [directory, SLOTS, mode])


def word_counter() -> AbstractContextManager[CountWords]:
    return nullcontext(partial(count, "BATCH"))


def running_counter() -> AbstractContextManager[CountWords]:
    return nullcontext(partial(count, "STREAMING"))
