"""Counts the words in the standard library's sources, and prints the commonest."""

import sysconfig
from collections import Counter
from pathlib import Path

from slotyard import Flow

sources = Path(sysconfig.get_path("stdlib")) / "*.py"

flow = Flow("word-count", parallelism=2)
counts = flow.read_text(sources).flat_map(str.split).key_by(lambda word: word).count()
flow.explain()

words = Counter(dict(counts.collect()))
print(f"\n{words.total():,} words, {len(words):,} of them distinct, in {sources}")
for word, count in words.most_common(5):
    print(f"{count:>8,}  {word}")
