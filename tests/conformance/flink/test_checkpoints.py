from jobmanager.execution.adaptive import Wish, desired_slots, fit
from jobmanager.execution.checkpoints import plan_checkpoint
from tests.conformance.cases import flink_cases
from tests.conformance.flink.graphs import Graph


@flink_cases("checkpoint_plan")
def test_checkpoint_plan(case):
    graph, expected = Graph(case["input"]["graph"]), case["expected"]

    plan = plan_checkpoint(graph.topology, set(map(graph.number, case["input"]["finished"])))

    assert sorted(map(graph.name, plan.trigger)) == sorted(expected["trigger"])
    assert sorted(map(graph.name, plan.wait_for)) == sorted(expected["wait_for"])
    assert sorted(graph.vertices[each]["id"] for each in plan.fully_finished) == sorted(
        expected["fully_finished"]
    )


@flink_cases("adaptive_parallelism")
def test_adaptive_parallelism(case):
    vertices = case["input"]["vertices"]
    wishes = [Wish(each["lower"], each["upper"], each["group"]) for each in vertices]

    fitted = fit(wishes, case["input"]["slots"])

    assert desired_slots(wishes) == case["expected"]["desired_slots"]
    assert (fitted and dict(zip((each["id"] for each in vertices), fitted, strict=True))) == case["expected"][
        "parallelism"
    ]
