"""Throughput of a batch word count over one text, and how Slotyard's time grows with the input."""

import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Final

from benchmarks import contenders, corpus, environments
from benchmarks.contenders import CountWords
from benchmarks.corpus import MB
from benchmarks.model import AtLeast, AtMost, Benchmark, Figures, Metric
from benchmarks.workloads import WrongResult, check

SIZE: Final = 50 * MB
PYFLINK_SIZE: Final = 10 * MB
WARM_UP_SIZE: Final = 1 * MB
COPIES: Final = 10
GROWTH: Final = f"time, {COPIES * SIZE // MB} MB over {SIZE // MB}"


def check_counts(counts: Iterable[tuple[str, int]], expected: Mapping[str, int]) -> None:
    pairs = list(counts)
    check(len(pairs), len(expected))
    if missing := expected.items() - set(pairs):
        raise WrongResult(f"{len(missing):,} counts differ, such as the expected {min(missing)}")


def checked_seconds(count: CountWords, path: Path, expected: Mapping[str, int]) -> float:
    counted = count(path)
    check_counts(counted.counts, expected)
    return counted.seconds


def seconds_for_copies(count: CountWords, path: Path, expected: Mapping[str, int]) -> float:
    with tempfile.NamedTemporaryFile() as copies:
        copies.writelines([path.read_bytes()] * COPIES)
        copies.flush()
        # Otherwise the kernel writes it out while the clock runs.
        os.fsync(copies.fileno())
        return checked_seconds(count, Path(copies.name), {word: COPIES * n for word, n in expected.items()})


def measure(contender: str) -> Figures:
    path = corpus.text(PYFLINK_SIZE if contender == "pyflink" else SIZE)
    expected = corpus.count_words(path)
    with contenders.load(contender).word_counter() as count:
        # The others start afresh for each count, and leave their start out of its time.
        if contender not in environments.APART:
            count(corpus.text(WARM_UP_SIZE))
        seconds = checked_seconds(count, path, expected)
        figures = {"throughput": path.stat().st_size / MB / seconds}
        if contender == "slotyard":
            figures[GROWTH] = seconds_for_copies(count, path, expected) / seconds
    return figures


BENCHMARK: Final = Benchmark(
    name="words",
    summary=f"word count over {SIZE // MB} MB with {corpus.VOCABULARY:,} distinct words",
    contenders=("slotyard", "counter", "dask", "dask_plain", "bytewax", "pyflink"),
    measurements=(measure,),
    metrics=(
        Metric(
            "throughput",
            "MB/s",
            (AtLeast(2, ("dask",)), AtLeast(2, ("dask_plain",)), AtLeast(50, ("pyflink",))),
        ),
        Metric(GROWTH, "x", (AtMost(11),)),
    ),
)
