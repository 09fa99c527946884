"""Whatever goes wrong with a call settles that one future, with its cause."""

import ctypes
import os
import signal
import sys
import threading
import time
import traceback
from concurrent import futures

import pytest

from slotyard import CallFailed, ClusterUnavailable, Executor, JobFailed
from tests.calls import Gate
from tests.support import is_alive, lines_of, until


@pytest.fixture
def pool(shared):
    with Executor(2, client=shared.client()) as pool:
        yield pool
        assert pool.submit(abs, -1).result(30) == 1


def described(error):
    return "".join(traceback.format_exception(error))


def test_exceptions_arrive_with_their_type_traceback_and_cause(pool):
    class Picky(Exception):
        def __init__(self, code, *, hint):
            super().__init__(f"{code}: {hint}")
            self.code = code

    def inner_step():
        return {}["missing"]

    def outer_step():
        try:
            inner_step()
        except KeyError as error:
            raise Picky(7, hint="look again") from error

    error = pool.submit(outer_step).exception(30)
    assert (type(error), error.code, str(error)) == (Picky, 7, "7: look again")
    assert isinstance(error.__cause__, KeyError)
    for text in ("in outer_step", "in inner_step", 'return {}["missing"]'):
        assert text in described(error)

    assert pool.submit(sys.exit, 3).exception(30).code == 3
    assert pool.submit(open, "/no/such/file").exception(30).filename == "/no/such/file"
    undecodable = pool.submit(bytes.decode, b"a\xff").exception(30)
    assert (undecodable.start, undecodable.encoding) == (1, "utf-8")
    large = pool.submit(lambda: {}["k" * 100_000]).exception(30)
    assert large.args == ("k" * 100_000,)
    assert isinstance(pool.submit(ValueError, "returned").result(30), ValueError)


def test_exception_groups_and_subclasses_of_built_ins_arrive_whole(pool):
    class Missing(OSError):
        def __init__(self, path):
            super().__init__(2, "gone", path)

    def several():
        try:
            raise Missing("/data")
        except Missing as error:
            error.add_note("noted")
            raise ExceptionGroup("several", [error, KeyError(1)]) from None

    group = pool.submit(several).exception(30)
    missing, _ = group.exceptions
    assert (group.message, group.__suppress_context__, group.__context__) == ("several", True, missing)
    assert (type(missing), missing.errno, missing.filename) == (Missing, 2, "/data")
    assert missing.__notes__ == ["noted"]
    assert 'raise Missing("/data")' in described(missing)


def test_exception_keeps_its_type_when_its_traceback_or_cause_cannot_travel(pool):
    def bottomless():
        bottomless()

    def chained():
        raise ValueError("outer") from KeyError(threading.Lock())

    error = pool.submit(bottomless).exception(30)
    assert type(error) is RecursionError
    assert "in bottomless" in described(error)
    error = pool.submit(chained).exception(30)
    assert (type(error), error.args) == (ValueError, ("outer",))
    assert "in chained" in described(error)


def test_pickling_failures_in_each_direction(pool):
    class Unloadable(Exception):
        def __reduce__(self):
            return int, ("cannot load",)

    def throw(make):
        raise make()

    lock = threading.Lock()
    for call in (pool.submit(id, lock), pool.submit(lambda: lock)):
        assert isinstance(call.exception(30), TypeError)
        assert "was not sent" in described(call.exception())
    with pytest.raises(TypeError, match="cannot pickle"):
        list(pool.map(lambda _: lock, range(3)))
    with pytest.raises(ValueError, match="cannot load"):
        pool.submit(id, Unloadable()).result(30)

    error = pool.submit(lambda: threading.Lock()).exception(30)
    assert isinstance(error, TypeError)
    assert "its result, of type lock, could not be sent back" in described(error)
    error = pool.submit(lambda: Unloadable()).exception(30)
    assert isinstance(error, ValueError)
    assert "could not be unpickled here" in described(error)

    error = pool.submit(throw, lambda: KeyError(threading.Lock())).exception(30)
    assert (type(error), error.reason) == (CallFailed, "exception")
    assert "KeyError" in str(error)
    assert "in throw" in described(error)
    error = pool.submit(throw, Unloadable).exception(30)
    assert type(error) is CallFailed
    assert "Unloadable" in str(error)


def test_crashes_among_a_thousand_queued_calls_harm_no_other(pool, tmp_path):
    log = tmp_path / "started"

    def work(number):
        with open(log, "a") as file:
            file.write(f"{number}\n")
        if number == 400:
            ctypes.string_at(0)
        if number in (600, 601):
            os._exit(number - 600)
        return number

    calls = [pool.submit(work, number) for number in range(1000)]
    errors = {number: error for number, call in enumerate(calls) if (error := call.exception(60))}
    assert {number: error.reason for number, error in errors.items()} == {
        400: "signal",
        600: "exit-code",
        601: "exit-code",
    }
    assert "SIGSEGV" in str(errors[400])
    assert "in work" in described(errors[400])
    assert "exited with code 1" in str(errors[601])
    assert all(call.result() == number for number, call in enumerate(calls) if number not in errors)
    assert sorted(map(int, lines_of(log))) == list(range(1000))


def test_call_that_forks_is_answered_once(pool):
    def fork():
        if child := os.fork():
            os.waitpid(child, 0)
        return "parent" if child else "child"

    assert [pool.submit(fork).result(30) for _ in range(3)] == ["parent"] * 3


def test_retries_cover_exceptions_and_crashes(shared):
    def flaky(failures, crash):
        attempt = int(os.environ["SLOTYARD_ATTEMPT"])
        if attempt < failures:
            os.kill(os.getpid(), signal.SIGKILL) if crash else {}[attempt]
        return attempt

    with Executor(2, client=shared.client(), retries=2) as pool:
        calls = [pool.submit(flaky, *case) for case in [(0, False), (2, False), (1, True), (3, False)]]
    assert [call.result() for call in calls[:3]] == [0, 2, 1]
    assert calls[3].exception().args == (2,)
    assert pool.job.status().tasks == {"FINISHED": 3, "FAILED": 1}


def test_max_fails_ends_the_job_and_settles_every_future(shared, tmp_path):
    gate = Gate(tmp_path / "gate")
    with Executor(1, client=shared.client(), max_fails=0) as pool:
        first, *rest = [pool.submit(lambda: gate.wait(1) / 0) for _ in range(20)]
        gate.open()
        assert not futures.wait(rest, 30).not_done
    assert isinstance(first.exception(), ZeroDivisionError)
    assert len(gate.arrivals()) == 1


def test_initializer_that_crashes_fails_the_calls(shared):
    with Executor(1, os._exit, [9], client=shared.client()) as pool:
        errors = [call.exception(30) for call in [pool.submit(abs, n) for n in range(2)]]
    assert all(error.reason == "launch-failed" and "code 9" in str(error) for error in errors)


def test_prints_reach_the_logs_while_the_call_runs(shared, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    gate = Gate(tmp_path / "gate")
    with Executor(1, client=shared.client()) as pool:
        pool.submit(lambda: (print("before"), gate.wait(), print("after", file=sys.stderr)))
        try:
            until(lambda: "before" in pool.job.logs(), 15)
        finally:
            gate.open()
    assert pool.job.logs().split() == ["before", "after"]


def test_cancelled_job_settles_every_future(shared, tmp_path):
    gate = Gate(tmp_path / "gate")
    with Executor(1, client=shared.client()) as pool:
        running, *queued = [pool.submit(gate.wait, n) for n in range(20)]
        until(lambda: running.running() and sum(pool.job.status().tasks.values()) == 20)
        pool.job.cancel()
        assert not futures.wait([running, *queued], 30).not_done
        assert running.exception().reason == "canceled"
        assert all(call.cancelled() for call in queued)
        with pytest.raises(futures.BrokenExecutor, match="CANCELED"):
            pool.submit(abs, 1).result(30)


def test_closing_the_client_fails_its_futures_and_ends_its_calls(shared, tmp_path):
    gate, client = Gate(tmp_path / "gate"), shared.client()
    with Executor(1, client=client) as pool:
        calls = [pool.submit(lambda: gate.wait(os.getpid())) for _ in range(5)]
        calls[0].add_done_callback(lambda _: sys.exit())
        (runner,) = until(gate.arrivals)
        client.close()
        for call in calls:
            with pytest.raises(futures.BrokenExecutor, match="the client is closed"):
                call.result(30)
    with pytest.raises(JobFailed, match="cancelled"):
        shared.client().job(pool.job.id).wait(20)
    assert not is_alive(int(runner))


def test_no_future_hangs_when_the_jobmanager_never_returns(cluster):
    cluster.start(slots=1)
    with Executor(client=cluster.client(reconnect_timeout=1)) as pool:
        calls = [pool.submit(time.sleep, 60) for _ in range(3)]
        until(calls[0].running)
        cluster.jobmanager.kill()
        calls += [pool.submit(abs, 1), pool.submit(len, bytes(100_000))]
        assert not calls[1].cancel()
        for call in calls:
            error = call.exception(30)
            assert isinstance(error.__cause__ or error, ClusterUnavailable)
    with pytest.raises(futures.BrokenExecutor):
        pool.submit(abs, 1)
    cluster.taskmanagers["node1"].kill()
