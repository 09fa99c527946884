"""A seeded text whose words follow Zipf's law, and the plain count that every contender must match."""

import random
import string
import tempfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate, chain
from pathlib import Path
from typing import Final

MB: Final = 1_000_000
VOCABULARY: Final = 100_000
SEED: Final = 1
CACHE: Final = Path(__file__).resolve().parent.parent / "build" / "benchmarks"


def vocabulary(rng: random.Random) -> list[str]:
    """By rank. Common words are short, as in a real language."""
    words: dict[str, None] = {}
    while len(words) < VOCABULARY:
        length = max((len(words) + 1).bit_length() // 3 + rng.randint(1, 3), 2)
        words["".join(rng.choices(string.ascii_lowercase, k=length))] = None
    return list(words)


def text(size: int) -> Path:
    """A file of `size` bytes, to the next line's end. It is made once for each version of this module."""
    path = CACHE / f"words-{size}-{zlib.crc32(Path(__file__).read_bytes()):08x}.txt"
    if not path.exists():
        rng = random.Random(SEED)
        words = vocabulary(rng)
        weights = list(accumulate(1 / rank for rank in range(1, VOCABULARY + 1)))
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=CACHE, delete=False) as draft:
            while size > 0:
                line = rng.choices(words, cum_weights=weights, k=rng.randint(6, 20))
                size -= draft.write(" ".join(line) + "\n")
        Path(draft.name).rename(path)
    return path


def count_words(path: Path) -> Counter[str]:
    with path.open() as lines:
        return Counter(chain.from_iterable(map(str.split, lines)))


@contextmanager
def divided(path: Path, parts: int) -> Iterator[Path]:
    """The same lines in several files, for peers that give each file to one reader."""
    lines = path.read_bytes().splitlines(keepends=True)
    with tempfile.TemporaryDirectory() as scratch:
        for part in range(parts):
            Path(scratch, f"{part}.txt").write_bytes(b"".join(lines[part::parts]))
        yield Path(scratch)
