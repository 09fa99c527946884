"""Steps and jobs that depend on others, on model nodes."""

import os
import random
from dataclasses import replace

import pytest

from jobmanager.core.explain import Explanation
from jobmanager.execution.attempt import Detail
from jobmanager.execution.plan import JobKind, JobLabel, JobPlan
from jobmanager.execution.topology import Edge, Pattern
from slotyard.scheduler_names import Strategy
from slotyard.states import JobState
from tests.unit.jobmanager.world import do_one, network_faults, numbered, plan, recover_and_finish, vertex

SEEDS = range(int(os.environ.get("FAULT_SEEDS", "6")))
FAILED = Detail("exit-code", "exit code 1", 1)


def nightly(strategy=Strategy.PIPELINED_REGION):
    """Its subtasks are: fetch 0-1, clean 2-5, check 6-9, train 10-11, report 12 and aside 13."""
    vertices = [
        vertex("fetch", 2, retries=1),
        vertex("clean", 4, retries=1),
        vertex("check", 4),
        vertex("train", 2, gang=True, retries=1),
        vertex("report"),
        vertex("aside", no_requeue=True),
    ]
    edges = [Edge(0, 1), Edge(1, 2, Pattern.POINTWISE), Edge(2, 3), Edge(3, 4)]
    return JobPlan(
        JobLabel("nightly", "ann", JobKind.STEPS), numbered(vertices), edges=edges, strategy=strategy
    )


NEEDS = {
    **dict.fromkeys(range(2, 6), (0, 1)),
    **{subtask: (subtask - 4,) for subtask in range(6, 10)},
    **dict.fromkeys((10, 11), range(6, 10)),
    12: (10, 11),
}


def end(world, subtask, detail=None):
    for node in world.nodes.values():
        for allocation, slot in node.slots.items():
            if slot.running and slot.running[0] == subtask:
                node.end(allocation, detail)
    world.settle()
    world.settle()


def test_a_paired_step_follows_index_by_index_and_a_failure_ends_only_what_depends_on_it(make_world):
    world = make_world(a=8)
    job = world.submit(nightly())
    world.settle()
    assert world.running(job) == [0, 1, 13]
    assert world.dispatcher.jobs[job].explain() == Explanation("dependency", "step clean waits for fetch")
    world.work()
    world.settle()
    end(world, 4)
    assert world.running(job) == [2, 3, 5, 8]
    end(world, 3, FAILED)
    end(world, 3, FAILED)
    recover_and_finish(world)

    summary = world.summary(job)
    assert (summary.state, summary.error) == ("FAILED", "step clean: 1 of 4 tasks failed: exit code 1")
    assert [each.tasks for each in summary.vertices[2:5]] == [
        {"FINISHED": 3, "CANCELED": 1},
        {"CANCELED": 2},
        {"CANCELED": 1},
    ]
    assert world.reader.latest_attempts(job, range(7, 8))[7].reason == "dependency-failed"
    assert summary.vertices[4].skipped == "it depends on check:1, which did not finish"


def test_lazy_from_sources_waits_for_the_whole_step(make_world):
    world = make_world(a=8)
    job = world.submit(nightly(Strategy.LAZY_FROM_SOURCES))
    world.work()
    world.settle()
    end(world, 4)
    assert world.running(job) == [2, 3, 5]


def test_a_retry_inherits_what_had_finished_even_across_a_crash(make_world):
    world = make_world(a=8)
    first = world.submit(nightly())
    world.run_until(lambda: world.settle() or 7 in world.running(first))
    end(world, 7, FAILED)
    recover_and_finish(world)
    again = replace(nightly(), label=replace(nightly().label, retry_of=first))
    second = world.submit(again, finished=world.reader.finished_subtasks(first))
    world.crash()
    recover_and_finish(world)

    assert world.summary(second).tasks == {"FINISHED": 14}
    assert world.reader.latest_attempts(second, range(1))[0].message == "it finished in job 1"
    assert sorted(subtask for job, subtask in world.starts if job == second) == [7, 10, 11, 12]


def test_a_job_waits_for_others_and_fails_with_one_that_it_needs(make_world):
    world = make_world(a=4)
    parent = world.submit(plan(1))
    child = world.submit(replace(plan(2), after=frozenset({parent})))
    grandchild = world.submit(replace(plan(1), after=frozenset({child})))
    anyway = world.submit(replace(plan(1), after_any=frozenset({parent, child})))
    world.settle()
    assert world.dispatcher.jobs[child].explain() == Explanation("dependency", "it waits for job 1 to finish")
    world.crash()
    world.nodes["a"].connect()
    world.work(detail=FAILED)
    recover_and_finish(world)
    late = world.submit(replace(plan(1), after=frozenset({parent})), ended={parent: JobState.FAILED})
    recover_and_finish(world)

    assert [world.summary(job).state for job in (child, grandchild, anyway, late)] == [
        "FAILED",
        "FAILED",
        "FINISHED",
        "FAILED",
    ]
    assert world.summary(grandchild).error == "it depends on job 2, which failed"
    assert {job for job, _ in world.starts} == {parent, anyway}


@pytest.mark.parametrize("seed", SEEDS)
def test_through_any_faults_a_task_starts_only_after_the_journal_has_what_it_needs(make_world, seed):
    world, chance = make_world(a=2, b=2), random.Random(seed)
    first = world.submit(nightly(chance.choice([Strategy.PIPELINED_REGION, Strategy.LAZY_FROM_SOURCES])))
    second = world.submit(replace(nightly(), **{chance.choice(["after", "after_any"]): frozenset({first})}))
    harm, checked = chance.choice([0, 0.3, 1]), set()
    for _ in range(3000):
        node, slot, actions = network_faults(world, chance)
        job = world.dispatcher.jobs.get(chance.choice([first, second]))
        do_one(
            chance,
            [
                *actions,
                (0.3 * harm, node.restart),
                (1.5 * harm, lambda node=node, slot=slot: slot and node.end(slot, FAILED)),
                (
                    0.1 * harm,
                    lambda job=job: (
                        job
                        and not job.holdings.recovering
                        and job.work.cancel_tasks([chance.randrange(14)], world.now)
                    ),
                ),
                (0.02 * harm, lambda job=job: job and job.cancel("enough", world.now)),
            ],
        )
        for job, subtask in world.starts.keys() - checked:
            checked.add((job, subtask))
            assert set(NEEDS.get(subtask, ())) <= set(world.reader.finished_subtasks(job))
            assert job == first or world.summary(first).state in ("FINISHED", "FAILED", "CANCELED")
    recover_and_finish(world)

    for summary in map(world.summary, (first, second)):
        assert sum(summary.tasks.values()) == 14 and summary.tasks.keys() <= {
            "FINISHED",
            "FAILED",
            "CANCELED",
        }
        assert (summary.state == "FINISHED") <= (summary.tasks == {"FINISHED": 14})
        assert harm or summary.state == "FINISHED"
