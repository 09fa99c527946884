"""Seeded GPU clusters, each with its own nodes and its own mix of pods."""

from random import Random
from typing import Final

from jobmanager.core.config import NodeOrder
from jobmanager.core.devices import WHOLE
from jobmanager.simulation.pods import Machine, Pod, offer_pods
from jobmanager.simulation.policies import Policy, config_for

NODES: Final = 150
LARGE_FROM: Final = {"never": 1, "throughout": 0, "late": 0.5}
"""When pods of eight GPUs begin to come: the share of the cluster that has been asked for by then."""
_LARGE: Final = 0.02
"""Their share of the pods from then on."""
_GIB: Final = 1 << 30


def allocated_under(order: NodeOrder, seed: int, large_from: float) -> float:
    """The pods ask for just the cluster, so that a smaller one cannot make up for one that is dropped."""
    random = Random(seed)
    nodes, small, large = _machines(random), _small_pods(random), _large_pod(random)
    capacity, asked, pods = WHOLE * sum(node.devices for node in nodes), 0, []
    while asked < capacity:
        is_large = random.random() < _LARGE and asked >= large_from * capacity
        pods.append(large if is_large else random.choice(small))
        asked += pods[-1].gpus
    return offer_pods(pods, nodes, config_for(Policy(node_order=order))).gpu_allocation


def _machines(random: Random) -> list[Machine]:
    """Up to four kinds, one of which has eight GPUs."""
    sizes = [8, *random.choices((1, 2, 4, 8), k=random.randint(0, 3))]
    kinds = [(size, size * random.choice((6, 8, 12, 16)), random.choice((4, 6, 8))) for size in sizes]
    return [
        Machine(f"node{number}", cpus * 1000, cpus * memory * _GIB, devices)
        for number, (devices, cpus, memory) in enumerate(random.choices(kinds, k=NODES))
    ]


def _small_pods(random: Random) -> list[Pod]:
    """Twenty kinds, the k-th of which comes 1/k as often as the first. None takes eight GPUs."""
    sharing, plain = random.choice((0, 0.3, 0.6)), random.choice((0, 0.1, 0.3))
    pods = [_pod(WHOLE, random)] * 60
    for rank in range(2, 21):
        if random.random() < plain:
            gpus = 0
        elif random.random() < sharing:
            gpus = random.randrange(50, WHOLE, 50)
        else:
            gpus = WHOLE * random.choice((1, 1, 1, 2, 2, 4))
        pods += [_pod(gpus, random)] * (60 // rank)
    return pods


def _large_pod(random: Random) -> Pod:
    """It fits any whole node of eight."""
    cpus = 8 * random.randint(2, 6)
    return Pod(cpus * 1000, cpus * 4 * _GIB, 8 * WHOLE)


def _pod(gpus: int, random: Random) -> Pod:
    cpus = max(1, round(random.uniform(2, 14) * (gpus or WHOLE) / WHOLE))
    return Pod(cpus * 1000, cpus * random.choice((2, 4, 6)) * _GIB, gpus)
