"""A resource manager's requests against the Dispatcher, in random sequences and on a clock that leaps."""

import json
import random
from collections import Counter

import pytest

from jobmanager.config.loading import load
from jobmanager.core.decisions import application_in
from jobmanager.core.rmproxy import RMProxy
from jobmanager.rpc.resource_manager import ResourceManager
from jobmanager.rpc.si_outbox import Outbox
from jobmanager.scheduling import home_shim
from jobmanager.scheduling.bindings import UNCONFIRMED_SECONDS
from jobmanager.scheduling.dispatcher import Dispatcher
from slotyard.wire.v1 import si_pb2 as si
from tests import si as make
from tests.queues import queue
from tests.unit.jobmanager.world import plan

STOPPED = si.STOPPED_BY_RM
SEEDS = 15


def config(*partitions, most=3):
    quick = {"preemption.delay": "1s"}
    queues = [
        queue("default", properties=quick),
        queue("red", guaranteed=2, max=most + 2, properties=quick),
        queue("blue", guaranteed=3, maxapplications=2, properties=quick),
        queue("fair", max=most, properties={"application.sort.policy": "fair"}),
    ]
    root = queue("root", submitacl="*", queues=queues)
    files = [
        {"name": name, "queues": [root], "preemption": {"quotapreemptionenabled": True}}
        for name in partitions
    ]
    return load(json.dumps({"partitions": files})).config


def drain(outbox):
    outbox.streams[:] = [None]
    while (response := outbox.begin_write(None)) is not None:
        outbox.end_write(True)
        yield response


class Shim:
    """It knows only what it has been told, and checks that each response makes sense after the last."""

    def __init__(self, world, rm_id):
        self.world, self.id, self.manager = world, rm_id, None
        self.seen = Counter()
        world.dispatcher.shim_listeners.append(self._hear)
        world.dispatcher.home_shim.freed_listeners.append(lambda each: self.manager.gone(each, "freed"))
        self.register()

    def register(self):
        world, old, self.manager = self.world, self.manager, None
        self.held, self.revoked, self.echoed = {}, {}, set()
        if old:
            old.close()
            if not old.own_cluster:
                world.dispatcher.rm.remove_cluster(self.id)
                world.step()
        self.manager = ResourceManager(self.id, world.dispatcher, "u")
        if self.manager.own_cluster:
            self.manager.replay()
        else:
            world.dispatcher.rm.add_cluster(self.id)
        self.listen()

    def send(self, *items):
        self.listen()
        request, manager = make.request_for(self.id, *items), self.manager
        if isinstance(request, si.AllocationRequest):
            for release in request.releases.allocationsToRelease:
                if release.terminationType > STOPPED and release.UUID in self.held:
                    self.echoed.add(release.UUID)
            manager.update_allocations(request, self.world.now)
        elif isinstance(request, si.ApplicationRequest):
            manager.update_applications(request, self.world.now)
        else:
            manager.update_nodes(request, self.world.now)
        accepted = {each.nodeID for response in drain(manager.nodes) for each in response.accepted}
        for item in items:
            if isinstance(item, si.NodeInfo) and item.nodeID in accepted:
                self.held |= {each.UUID: each for each in item.existingAllocations}
                self.seen["recovered"] += len(item.existingAllocations)
        self.listen()

    def listen(self):
        self.world.step()
        for response in drain(self.manager.allocations):
            for new in response.new:
                assert new.UUID not in self.held
                self.held[new.UUID] = new
            for gone in response.released:
                assert gone.UUID in self.held
                self.seen[si.TerminationType.Name(gone.terminationType)] += 1
                if gone.terminationType == STOPPED:
                    del self.held[gone.UUID]
                else:
                    self.revoked[gone.UUID] = gone
        for response in drain(self.manager.applications):
            self.seen.update(each.state for each in response.updated)
        charged = {self.manager.known.uuids[each] for each in self.allocations()}
        assert self.held.keys() - self.echoed <= charged <= self.held.keys()
        assert charged == self.manager.known.by_uuid.keys()

    def partitions(self):
        return [each for each in self.world.dispatcher.rm.partitions.values() if each.cluster == self.id]

    def applications(self):
        every = (each for partition in self.partitions() for each in partition.applications.by_id.values())
        return [each for each in every if not each.submission.job]

    def allocations(self):
        return [each for application in self.applications() for each in application.allocations.values()]

    def _hear(self, decision, now):
        if self.manager and application_in(decision).partition.startswith(f"[{self.id}]"):
            self.manager.hear(decision, now)


class Fuzzer:
    def __init__(self, shim, seed):
        self.shim, self.world, self.random = shim, shim.world, random.Random(seed)
        self.serial = 0

    def pick(self, *options):
        return self.random.choice(options)

    def step(self):
        weights = {
            self.nodes: 3,
            self.applications: 3,
            self.allocations: 12,
            self.confirm: 4,
            self.wait: 4,
            self.disturb: 1,
            self.run_things: 3 * self.shim.manager.own_cluster,
        }
        self.random.choices(list(weights), list(weights.values()))[0]()

    def where(self):
        return {"app": self.pick(*"abcd"), "partitionName": self.pick(*[""] * 9, "gpu")}

    def size(self):
        return self.pick(1, 1, 1, 1, 2, 3, 0, -1)

    def group(self):
        group = self.pick("", "g", "g", "h")
        return {"taskGroupName": group, "placeholder": bool(group) and self.pick(True, False)}

    def nodes(self):
        name = self.pick("n1", "n2", "n3")
        action = self.pick(*["CREATE"] * 4, *si.NodeInfo.ActionFromRM.keys(), "DRAIN_TO_SCHEDULABLE")
        node = make.node(name, self.pick(0, 2, 4, 4, None), action)
        node.attributes["si/node-partition"] = self.where()["partitionName"]
        node.occupiedResource.CopyFrom(make.resource(vcore=self.pick(0, 0, 0, 1000, 9000)))
        for _ in range(self.pick(0, 0, 1, 2)):
            self.serial += 1
            held = make.existing(f"e{self.serial}", name, self.pick(*"abcd"), self.size(), **self.group())
            node.existingAllocations.append(held)
        self.shim.send(*self.pick([], [], [], [make.node(name, action="DECOMISSION")]), node)

    def applications(self):
        added = make.application(
            self.pick(*"abcd"),
            self.pick("", "root.red", "root.blue", "root.fair"),
            self.pick("ann", "ann", "bob"),
            partitionName=self.where()["partitionName"],
            placeholderAsk=make.resource(vcore=self.pick(0, 0, 1000, 2000, 5000)),
            gangSchedulingStyle=self.pick("Hard", "Soft"),
            executionTimeoutMilliSeconds=self.pick(0, 1, 5000),
        )
        self.shim.send(added, *self.pick([], [], [], [make.removal(**self.where())]))

    def allocations(self):
        self.shim.send(*(self.pick(self.ask, self.ask, self.release)() for _ in range(self.pick(1, 1, 3))))

    def ask(self):
        tags = self.pick({}, {}, {}, {make.REQUIRED_NODE: "n1"}, {"slotyard/allow-preempt-self": "false"})
        terms = {"tags": tags, "priority": si.Priority(priorityValue=self.pick(0, 0, 5)), **self.group()}
        return make.ask(self.pick(*"pqrs"), cpus=self.size(), count=self.size(), **self.where(), **terms)

    def release(self):
        kind = self.pick(STOPPED, *si.TerminationType.values())
        return self.pick(
            make.withdrawal(self.pick("", *"pqrs"), kind=kind, **self.where()),
            make.release(self.pick("unknown", *self.shim.held), kind=kind),
            make.release(self.pick("", "unknown"), **self.where()),
        )

    def confirm(self):
        revoked = self.shim.revoked
        self.shim.send(*(revoked.pop(uuid) for uuid in list(revoked) if self.pick(True, True, False)))

    def wait(self):
        for _ in range(self.pick(1, 1, 3, 20, 70)):
            self.world.pass_time(self.pick(0.3, 1, 5))
            for node in self.world.nodes.values():
                node.heartbeat()
                node.send()
        self.shim.listen()

    def disturb(self):
        if self.pick(True, False, False):
            self.shim.listen()
            self.shim.register()
        else:
            partitions = self.pick(("default",), ("default", "gpu"))
            self.world.dispatcher.rm.configure(config(*partitions, most=self.pick(1, 3)))

    def run_things(self):
        """Jobs run in the shim's allocations and beside them, and nodes come and go."""
        world, bindings = self.world, self.world.dispatcher.bindings
        self.shim.listen()
        match self.pick("bind", "bind", "bind", "job", "work", "settle", "settle", "node"):
            case "bind" if allocation := bindings.find(self.pick("", *self.shim.held)):
                if not bindings.jobs_in(allocation.id):
                    self.serial += 1
                    world.dispatcher.bind(allocation, "main", self.serial, plan(), b"", world.now)
                    self.shim.seen["bound"] += 1
            case "job":
                world.submit(plan(2, queue=self.pick("root.red", "root.blue")))
            case "work":
                world.work()
            case "settle":
                world.settle()
            case "node":
                node = world.nodes[self.pick("n1", "n2")]
                node.restart()
                node.connect()


def assert_journal_restores(world, shim):
    world.commit()
    restored = Dispatcher(RMProxy(config=world.dispatcher.rm.config), 99, 30)
    for instance, registered in world.reader.nodes():
        restored.restore_node(instance, registered, world.now)
    restored.home_shim.restore(*map(world.reader.documents, (home_shim.APPLICATIONS, home_shim.ALLOCATIONS)))

    def facts(applications):
        held = (each for application in applications for each in application.allocations.values())
        return {
            each.id: (each.application.submission, each.node.id, each.granted, each.ask.key) for each in held
        }

    assert facts(restored.rm.home.applications.by_id.values()) == facts(shim.applications())


def assert_all_returns(world, shim):
    shim.listen()
    shim.send(*(make.removal(each.id, partitionName=each.partition) for each in shim.applications()))
    for node in world.nodes.values():
        node.connect()
    world.run_until(lambda: not world.dispatcher.jobs, rounds=100)
    shim.listen()
    assert not shim.applications() and shim.held.keys() <= shim.echoed
    for partition in shim.partitions():
        assert not partition.books.reservations and not partition.books.waiting.lanes
        for pool in (*partition.tree.root.subtree(), *partition.books.nodes.by_id.values()):
            assert not (pool.allocated or pool.releasing or pool.promised or getattr(pool, "pending", None))
    world.commit()
    assert not world.reader.documents(home_shim.ALLOCATIONS)
    assert not world.reader.documents(home_shim.APPLICATIONS)


@pytest.mark.parametrize("rm_id", ["foreign", "local"])
def test_no_sequence_of_requests_raises_or_leaves_anything_charged(make_world, rm_id):
    world = make_world(config=config("default", "gpu"), n1=4, n2=3)
    shim = Shim(world, rm_id)
    for seed in range(SEEDS):
        fuzzer = Fuzzer(shim, seed)
        for _ in range(200):
            fuzzer.step()
        shim.listen()
        if shim.manager.own_cluster:
            assert_journal_restores(world, shim)
        assert_all_returns(world, shim)
        shim.register()

    reached = {"TIMEOUT", "PREEMPTED_BY_SCHEDULER", "PLACEHOLDER_REPLACED", "Failed", "Resuming", "Completed"}
    assert reached | {"bound" if rm_id == "local" else "recovered"} <= set(+shim.seen)


def test_the_own_cluster_takes_back_what_a_shim_never_confirms(make_world):
    world = make_world(n1=2)
    shim = Shim(world, "local")
    shim.send(make.application(placeholderAsk=make.resource(vcore=1000)))
    shim.send(make.ask("holder", taskGroupName="g", placeholder=True))
    shim.send(make.ask("real", taskGroupName="g"))
    (placeholder,) = shim.revoked

    for _ in range(int(UNCONFIRMED_SECONDS)):
        assert list(shim.held) == [placeholder]
        world.work(1)
        shim.listen()

    assert [each.allocationKey for each in shim.held.values()] == ["real"]


def test_a_message_whose_write_fails_comes_first_again_and_nothing_joins_it():
    outbox = Outbox(si.NodeResponse)
    outbox.streams.append("old")
    outbox.next_item(2).accepted.add(nodeID="a")
    first = outbox.begin_write("old")
    outbox.next_item(2).accepted.add(nodeID="b")
    outbox.streams.append("new")

    assert outbox.begin_write("new") is None
    outbox.end_write(written=False)
    assert outbox.begin_write("old") is None
    assert [[each.nodeID for each in response.accepted] for response in drain(outbox)] == [["a"], ["b"]]
    assert len(first.accepted) == 1


def test_an_outbox_is_full_by_its_items_until_some_are_written():
    outbox = Outbox(si.NodeResponse)
    for number in range(200_000):
        assert not outbox.full
        outbox.next_item(1 if number % 100 == 0 else 2)
    assert outbox.full
    next(drain(outbox))
    assert not outbox.full


def test_a_job_ends_if_its_allocation_is_revoked_in_the_step_that_would_start_it(make_world):
    world = make_world(n1=2)
    shim = Shim(world, "local")
    shim.send(make.application(executionTimeoutMilliSeconds=1000))
    shim.send(make.ask(taskGroupName="g", placeholder=True))
    world.dispatcher.bind(shim.allocations()[0], "main", 0, plan(), b"", world.now)
    world.step()

    # The commit wakes the job, which has its slot and waits for the journal.
    world.commit()
    world.pass_time(2)
    world.settle()

    assert not world.dispatcher.jobs and not world.starts


def test_a_waiting_application_is_restored_and_ends_if_its_shim_never_takes_it_up(make_world):
    world = make_world(n1=2)
    shim = Shim(world, "local")
    for name in ("wanted", "orphan"):
        shim.send(make.application(name))
        shim.send(make.ask(app=name, cpus=64))
    world.commit()

    world.crash()
    world.dispatcher.home_shim.restore(world.reader.documents(home_shim.APPLICATIONS), {})
    world.pass_time(1)
    Shim(world, "local").send(make.application("wanted"))
    applications = world.dispatcher.rm.home.applications.by_id
    assert list(applications) == ["wanted", "orphan"]

    world.pass_time(home_shim.UNCLAIMED_SECONDS)
    world.step()
    world.commit()
    assert list(applications) == list(world.reader.documents(home_shim.APPLICATIONS)) == ["wanted"]
