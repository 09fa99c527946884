"""Only a wait that can never end is called a deadlock."""

from slotyard.nesting import Snapshot
from slotyard.wire.v1 import jobs_pb2 as pb
from slotyard.wire.v1 import queues_pb2

ONE = pb.Resources(cpus=1)


def job(id, slots="", parent="", waiting=0, cpus=1, queue="root.a"):
    """Each letter of `slots` is a slot of one CPU."""
    return pb.JobStatus(
        id=id,
        queue=queue,
        parent_slot=parent,
        resources=pb.Resources(cpus=cpus),
        tasks={"RUNNING": len(slots), "SCHEDULED": waiting},
        allocations=[pb.Allocation(id=slot, node="node", granted=ONE) for slot in slots],
    )


def starved(cpus, *jobs, **limits):
    held = pb.Resources(cpus=sum(len(each.allocations) for each in jobs))
    node = pb.Node(name="node", state="ALIVE", capacity=pb.Resources(cpus=cpus), allocated=held)
    return Snapshot(jobs, [node], [queues_pb2.Queue(name="root.a", **limits)]).deadlock().jobs


def test_every_slot_waits_for_a_child():
    assert starved(2, job(1, "ab"), job(2, parent="a", waiting=1), job(3, parent="b", waiting=1)) == (3, 2)


def test_a_slot_that_will_come_free_is_waited_for():
    child = job(2, parent="a", waiting=1)
    assert starved(2, job(1, "ab"), child) == ()
    assert starved(2, job(1, "a"), child, job(3, "b")) == ()
    assert starved(2, job(1, "ab"), child, job(3, parent="b")) == ()


def test_a_slot_that_will_come_free_is_no_help_if_it_is_too_small():
    assert starved(2, job(1, "ab"), job(2, parent="a", waiting=1, cpus=2)) == (2,)


def test_a_running_child_frees_its_parent_unless_it_waits_too():
    family = [job(1, "a"), job(2, "b", parent="a")]
    assert starved(2, *family, job(3, parent="a", waiting=1)) == ()
    assert starved(2, *family, job(3, parent="b", waiting=1)) == (3,)


def test_parents_may_fill_only_their_queue():
    jobs = [job(1, "a"), job(2, parent="a", waiting=1), job(3, "b", queue="root.b")]
    assert starved(8, *jobs) == ()
    assert starved(8, *jobs, max=queues_pb2.Maximum(cpus=1)) == (2,)
    assert starved(8, *jobs, max_applications=1) == (2,)


def test_a_child_that_waits_for_a_larger_node_is_left_to_wait():
    assert starved(1, job(1, "a"), job(2, parent="a", waiting=1, cpus=4)) == ()
