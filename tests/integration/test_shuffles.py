"""Records between real nodes: what is left on disk, what a task sees, and slow, stuck or harmed parts."""

import ctypes
import os
import signal
import time

import pytest

from slotyard import Flow, JobFailed
from tests.cluster import Cluster
from tests.shuffles import COUNTS, NUMBERS, assert_shuffles
from tests.support import is_alive, lines_of, until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def _pair(tmp_path_factory):
    running = Cluster(tmp_path_factory.mktemp("pair"))
    try:
        yield running.start(taskmanagers=2, slots=1, jobmanager_flags=["--heartbeat-timeout", "2s"])
    finally:
        running.close()


@pytest.fixture
def pair(_pair):
    """Two nodes of one slot each. No test may leave a file of its jobs' data on them."""
    yield _pair
    _pair.settle()
    for pattern in ("node*/partitions/*", "node*/slots/*"):
        until(lambda pattern=pattern: not list(_pair.directory.glob(pattern)), what=f"{pattern} to go")


def partitions(cluster):
    return list(cluster.directory.glob("node*/partitions/*/*"))


def held_back(directory):
    """Counts remainders into `out`. The second of two first tasks waits for the file `go`."""

    def note(numbers):
        index = os.environ["SLOTYARD_TASK_INDEX"]
        (directory / f"ran-{index}-{os.environ['SLOTYARD_ATTEMPT']}").touch()
        while index == "1" and not (directory / "go").exists():
            time.sleep(0.02)
        return numbers

    flow = Flow("held back", parallelism=2)
    counts = flow.from_iterable(NUMBERS).map_batches(note).key_by(lambda number: number % 7).count()
    counts.map(lambda pair: "{} {}".format(*pair)).write_text(directory / "out")
    return flow


def counts_in(directory):
    lines = [line for path in directory.glob("part-*") for line in lines_of(path)]
    return sorted(tuple(map(int, line.split())) for line in lines)


def test_blocking_and_pipelined_edges_cross_nodes(pair, tmp_path):
    assert_shuffles(pair, tmp_path)


@pytest.mark.parametrize("harm", ["deleted", "changed"])
def test_a_harmed_partition_is_computed_again_and_no_other(pair, tmp_path, harm):
    job = pair.client().submit(held_back(tmp_path))
    (path,) = until(lambda: partitions(pair))
    whole = path.read_bytes()
    path.unlink() if harm == "deleted" else path.write_bytes(whole[:14] + b"?!" + whole[16:])
    (tmp_path / "go").touch()

    job.wait(60)
    assert counts_in(tmp_path / "out") == sorted(COUNTS.items())
    assert sorted(path.name for path in tmp_path.glob("ran-*")) == ["ran-0-0", "ran-0-1", "ran-1-0"]


def test_a_cancelled_job_leaves_no_partition(pair, tmp_path):
    job = pair.client().submit(held_back(tmp_path))
    until(lambda: partitions(pair))
    job.cancel()
    until(lambda: not partitions(pair))


@pytest.mark.parametrize("absence", ["restarted", "declared dead"])
def test_a_node_that_comes_back_deletes_its_partitions(cluster, tmp_path, absence):
    node = cluster.start(jobmanager_flags=["--heartbeat-timeout", "2s"]).taskmanagers["node1"]
    client = cluster.client()
    client.submit(held_back(tmp_path))
    (old,) = until(lambda: partitions(cluster))
    if absence == "restarted":
        node.kill()
        assert old.exists()
        node.start()
    else:
        node.signal(signal.SIGSTOP)
        until(lambda: client.nodes()[0].state == "DEAD")
        node.signal(signal.SIGCONT)

    until(lambda: len(node.events("registered")) == 2)
    assert not old.exists()


def test_a_slow_consumer_holds_back_its_producer(pair, tmp_path):
    record, records = 64 << 10, 3000

    def make(_):
        with (tmp_path / "made").open("ab", buffering=0) as made:
            for number in range(records // 2):
                made.write(b".")
                yield number.to_bytes(4) * (record // 4)

    def lag(_):
        time.sleep(0.001)
        with (tmp_path / "taken").open("ab") as taken:
            taken.write(b".")
        return (tmp_path / "made").stat().st_size - (tmp_path / "taken").stat().st_size

    before = {name: node.rss() for name, node in pair.taskmanagers.items()}
    flow = Flow("slow", parallelism=2, strategy="eager")
    lags = flow.from_iterable(range(2)).flat_map(make).rebalance().map(lag).collect(pair.client())

    assert len(lags) == records
    assert max(lags) * record < 24 << 20
    assert all(node.rss() - before[name] < 32 << 20 for name, node in pair.taskmanagers.items())


def test_the_first_failure_in_a_pipelined_region_is_the_one_reported(pair):
    def check(number):
        if number == 1500:
            raise ValueError("the real cause")
        return number

    flow = Flow("fails", parallelism=2, strategy="eager")
    with pytest.raises(JobFailed, match="the real cause"):
        flow.from_iterable(NUMBERS).map(check).rebalance().map(str).collect(pair.client())


def test_an_operator_that_holds_the_gil_loses_nobody_and_can_be_cancelled(pair, tmp_path):
    def hold(seconds):
        with (tmp_path / f"{seconds}.pid").open("a") as file:
            print(os.getpid(), file=file)
        ctypes.PyDLL(None).sleep(seconds)
        return os.environ["SLOTYARD_ATTEMPT"]

    client, endless = pair.client(), Flow("endless", parallelism=1)
    endless.from_iterable([300]).map(hold).write_text(tmp_path / "out")
    job = client.submit(endless)
    lasting = Flow("lasting", parallelism=1, strategy="eager").from_iterable([5]).map(hold)

    assert lasting.key_by(str).count().collect(client) == [("0", 1)]
    (pid,) = until(lambda: lines_of(tmp_path / "300.pid"))
    job.cancel()
    until(lambda: job.status().state == "CANCELED")
    assert not is_alive(int(pid))
    assert len(lines_of(tmp_path / "5.pid")) == 1
    assert [len(node.events("registered")) for node in pair.taskmanagers.values()] == [1, 1]


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"time": "1s"}, "time-limit"), ({"memory": "100Mi"}, "out-of-memory"), ({}, "signal")],
)
def test_limits_and_crashes_end_a_task_as_they_do_a_call(pair, options, reason):
    def misbehave(_):
        if reason == "signal":
            os.kill(os.getpid(), signal.SIGSEGV)
        held = b"x" * (300 << 20) if reason == "out-of-memory" else b""
        ctypes.PyDLL(None).sleep(300)
        return held

    client, flow = pair.client(), Flow("unruly", parallelism=1, **options)
    with pytest.raises(JobFailed):
        flow.from_iterable([0]).map(misbehave).collect(client)
    (job,) = client.jobs(ended=1)
    assert reason in {task.reason for task in client.job(job.id).tasks()}


def test_a_task_reports_what_it_used(pair):
    def work(size):
        held, until_cpu = b"x" * size, time.process_time() + 0.2
        while time.process_time() < until_cpu:
            pass
        return len(held)

    client = pair.client()
    Flow("hungry", parallelism=1).from_iterable([100 << 20]).map(work).collect(client)
    (job,) = client.jobs(ended=1)
    (task,) = [task for task in client.job(job.id).tasks() if task.vertex not in ("prepare", "commit")]
    assert task.peak_memory >= 100 << 20 and task.cpu_seconds >= 0.2
