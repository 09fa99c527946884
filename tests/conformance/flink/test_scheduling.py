from jobmanager.execution.batch_parallelism import Bounds, InputBytes, decide
from jobmanager.execution.regions import Regions
from jobmanager.execution.strategies import LazyFromSources, strategy_named
from jobmanager.execution.topology import Edge, Pattern, Topology
from slotyard.scheduler_names import Strategy
from tests.conformance.cases import flink_cases
from tests.conformance.flink.graphs import Graph, as_sets, inclusive


def strategy_of(name, topology):
    if name.startswith("lazy"):
        # Flink's default, where a job of Slotyard's waits for all of its inputs.
        return LazyFromSources(topology, any_input=True)
    return strategy_named(Strategy(name.replace("_", "-")), topology, Regions(topology))


@flink_cases("schedule")
def test_schedule(case):
    graph = Graph(case["input"]["graph"])
    strategy = strategy_of(case["input"]["strategy"], graph.topology)

    def names(batches):
        whole = [subtasks for subtasks, together in batches if together]
        alone = [[each] for subtasks, together in batches if not together for each in subtasks]
        return graph.names(whole + alone)

    assert names(strategy.start()) == as_sets(case["expected"]["start"])
    after = [names(strategy.finished(graph.number(name))) for name in case["input"]["finish"]]
    assert after == list(map(as_sets, case["expected"]["after"]))


@flink_cases("batch_parallelism")
def test_batch_parallelism(case):
    given = case["input"]
    bounds = Bounds(given["min"], given["max"], given["bytes_per_task"])
    if "vertex_max" in given:
        bounds = bounds.capped(given["vertex_max"])
    inputs = [
        InputBytes(
            Pattern[each["pattern"]], len(each["bytes"]), list(map(sum, zip(*each["bytes"], strict=True)))
        )
        for each in given["inputs"]
    ]

    decision = decide(inputs, bounds, max(given.get("fixed") or 0, 0))

    found = {"parallelism": decision.parallelism, "inputs": [ranges_read(decision, each) for each in inputs]}
    assert found == case["expected"]


def ranges_read(decision, produced):
    topology = Topology([produced.partitions, decision.parallelism], [Edge(0, 1, produced.pattern)])
    groups = [topology.group_of_consumer(0, consumer) for consumer in topology.subtasks(1)]
    return {
        "partitions": [inclusive(group.producers) for group in groups],
        "subpartitions": [
            inclusive(
                decision.subpartitions(index, produced.pattern, len(produced.sizes), len(group.consumers))
            )
            for index, group in enumerate(groups)
        ],
    }
