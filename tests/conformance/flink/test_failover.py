from jobmanager.execution.invalidation import invalidated
from jobmanager.execution.regions import Regions
from jobmanager.execution.restarts import ExponentialDelay, FailureRate, FixedDelay, Restarts
from tests.conformance.cases import flink_cases
from tests.conformance.flink.graphs import Graph


@flink_cases("failover")
def test_failover(case):
    given = case["input"]
    graph = Graph(given["graph"])
    lost, created = (set(map(graph.number, given[key])) for key in ("lost", "created"))

    found = invalidated(
        graph.topology, Regions(graph.topology), [graph.number(given["failed"])], lambda _, each: each in lost
    )

    assert sorted(map(graph.name, found - created)) == sorted(case["expected"]["restart"])


def policy_of(given):
    def seconds(key):
        return given[key] / 1000

    match given["strategy"]:
        case "fixed-delay":
            return FixedDelay(given["attempts"], seconds("delay"))
        case "failure-rate":
            return FailureRate(given["max_failures"], seconds("interval"), seconds("delay"))
        case "exponential-delay":
            return ExponentialDelay(
                seconds("initial"),
                seconds("max"),
                given["multiplier"],
                0,
                seconds("reset"),
                given.get("attempts"),
            )
    raise AssertionError(f"unknown restart strategy {given['strategy']!r}")


@flink_cases("restart")
def test_restart(case):
    restarts = Restarts(policy_of(case["input"]), seed=0)
    delays = []
    for at in case["input"]["failures"]:
        delays.append(restarts.after_failure(at / 1000))
        if delays[-1] is None:
            break

    assert delays == [None if each is None else each / 1000 for each in case["expected"]["delays"]]
