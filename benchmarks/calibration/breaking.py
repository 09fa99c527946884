"""What `least-stranding` counts for breaking into a whole node.

The rule: the most GPU allocated, as a mean over clusters that are each filled in three ways. Pods of eight
GPUs never come, or come throughout, or come only once the others have asked for half of the cluster.
"""

from concurrent.futures import Executor
from functools import partial
from random import Random
from statistics import mean
from typing import Final
from unittest.mock import patch

from benchmarks.calibration.pod_mixes import large_pod, machines, small_pods
from jobmanager.core import packing
from jobmanager.core.ask_mix import PARTS
from jobmanager.core.config import NodeOrder
from jobmanager.core.devices import WHOLE
from jobmanager.simulation.pods import Machine, Pod, offer_pods
from jobmanager.simulation.policies import Policy, config_for

CLUSTERS: Final = 40
COSTS: Final = (0, *(2.0**-power for power in range(8, -1, -1)))
"""In GPUs."""
LARGE_FROM: Final = {"never": 1, "throughout": 0, "late": 0.5}
_LARGE: Final = 0.02
"""Of the pods, once they have begun to come."""


def scenario(seed: int, large_from: float) -> tuple[list[Pod], list[Machine]]:
    """The pods ask for just the cluster, so that a smaller one cannot make up for one that is dropped."""
    random = Random(seed)
    nodes, small, large = machines(random), small_pods(random), large_pod(random)
    capacity, asked, pods = WHOLE * sum(node.devices for node in nodes), 0, []
    while asked < capacity:
        is_large = random.random() < _LARGE and asked >= large_from * capacity
        pods.append(large if is_large else random.choice(small))
        asked += pods[-1].gpus
    return pods, nodes


def allocated(order: NodeOrder, cost: float, seed: int) -> list[float]:
    config = config_for(Policy(node_order=order))
    with patch.object(packing, "BREAKING", round(PARTS * WHOLE * cost)):
        return [100 * offer_pods(*scenario(seed, at), config).gpu_allocation for at in LARGE_FROM.values()]


def choose(pool: Executor) -> str:
    def row(order: NodeOrder, cost: float = 0) -> float:
        results = pool.map(partial(allocated, order, cost), range(CLUSTERS))
        means = [mean(each) for each in zip(*results, strict=True)]
        cells = "".join(f"{each:12.2f}" for each in (*means, mean(means)))
        print(f"{order.value:16}{cost:8.4f}{cells}", flush=True)
        return mean(means)

    print(f"{'% allocated':16}{'cost':>8}" + "".join(f"{each:>12}" for each in (*LARGE_FROM, "mean")))
    row(NodeOrder.BEST_FIT)
    row(NodeOrder.FGD)
    return f"BREAKING = {max(COSTS, key=partial(row, NodeOrder.LEAST_STRANDING))} of a GPU"
