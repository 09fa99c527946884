"""One process with `collections.Counter`, which shows what the counting itself costs."""

from contextlib import AbstractContextManager, nullcontext

from benchmarks.contenders import CountWords, timed
from benchmarks.corpus import count_words


def word_counter() -> AbstractContextManager[CountWords]:
    return nullcontext(timed(lambda path: count_words(path).items()))
