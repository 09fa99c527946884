import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobmanager.execution import transitions
from jobmanager.execution.failures import Failures
from jobmanager.execution.graph import ExecutionGraph
from jobmanager.execution.subtask_set import SubtaskSet
from slotyard.states import ENDED, JobState, TaskState
from tests.unit.jobmanager.world import plan


@pytest.mark.parametrize(("table", "states"), [(transitions.JOB, JobState), (transitions.TASK, TaskState)])
def test_tables_cover_every_state_and_only_ended_states_are_final(table, states):
    assert set(table) == set(states)
    assert {state for state, following in table.items() if not following} == ENDED


def test_job_states_are_checked_stamped_and_announced():
    graph, heard = ExecutionGraph(7, plan(), epoch=1, at=10), []
    graph.add_listener(lambda *change: heard.append(change))
    graph.transition(JobState.RUNNING, 11)
    graph.transition(JobState.FINISHED, 12)

    assert heard == [(7, "RUNNING", 11), (7, "FINISHED", 12)]
    assert graph.timestamps == {"CREATED": 10, "RUNNING": 11, "FINISHED": 12}
    with pytest.raises(transitions.IllegalTransition):
        graph.transition(JobState.RUNNING, 13)


def test_timestamps_do_not_run_backwards_with_the_clock():
    graph = ExecutionGraph(7, plan(), epoch=1, at=5000)
    graph.transition(JobState.RUNNING, 1400)
    assert graph.timestamps["RUNNING"] == 5000


def test_task_states_are_checked_stamped_and_announced_in_batches():
    vertex, heard = ExecutionGraph(7, plan(3), epoch=1, at=0).vertices[0], []
    vertex.add_listener(lambda subtasks, state, at: heard.append((list(subtasks), state, at)))
    vertex.transition_untouched(TaskState.SCHEDULED, 1)
    batch = vertex.take(2, byte_budget=1000)
    vertex.transition(batch, TaskState.DEPLOYING, 2)
    vertex.transition(batch[:1], TaskState.FINISHED, 3)

    assert heard == [([0, 1, 2], "SCHEDULED", 1), ([0, 1], "DEPLOYING", 2), ([0], "FINISHED", 3)]
    assert batch[0].timestamps == {"CREATED": 0, "SCHEDULED": 1, "DEPLOYING": 2, "FINISHED": 3}
    assert {state: n for state, n in vertex.counts.items() if n} == {
        "SCHEDULED": 1,
        "DEPLOYING": 1,
        "FINISHED": 1,
    }
    with pytest.raises(transitions.IllegalTransition):
        vertex.transition(batch[:1], TaskState.RUNNING, 4)


def test_an_array_is_a_range_until_it_runs():
    tracemalloc.start()
    vertex = ExecutionGraph(7, plan(10_000_000), epoch=1, at=0).vertices[0]
    vertex.transition_untouched(TaskState.SCHEDULED, 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert vertex.waiting == 10_000_000
    assert peak < 100_000


def test_failures_are_grouped_and_bounded():
    failures = Failures()
    for index in range(1000):
        failures.add("", index, "exit-code", "exit code 1" if index % 2 else f"cause {index}", "n", "")
    groups = failures.groups()
    assert (groups[0].message, groups[0].count, groups[0].indexes[:2]) == ("exit code 1", 500, [1, 3])
    assert len(groups) == 21
    assert sum(group.count for group in groups) == 1000


@given(
    st.integers(0, 60), st.sets(st.integers(0, 59)), st.lists(st.tuples(st.booleans(), st.integers(-1, 61)))
)
def test_subtask_set_behaves_as_a_sorted_set(size, without, operations):
    without = sorted(each for each in without if each < size)
    subtasks, model = SubtaskSet(range(size), without), [each for each in range(size) if each not in without]
    for takes, number in operations:
        if takes:
            assert subtasks.take(number % 5) == model[: number % 5]
            del model[: number % 5]
        else:
            assert (number in subtasks) == subtasks.discard(number) == (number in model)
            model = [each for each in model if each != number]
        assert (list(subtasks), len(subtasks)) == (model, len(model))


def test_python_programs_that_exit_alike_are_grouped_by_their_exception():
    failures = Failures()
    for index, last in enumerate(["ValueError: 1", "a.b.MissingError", "ValueError: 2", "cat: no such file"]):
        failures.add("", index, "exit-code", "exit code 1", "n", f"Traceback\n{last}\n")
    assert [(group.message, group.indexes) for group in failures.groups()] == [
        ("exit code 1 (ValueError)", [0, 2]),
        ("exit code 1 (a.b.MissingError)", [1]),
        ("exit code 1", [3]),
    ]
