"""The systems under measurement, one module each, imported only by the process that measures them."""

import importlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Final, Protocol, cast

SLOTS: Final = 2

# Each contender's module name, and the package that it needs.
PACKAGES: Final[Mapping[str, str]] = {
    "slotyard": "slotyard",
    "pool": "concurrent",
    "ray": "ray",
    "dask": "distributed",
}


class Cluster(Protocol):
    def call(self, function: Callable[[int], int], argument: int) -> int:
        """Submit one call and wait for its result."""

    def call_each(self, function: Callable[[int], int], arguments: Iterable[int]) -> list[int]:
        """Submit one task for each argument, then collect the results in order."""

    def run_commands(self, count: int) -> int:
        """Run /bin/true in `count` tasks, and return how many succeeded."""


class Contender(Protocol):
    """What a contender's module provides."""

    def cluster(self) -> AbstractContextManager[Cluster]:
        """Start a local cluster with `SLOTS` slots."""

    def quick_start(self) -> AbstractContextManager[Cluster]:
        """Get `SLOTS` slots the way a script does on a machine with no cluster."""


def load(name: str) -> Contender:
    return cast(Contender, importlib.import_module(f"{__name__}.{name}"))
