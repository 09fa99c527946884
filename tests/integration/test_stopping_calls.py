"""A call can be stopped, even while it holds the GIL, and no process outlives it."""

import ctypes
import os
import signal
import subprocess
import time

import pytest

from slotyard import Executor
from tests.calls import Gate, start_children
from tests.support import is_alive, lines_of, until


@pytest.mark.parametrize(
    ("ending", "reason"),
    [("return", None), ("kill", "canceled"), ("time", "time-limit"), ("crash", "signal")],
)
def test_children_are_gone_before_the_slot_runs_another_call(shared, tmp_path, bystander, ending, reason):
    log = tmp_path / "pids"

    def parent():
        start_children(log)
        if ending != "return":
            time.sleep(60)

    def survivors():
        return [pid for pid in log.read_text().split() if os.path.exists(f"/proc/{pid}")]

    with Executor(1, client=shared.client(), grace=0.3, time=2 if ending == "time" else None) as pool:
        call, following = pool.submit(parent), pool.submit(survivors)
        runner = int(until(lambda: lines_of(log))[-1])
        if ending == "kill":
            pool.kill(call)
        elif ending == "crash":
            os.kill(runner, signal.SIGKILL)
        assert getattr(call.exception(30), "reason", call.exception()) == reason
        assert following.result(30) == []


def test_children_end_with_a_killed_taskmanager(cluster, tmp_path, bystander):
    cluster.start(slots=1)
    log, node = tmp_path / "pids", cluster.taskmanagers["node1"]
    with Executor(client=cluster.client(), no_requeue=True) as pool:
        call = pool.submit(lambda: (start_children(log), time.sleep(60)))
        pids = until(lambda: lines_of(log))
        node.kill()
        until(lambda: not any(is_alive(int(pid)) for pid in pids), 15)
        node.start()
        assert call.exception(30).reason == "node-lost"
    cluster.assert_settled()


def test_runner_survives_finished_children_and_those_of_its_initializer(shared):
    def initialize():
        os.environ["SERVER"] = str(os.spawnlp(os.P_NOWAIT, "sleep", "sleep", "300"))

    def call(_):
        subprocess.run(["true"], check=True)
        return os.getpid(), int(os.environ["SERVER"])

    with Executor(1, initialize, client=shared.client(), idle_timeout=60) as pool:
        ((_, server),) = set(pool.map(call, range(5)))
        assert is_alive(server)
    assert not is_alive(server)


def test_cancel_leaves_a_running_call_and_kill_stops_it(shared, tmp_path):
    gate = Gate(tmp_path / "gate")

    def stubborn():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        gate.wait(os.getpid())

    with Executor(1, client=shared.client(), grace=0.3) as pool:
        running = pool.submit(stubborn)
        following = pool.submit(lambda: os.path.exists(f"/proc/{gate.arrivals()[0]}"))
        queued = pool.submit(gate.wait)
        (runner,) = until(gate.arrivals)
        assert not running.cancel()
        pool.kill(queued)
        assert queued.cancelled()
        assert is_alive(int(runner))
        pool.kill(running)
        assert running.exception(30).reason == "canceled"
        assert not is_alive(int(runner))
        assert following.result(30) is False
        pool.kill(following)


def test_call_that_heeds_its_signal_frees_the_slot_without_waiting_out_the_grace(shared, tmp_path):
    gate, cleaned = Gate(tmp_path / "gate"), tmp_path / "cleaned"

    def tidy():
        try:
            gate.wait()
        finally:
            cleaned.touch()

    with Executor(1, client=shared.client(), signal="INT", grace=60) as pool:
        running, following = pool.submit(tidy), pool.submit(abs, -1)
        until(gate.arrivals)
        pool.kill(running)
        assert running.exception(30).reason == "canceled"
        assert following.result(20) == 1
    assert cleaned.exists()


def test_holding_the_gil_past_the_heartbeat_timeout_loses_nobody(cluster, tmp_path):
    cluster.start(jobmanager_flags=["--heartbeat-timeout", "2s"])
    gate, client = Gate(tmp_path / "gate"), cluster.client()
    gate.open()

    def hold(seconds):
        gate.wait(seconds)
        ctypes.PyDLL(None).sleep(seconds)
        return os.environ["SLOTYARD_ATTEMPT"]

    with Executor(client=client) as pool:
        lasting, endless, queued = (pool.submit(hold, seconds) for seconds in (5, 300, 301))
        until(lambda: len(gate.arrivals()) == 2)
        ctypes.PyDLL(None).sleep(4)
        queued.cancel()
        pool.kill(queued)
        assert not endless.cancel()
        pool.kill(endless)
        assert endless.exception(30).reason == "canceled"
        assert lasting.result(30) == "0"
    assert [gate.arrivals().count(seconds) for seconds in ("5", "300")] == [1, 1]
    assert [node.state for node in client.nodes()] == ["ALIVE"]
    assert pool.job.status().tasks == {"FINISHED": 1, "CANCELED": 2}
    cluster.assert_settled()
