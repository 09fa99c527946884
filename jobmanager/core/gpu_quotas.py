"""On TaskManagers, what files and shims count in whole GPUs is counted in thousandths."""

from dataclasses import replace

from jobmanager.core.config import Amounts, PartitionConfig, QueueConfig, Quota
from jobmanager.core.devices import WHOLE
from slotyard.resources import GPU_NAMES, GPUS


def in_thousandths(amounts: Amounts) -> Amounts:
    whole = [amounts[name] for name in (*GPU_NAMES, GPUS) if name in amounts]
    if not whole:
        return amounts
    return {name: amount for name, amount in amounts.items() if name not in GPU_NAMES} | {
        GPUS: min(whole) * WHOLE
    }


def for_taskmanagers(partition: PartitionConfig) -> PartitionConfig:
    return replace(partition, root=_queue(partition.root))


def _quota(quota: Quota) -> Quota:
    return replace(quota, guaranteed=in_thousandths(quota.guaranteed), max=in_thousandths(quota.max))


def _queue(queue: QueueConfig) -> QueueConfig:
    return replace(
        queue,
        children=tuple(map(_queue, queue.children)),
        quota=_quota(queue.quota),
        limits=tuple(replace(limit, max=in_thousandths(limit.max)) for limit in queue.limits),
        template=queue.template and replace(queue.template, quota=_quota(queue.template.quota)),
    )
