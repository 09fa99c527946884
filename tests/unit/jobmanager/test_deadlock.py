"""Only a wait that can never end is called a deadlock."""

import pytest

from jobmanager.core.objects import Submission
from jobmanager.core.placement import Applicant
from jobmanager.core.reservations import DELAY
from jobmanager.scheduling.deadlock import find_deadlock
from tests.core import config, terms
from tests.queues import queue
from tests.unit.jobmanager.world import plan


def start(world, *arguments, **options):
    job = world.dispatcher.jobs[world.submit(plan(*arguments, **options))]
    world.settle()
    return job


def slots(job):
    return list(job.slots.values())


def starved(world, *waits):
    """Each wait is a slot, or a job with one slot, and then the jobs that it waits for."""
    awaited = {slots(each)[0] if hasattr(each, "graph") else each: jobs for each, *jobs in waits}
    return find_deadlock(awaited, world.dispatcher.rm.home).starved


def test_every_slot_must_wait_and_submitting_is_not_waiting(make_world):
    world = make_world(a=2)
    first, second, child, other = (start(world) for _ in range(4))

    assert starved(world) == set()
    assert starved(world, (second, other)) == set()
    assert starved(world, (first, child), (second, other)) == {child, other}


def test_task_is_not_stuck_while_one_of_its_jobs_can_go_on(make_world):
    world = make_world(a=2)
    parent, running, large = start(world), start(world), start(world, cpus=2)

    assert starved(world, (parent, large, running)) == set()
    assert starved(world, (parent, large)) == {large}


@pytest.mark.parametrize(
    "options", [{"require": frozenset({("disk", "ssd")})}, {"cpus": 3}, {"queue": "root.small", "cpus": 2}]
)
def test_child_that_waits_for_nodes_or_quota_is_no_deadlock(make_world, options):
    world = make_world(config=config(queue("default"), queue("small", max=1)), a=2)
    parent = start(world, cpus=2, queue="root.default")
    child = start(world, **{"queue": "root.default", **options})

    assert starved(world, (parent, child)) == set()


@pytest.mark.parametrize("limit", [{"max": 1}, {"maxapplications": 1}])
def test_parent_can_hold_the_quota_or_the_seat_that_its_child_needs(make_world, limit):
    world = make_world(config=config(queue("small", **limit)), a=4)
    parent, child = start(world, queue="root.small"), start(world, queue="root.small")

    assert starved(world, (parent, child)) == {child}


def test_child_without_a_seat_while_a_job_that_needs_the_parents_slot_keeps_one(make_world):
    world = make_world(config=config(queue("small", maxapplications=2)), a=2)
    parent, brief = start(world, queue="root.small"), start(world, queue="root.small")
    large = start(world, cpus=2, queue="root.small")
    world.work(only=brief.graph.id)
    child = start(world, queue="root.small")

    assert brief.ended and not slots(large) and not slots(child)
    assert starved(world, (parent, child)) == {child}


def test_free_room_on_a_node_that_the_child_cannot_use_does_not_help(make_world):
    world = make_world(a=1)
    parent, child = start(world), start(world, require=frozenset({("kubernetes.io/hostname", "a")}))
    world.add_node("b", 4)
    world.settle()

    assert starved(world, (parent, child)) == {child}


def test_job_with_a_slot_that_is_not_stuck_makes_progress(make_world):
    world = make_world(a=3)
    top, middle, leaf = start(world), start(world, 2), start(world)
    one, two = slots(middle)

    assert starved(world, (top, middle), (one, leaf)) == set()
    assert starved(world, (top, middle), (one, leaf), (two, leaf)) == {leaf}


def test_child_behind_room_gathered_for_a_gang_that_needs_the_parents_slot(make_world):
    world = make_world(a=2, b=2)
    parent, gang = start(world), start(world, 4, gang=True)
    world.pass_time(DELAY)
    world.settle()
    child = start(world)

    assert not slots(gang) and not slots(child)
    assert starved(world, (parent, child)) == {child}


def test_child_behind_a_gang_that_will_start_only_has_to_wait(make_world):
    world = make_world(a=4)
    parent, _, gang = start(world), start(world), start(world, 3, gang=True)
    world.pass_time(DELAY)
    world.settle()
    child = start(world)

    assert not slots(gang) and not slots(child)
    assert starved(world, (parent, child)) == set()


def test_one_waiting_container_keeps_its_whole_pod_and_two_keep_no_more(make_world):
    world = make_world(a=3)
    dispatcher, rm = world.dispatcher, world.dispatcher.rm
    application = rm.add_application(rm.home, Submission("pod", Applicant("ann", (), "")))
    rm.ask(application, "pod", terms(2), 1)
    world.settle()
    (allocation,) = application.allocations.values()
    one, two = (
        dispatcher.jobs[dispatcher.bind(allocation, name, 0, plan(), b"", world.now)] for name in "xy"
    )
    for _ in range(2):
        world.step()
        world.commit()
    _, small, large = start_unsent(world), start_unsent(world), start_unsent(world, cpus=2)

    assert slots(one)[0].id != allocation.id
    assert starved(world, (one, large)) == {large}
    assert starved(world, (one, small), (two, small)) == set()


def start_unsent(world, **options):
    """A model node would count each container as the whole pod, so it hears nothing."""
    job = world.dispatcher.jobs[world.submit(plan(**options))]
    world.step()
    return job
