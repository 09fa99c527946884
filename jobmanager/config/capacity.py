"""Compares what a file guarantees with what the nodes offer."""

from collections import Counter
from collections.abc import Iterator, Mapping

from jobmanager.core.config import DEFAULT_PARTITION, Config, QueueConfig
from slotyard.resources import GPU_NAMES, GPUS, describe


def unbacked_guarantees(config: Config, capacity: Mapping[str, int]) -> Iterator[str]:
    """A warning for each resource that is short. A cluster with no nodes yet gets none."""
    for partition in config.partitions:
        if partition.name != DEFAULT_PARTITION or not any(capacity.values()):
            continue
        for name, amount in _guaranteed(partition.root).items():
            if amount > (offered := capacity.get(name, 0)):
                yield (
                    f"the guarantees add up to {describe(name, amount)}, and the nodes offer "
                    f"{describe(name, offered) if offered else 'none'}\n"
                    "they cannot all be met at once; lower them, or add nodes"
                )


def _guaranteed(queue: QueueConfig) -> dict[str, int]:
    """A resource that the queue's own guarantee does not name counts as the sum of its children's."""
    below = Counter[str]()
    for child in queue.children:
        below.update(_guaranteed(child))
    own = dict(queue.quota.guaranteed)
    if gpus := [own.pop(name) for name in GPU_NAMES if name in own]:
        own[GPUS] = min(gpus) * 1000
    return {**below, **own}
