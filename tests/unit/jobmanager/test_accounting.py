"""Usage is counted as it happened, once, whatever becomes of the JobManager or its clock."""

import random
from collections import Counter
from contextlib import closing
from dataclasses import replace

import pytest

from jobmanager.core.resizing import Change
from jobmanager.execution.graph import Hold
from jobmanager.instances.instance import Gpu
from jobmanager.rpc import views
from jobmanager.rpc.accounting_service import Sums
from jobmanager.rpc.node_messages import event_from
from jobmanager.scheduling import events
from jobmanager.scheduling.accounting import sheets
from jobmanager.scheduling.accounting.sheets import DAY, HOUR
from slotyard.errors import InvalidRequest
from slotyard.resources import GPUS, VCORE, Resources
from slotyard.wire.v1 import accounting_pb2 as pb
from slotyard.wire.v1 import taskmanagers_pb2
from slotyard.wire.values import timestamp
from tests.unit.jobmanager.world import World, plan, registration

MIDNIGHT = 20_000 * DAY
GIB = 1 << 30


@pytest.fixture
def world(tmp_path):
    with closing(World(tmp_path, lab=4)) as world:
        world.now = events.Now(world.now.steady, MIDNIGHT - 100)
        yield world


def start(world, **options):
    job = world.submit(plan(**options))
    world.settle()
    for slot in world.dispatcher.jobs[job].slots:
        world.nodes["lab"].start(slot)
    world.settle()
    return job


def run_for(world, seconds):
    for _ in range(seconds // 10):
        world.pass_time(10)
        world.nodes["lab"].heartbeat()
        world.settle()


def finish(world, job):
    for slot in list(world.dispatcher.jobs[job].slots):
        world.nodes["lab"].end(slot)
    world.settle()
    assert job not in world.dispatcher.jobs


def rows(world, **request):
    sums = Sums(pb.ListUsageRequest(**request), world.now.wall + 1)
    unsaved = {each.key: each for each in world.dispatcher.accountant.unsaved_sheets(world.now)}
    assert sums.add_page(sums.first_key, unsaved, world.reader) is None
    sums.add(unsaved.values())
    return list(sums.rows())


def granted(world, **request):
    return [round(row.cpu_hours.granted * HOUR, 3) for row in rows(world, **request)]


def tell(world, job, *use):
    [slot] = world.dispatcher.jobs[job].slots
    world.dispatcher.report(world.nodes["lab"].gateway, events.SlotUse(slot, *use), world.now)


def go_down_for(world, seconds):
    world.now = events.Now(world.now.steady, world.now.wall + seconds)
    world.crash()


def test_running_work_counts_and_is_split_at_midnight(world):
    start(world, tasks=2)
    run_for(world, 130)
    assert granted(world) == [260]
    assert granted(world, by=["day"]) == [200, 60]
    assert [row.day for row in rows(world, by=["day"])] == ["2024-10-03", "2024-10-04"]
    assert granted(world, since=timestamp(MIDNIGHT)) == [60]
    assert granted(world, until=timestamp(MIDNIGHT)) == [200]
    assert granted(world, user="nobody") == granted(world, queue="elsewhere") == []


@pytest.fixture
def gpu_world(tmp_path, monkeypatch):
    def with_gpus(*arguments, **options):
        return replace(registration(*arguments, **options), gpus=(Gpu("0"), Gpu("1")))

    monkeypatch.setattr("tests.unit.jobmanager.world.registration", with_gpus)
    with closing(World(tmp_path, lab=8)) as world:
        world.now = events.Now(world.now.steady, MIDNIGHT - 100)
        yield world


def sized(user="ann", gpus=0, multiplier=1, **options):
    usual = plan(**options)
    [vertex] = usual.vertices
    label = replace(vertex.label, resources=Resources({**vertex.label.resources, GPUS: round(gpus * 1000)}))
    return replace(
        usual,
        label=replace(usual.label, user=user, multiplier=multiplier),
        vertices=[replace(vertex, label=label)],
    )


def test_a_multiplier_counts_as_granted_and_leaves_gpus_alone(gpu_world):
    gpu_world.submit(sized(tasks=2, gpus=0.5, multiplier=2.5))
    gpu_world.settle()
    run_for(gpu_world, 360)
    [row] = rows(gpu_world)
    assert (row.cpu_hours.requested, row.cpu_hours.granted) == pytest.approx((0.2, 0.5))
    assert (row.gpu_hours.requested, row.gpu_hours.granted) == pytest.approx((0.1, 0.1))
    assert not row.gpu_hours.HasField("used")


@pytest.mark.parametrize("seed", range(4))
def test_the_sums_are_what_the_node_held_through_holds_cancels_and_crashes(gpu_world, seed):
    world, chance, node = gpu_world, random.Random(seed), gpu_world.nodes["lab"]
    counted, shapes = Counter(), {}
    for _ in range(60):
        jobs = list(world.dispatcher.jobs.values())
        match chance.choice(["submit", "submit", "end", "end", "hold", "cancel", "crash"]):
            case "submit":
                user, gpus = chance.choice(["ann", "bob"]), chance.choice([0, 0.25, 1])
                options = {"tasks": chance.randint(1, 3), "cpus": chance.choice([0.3, 1])}
                job = world.submit(sized(user, gpus, chance.choice([1, 2]), **options))
                shapes[job] = user, gpus
            case "end" if node.slots:
                node.end(chance.choice(list(node.slots)))
            case "hold" if jobs:
                job = chance.choice(jobs)
                job.set_hold(None if job.graph.held else Hold("ann"), world.now)
            case "cancel" if jobs:
                chance.choice(jobs).cancel("no longer needed", world.now)
            case "crash":
                world.crash()
                node.connect()
        world.settle()
        world.settle()
        seconds = chance.uniform(0, 20)
        for slot in node.slots.values():
            user, gpus = shapes[slot.job]
            counted[user, "cpus"] += slot.granted[VCORE] / 1000 * seconds
            counted[user, "gpus"] += gpus * seconds
        world.pass_time(seconds)
        node.heartbeat()
        world.settle()
    summed = {}
    for row in rows(world, by=["user"]):
        summed[row.user, "cpus"] = row.cpu_hours.granted * HOUR
        summed[row.user, "gpus"] = row.gpu_hours.granted * HOUR
    assert counted and summed == pytest.approx(dict(counted))


def test_a_resize_counts_from_when_it_happened(world):
    job = start(world)
    run_for(world, 20)
    world.dispatcher.jobs[job].resize([0], Change(vcore=3000), 0, 0, world.now)
    world.settle()
    run_for(world, 20)
    finish(world, job)
    run_for(world, 20)
    assert granted(world) == [80]
    usage = views.job_status(world.summary(job), "").usage
    assert (usage.slot_seconds, usage.requested.cpus, usage.granted.cpus) == (40, 2, 2)
    assert not usage.HasField("used")


def test_a_slot_counts_until_it_is_freed_however_late_the_next_step(world):
    job, lab = start(world), world.nodes["lab"]
    run_for(world, 20)
    [slot] = world.dispatcher.jobs[job].slots
    world.dispatcher.report(lab.gateway, events.Freed(slot), world.now)
    world.pass_time(1)
    assert granted(world) == [20]
    assert world.dispatcher.jobs[job].graph.usage.total.seconds == 20


def test_efficiency_is_of_the_time_that_was_measured(world):
    job = start(world, cpus=2, memory=100)
    run_for(world, 50)
    [row] = rows(world)
    assert not row.cpu_hours.HasField("used")
    assert not row.cpu_hours.HasField("efficiency")
    tell(world, job, 10, 10, 5, 4, 100)
    [row] = rows(world)
    assert row.cpu_hours.used * HOUR == pytest.approx(5)
    assert (row.cpu_hours.efficiency, row.memory_gib_hours.efficiency) == pytest.approx((0.25, 0.25))


def test_memory_with_no_limit_is_used_but_has_no_efficiency(world):
    job = start(world)
    run_for(world, 10)
    tell(world, job, 10, 10, 5, 10, 10 * GIB)
    [row] = rows(world)
    assert row.memory_gib_hours.used * HOUR == pytest.approx(10)
    assert not row.memory_gib_hours.HasField("efficiency")


def test_ended_work_is_exact_after_a_crash_and_outlives_the_history(world):
    job = start(world)
    run_for(world, 10)
    finish(world, job)
    assert world.writer.prune(0) == [job]
    go_down_for(world, 500)
    assert granted(world) == [10]
    assert not world.reader.documents("job-usage-1")


@pytest.mark.parametrize("crashes", [1, 3])
def test_work_that_ran_through_downtime_counts_once(world, crashes):
    job = start(world)
    run_for(world, 30)
    for _ in range(crashes):
        go_down_for(world, 300 / crashes)
        world.step()
        world.commit()
    world.nodes["lab"].connect()
    world.settle()
    go_down_for(world, 0)
    world.nodes["lab"].connect()
    run_for(world, 10)
    finish(world, job)
    assert granted(world, by=["day"]) == [100, 240]
    assert world.summary(job).usage.total.seconds == 340


def test_work_that_ended_during_downtime_counts_until_its_end(world):
    job = start(world)
    [slot] = world.dispatcher.jobs[job].slots
    world.nodes["lab"].disconnect()
    world.now = events.Now(world.now.steady, world.now.wall + 40)
    world.nodes["lab"].end(slot)
    go_down_for(world, DAY)
    world.nodes["lab"].connect()
    world.settle()
    assert job not in world.dispatcher.jobs
    assert granted(world) == [pytest.approx(40, abs=0.01)]


def test_downtime_is_not_charged_for_a_node_that_never_returns(world):
    start(world)
    run_for(world, 20)
    go_down_for(world, 20 * DAY)
    assert granted(world) == [20]


@pytest.mark.parametrize("leap", [-DAY, 9 * DAY])
def test_a_clock_that_is_set_charges_nobody(world, leap):
    job = start(world)
    world.now = events.Now(world.now.steady, world.now.wall + leap)
    run_for(world, 20)
    finish(world, job)
    assert granted(world) == [20]


def test_only_the_latest_sheets_are_kept(world, monkeypatch):
    monkeypatch.setattr(sheets, "SHEETS_KEPT", 2)
    for _ in range(4):
        world.now = events.Now(world.now.steady, world.now.wall + DAY)
        job = start(world)
        run_for(world, 10)
        finish(world, job)
    assert [row.day for row in rows(world, by=["day"])] == ["2024-10-06", "2024-10-07"]


def test_an_idle_cluster_writes_nothing(world):
    finish(world, start(world))
    world.pass_time(20)
    world.step()
    assert not world.dispatcher.journal.take().records


@pytest.mark.parametrize("field", ["seconds", "cpu_seconds", "byte_seconds", "cpus"])
@pytest.mark.parametrize("number", [float("nan"), float("inf"), -1])
def test_an_impossible_reading_is_refused(field, number):
    item = taskmanagers_pb2.ReportItem(slot_use=taskmanagers_pb2.SlotUse(**{field: number}))
    with pytest.raises(InvalidRequest, match="impossible number"):
        event_from(item, 0)
