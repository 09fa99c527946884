"""The names of schedulers and scheduling strategies, and which strategy a job gets."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Final


class Scheduler(StrEnum):
    DEFAULT = "default"
    ADAPTIVE = "adaptive"
    ADAPTIVE_BATCH = "adaptive-batch"
    LEGACY = "legacy"


class Strategy(StrEnum):
    PIPELINED_REGION = "pipelined-region"
    EAGER = "eager"
    LAZY_FROM_SOURCES = "lazy-from-sources"
    VERTEXWISE = "vertexwise"


STRATEGIES: Final[Mapping[Scheduler, tuple[Strategy, ...]]] = {
    Scheduler.DEFAULT: tuple(Strategy),
    Scheduler.ADAPTIVE: (Strategy.VERTEXWISE, Strategy.PIPELINED_REGION),
    Scheduler.ADAPTIVE_BATCH: (Strategy.VERTEXWISE, Strategy.PIPELINED_REGION),
    Scheduler.LEGACY: (Strategy.LAZY_FROM_SOURCES, Strategy.EAGER),
}
"""The strategies that each scheduler can use, its own first."""


def strategy_for(scheduler: str, strategy: str) -> Strategy:
    """Either name may be empty, as in a JobSpec."""
    return Strategy(strategy) if strategy else STRATEGIES[Scheduler(scheduler or Scheduler.DEFAULT)][0]
