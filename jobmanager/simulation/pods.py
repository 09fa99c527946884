"""Offers pods to the core one at a time until the cluster is oversubscribed, to see how well it packs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Final

from jobmanager.core.config import DEFAULT_PARTITION, ONE_FAIR_QUEUE, Backfill, Config
from jobmanager.core.devices import WHOLE, Device
from jobmanager.core.objects import ApplicationId, Shape, Submission, Terms
from jobmanager.core.placement import Applicant
from jobmanager.core.rmproxy import RMProxy
from jobmanager.simulation.traces import TraceError
from slotyard.placement import Match, Placement, Selector
from slotyard.resources import GPU_TYPE, GPUS, MEMORY, VCORE, Resources

DEMAND: Final = 1.3
"""What the pods ask for in all, as a share of the GPUs."""
_MOST_PODS: Final = 2_000_000
_POINTS: Final = 200
_MODEL: Final = "gpu-model"


@dataclass(frozen=True, slots=True)
class Pod:
    vcore: int
    memory: int
    gpus: int
    """Thousandths: part of one device, or whole ones."""
    models: tuple[str, ...] = ()
    """The GPUs that will do. Empty: any."""


@dataclass(frozen=True, slots=True)
class Machine:
    name: str
    vcore: int
    memory: int
    devices: int
    model: str = ""


@dataclass(frozen=True, slots=True)
class PackingResult:
    placed: int
    unplaced: int
    gpu_allocation: float
    """The share of the GPUs that is allocated at the end."""
    series: tuple[tuple[float, float], ...]
    """The shares asked for so far and allocated so far, at about 200 points."""


def replay_pods(
    pods: Sequence[Pod],
    nodes: Sequence[Machine],
    config: Config,
    seed: int,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> PackingResult:
    capacity = WHOLE * sum(node.devices for node in nodes)
    return offer_pods(workload(pods, capacity, Random(seed)), nodes, config, progress)


def offer_pods(
    offered: Sequence[Pod],
    nodes: Sequence[Machine],
    config: Config,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> PackingResult:
    """One that fits nowhere is dropped, and none leaves. Of the config, only the node order counts."""
    capacity = WHOLE * sum(node.devices for node in nodes)
    rm = _cluster(nodes, config)
    application = rm.add_application(
        rm.home, Submission(ApplicationId("pods"), Applicant("pods", (), "", {}))
    )
    terms = {pod: Terms(_shape(pod)) for pod in set(offered)}
    placed = asked = allocated = 0
    series, step = [(0.0, 0.0)], -(-len(offered) // _POINTS)
    for number, pod in enumerate(offered, 1):
        ask = rm.ask(application, str(number), terms[pod], 1)
        rm.schedule()
        asked += pod.gpus
        if ask.allocations:
            placed, allocated = placed + 1, allocated + pod.gpus
        else:
            rm.set_count(ask, 0)
        if number % step == 0 or number == len(offered):
            series.append((asked / capacity, allocated / capacity))
            progress(number, len(offered))
    return PackingResult(placed, len(offered) - placed, allocated / capacity, tuple(series))


def workload(pods: Sequence[Pod], capacity: int, random: Random) -> list[Pod]:
    """The pods in a random order, with some added or dropped until they ask for `DEMAND` of the capacity."""
    asked, target = sum(pod.gpus for pod in pods), round(DEMAND * capacity)
    if not capacity:
        raise TraceError("no node has a GPU, so there is nothing to pack: check the nodes' gpu column")
    if not asked:
        raise TraceError("no pod asks for a GPU, so there is nothing to pack: check num_gpu and gpu_milli")
    if len(pods) * target > _MOST_PODS * asked:
        raise TraceError(f"it would take over {_MOST_PODS:,} such pods to fill these GPUs: list fewer nodes")
    chosen = list(pods)
    random.shuffle(chosen)
    while asked < target:
        chosen.append(random.choice(pods))
        asked += chosen[-1].gpus
    while asked - chosen[-1].gpus >= target:
        asked -= chosen.pop().gpus
    random.shuffle(chosen)
    return chosen


def _cluster(nodes: Sequence[Machine], config: Config) -> RMProxy:
    (plain,) = ONE_FAIR_QUEUE.partitions
    given = next((each for each in config.partitions if each.name == DEFAULT_PARTITION), config.partitions[0])
    partition = replace(plain, node_order=given.node_order, weights=given.weights, backfill=Backfill.NONE)
    rm = RMProxy(config=Config((partition,)))
    for each in nodes:
        devices = [Device(str(number), each.model) for number in range(each.devices)]
        capacity = Resources({VCORE: each.vcore, MEMORY: each.memory})
        rm.set_schedulable(rm.add_node(rm.home, each.name, capacity, {_MODEL: each.model}, devices), True)
    return rm


def _shape(pod: Pod) -> Shape:
    """An ask names one type of GPU at most. A choice of several is a node selector, as in Kubernetes."""
    amounts = {VCORE: pod.vcore, MEMORY: pod.memory, GPUS: pod.gpus}
    if pod.gpus and len(pod.models) > 1:
        selector = Selector("its gpu_spec", ((Match(_MODEL, "In", pod.models),),))
        return Shape(Resources(amounts), placement=Placement((selector,)))
    return Shape(Resources(amounts | {GPU_TYPE + model: pod.gpus for model in pod.models}))
