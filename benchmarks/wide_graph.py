"""Takes two vertices joined all-to-all through the JobManager's graph code, and times each step."""

import gc
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from jobmanager.execution.batch_parallelism import Bounds
from jobmanager.execution.graph import ExecutionGraph
from jobmanager.execution.invalidation import invalidated
from jobmanager.execution.plan import DataflowPlan, JobId, JobKind, JobLabel, JobPlan, VertexLabel, VertexPlan
from jobmanager.execution.regions import Regions
from jobmanager.execution.restarts import FixedDelay
from jobmanager.execution.slot_sharing import share_slots
from jobmanager.execution.strategies import strategy_named
from jobmanager.execution.topology import Edge, Exchange, Pattern, Topology
from slotyard.indexes import Indexes
from slotyard.resources import Resources


def plan_of(width: int, exchange: Exchange) -> JobPlan:
    return JobPlan(
        JobLabel("wide", "bench", JobKind.DATAFLOW),
        [
            VertexPlan(VertexLabel(name, Resources()), Indexes([range(width)]), first)
            for name, first in (("map", 0), ("reduce", width))
        ],
        edges=[Edge(0, 1, Pattern.ALL_TO_ALL, exchange)],
        dataflow=DataflowPlan([width, width], Bounds(1, width, 1), FixedDelay(1, 0)),
    )


def seconds_by_step(width: int, exchange: str) -> dict[str, float]:
    seconds: defaultdict[str, float] = defaultdict(float)
    subtasks = range(2 * width)

    @contextmanager
    def timed(step: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        seconds[step] += time.perf_counter() - started

    gc.collect()
    with timed("build"):
        plan = plan_of(width, Exchange[exchange.upper()])
        topology = Topology([width, width], plan.edges)
        graph = ExecutionGraph(JobId(1), plan, epoch=1, at=0)
        for vertex in graph.vertices:
            vertex.open(width)
        # A real job makes an Execution only when it needs one. Flink's figure includes them all.
        executions = [graph.vertex_of(each).claim(each) for each in subtasks]
    with timed("regions"):
        regions = Regions(topology)
        region_count = sum(regions.of(each)[0] == each for each in subtasks)
    with timed("build"):
        strategy = strategy_named(plan.strategy, topology, regions)
        batches = strategy.start()
        slots = share_slots(topology, subtasks)
    with timed("failover"):
        # The largest set that there is: a consumer fails, and finds every partition lost.
        restarted = invalidated(topology, regions, [width], lambda _edge, _producer: True)
    with timed("finish"):
        for each in subtasks:
            batches += strategy.finished(each)
    assert all(executions) and len(slots) == width
    assert region_count == (len(subtasks) if exchange == "blocking" else 1)
    assert len(restarted) == sum(len(batch.subtasks) for batch in batches) == len(subtasks)
    return seconds
