"""The Executor keeps the contract of `concurrent.futures`.

Functions are defined inside their tests, so that they travel by value and no runner has to import pytest.
"""

import asyncio
import gc
import itertools
import os
import random
import threading
import time
import weakref
from concurrent import futures
from concurrent.futures.process import BrokenProcessPool
from functools import partial

import pytest

from slotyard import Executor, InvalidRequest
from tests.calls import Gate
from tests.support import lines_of, until


@pytest.fixture
def client(shared):
    return shared.client()


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path / "gate")


def test_arguments_are_checked_in_the_standard_words(client):
    with pytest.raises(ValueError, match="max_workers must be greater than 0"):
        Executor(0, client=client)
    with pytest.raises(TypeError, match="initializer must be a callable"):
        Executor(initializer=3, client=client)
    with pytest.raises(TypeError, match="did you mean 'retries'"):
        Executor(retry=1, client=client)
    with Executor(client=client) as pool:
        with pytest.raises(ValueError, match="chunksize must be >= 1"):
            pool.map(abs, [1], chunksize=0)
        with pytest.raises(ValueError, match="buffersize must be None or > 0"):
            pool.map(abs, [1], buffersize=0)
        with pytest.raises(TypeError, match="buffersize must be an integer or None"):
            pool.map(abs, [1], buffersize=2.0)
        assert pool.submit(dict, fn=1, self=2).result(30) == {"fn": 1, "self": 2}


def test_wait_and_as_completed_see_each_kind_of_ending(client, gate):
    with Executor(2, client=client) as pool:
        held, good, bad = pool.submit(gate.wait, "held"), pool.submit(abs, -1), pool.submit(divmod, 1, 0)
        assert futures.wait([held, good], 30, futures.FIRST_COMPLETED) == ({good}, {held})
        assert futures.wait([held, bad], 30, futures.FIRST_EXCEPTION) == ({bad}, {held})
        with pytest.raises(TimeoutError):
            list(futures.as_completed([held, good], 0.05))
        with pytest.raises(TimeoutError):
            held.result(0.01)
        in_order = futures.as_completed([held, good], 30)
        assert next(in_order) is good
        gate.open()
        assert [future.result() for future in in_order] == ["held"]


def test_asyncio_awaits_and_cancels_calls(client, gate):
    async def main(pool):
        loop = asyncio.get_running_loop()
        assert await asyncio.gather(*(loop.run_in_executor(pool, pow, 2, n) for n in range(3))) == [1, 2, 4]
        with pytest.raises(ZeroDivisionError):
            await asyncio.wrap_future(pool.submit(divmod, 1, 0))
        held, queued = pool.submit(gate.wait, "held"), pool.submit(abs, -1)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.wrap_future(queued), 0.05)
        await asyncio.sleep(0)
        gate.open()
        assert queued.cancelled()
        assert await asyncio.wrap_future(held) == "held"

    with Executor(1, client=client) as pool:
        asyncio.run(main(pool))


def test_map_keeps_order_and_raises_in_place(client):
    with Executor(client=client) as pool:
        assert list(pool.map(lambda a, b: a * b, range(5000), itertools.count())) == [
            n * n for n in range(5000)
        ]
        assert list(pool.map(abs, [])) == []
        results = pool.map(lambda n: 6 // n, [3, 2, 0, 1])
        assert [next(results), next(results)] == [2, 3]
        with pytest.raises(ZeroDivisionError):
            next(results)


def test_map_that_times_out_cancels_what_has_not_started(client, gate):
    with Executor(1, client=client) as pool:
        results = pool.map(gate.wait, range(20), timeout=0.05)
        until(gate.arrivals)
        with pytest.raises(TimeoutError):
            next(results)
        gate.open()
    assert gate.arrivals() == ["0"]


def test_buffered_map_reads_its_input_only_as_needed(client):
    numbers = itertools.count()
    with Executor(client=client) as pool:
        results = pool.map(str, numbers, buffersize=3)
        assert list(itertools.islice(results, 5)) == ["0", "1", "2", "3", "4"]
        assert next(numbers) == 8


def test_buffered_map_cut_short_by_shutdown_says_so(client):
    with Executor(client=client) as pool:
        whole, cut = pool.map(str, range(2), buffersize=2), pool.map(str, range(5), buffersize=2)
    assert list(whole) == ["0", "1"]
    assert [next(cut), next(cut)] == ["0", "1"]
    with pytest.raises(RuntimeError, match="after shutdown"):
        next(cut)


def test_shutdown_waits_for_calls_and_for_the_job(client):
    pool = Executor(2, client=client)
    calls = [pool.submit(time.sleep, 0.02) for _ in range(10)]
    pool.shutdown()
    assert [call.result(0) for call in calls] == [None] * 10
    assert (pool.job.status().state, pool.job.status().tasks) == ("FINISHED", {"FINISHED": 10})
    pool.shutdown()
    for unpicklable in (False, True):
        with pytest.raises(RuntimeError, match="cannot schedule new futures after shutdown"):
            pool.submit(id, unpicklable and threading.Lock())


def test_shutdown_without_waiting_lets_calls_finish(client, gate):
    pool = Executor(1, client=client)
    calls = [pool.submit(gate.wait, n) for n in range(5)]
    pool.shutdown(wait=False)
    gate.open()
    assert [call.result(30) for call in calls] == list(range(5))
    pool.job.wait(30)


@pytest.mark.parametrize("wait", [False, True])
def test_shutdown_cancels_only_calls_that_have_not_started(client, gate, wait):
    pool = Executor(1, client=client)
    first, *rest = [pool.submit(gate.wait, n) for n in range(50)]
    rest[-1].add_done_callback(lambda _: gate.open())
    until(gate.arrivals)
    pool.shutdown(wait, cancel_futures=True)
    assert all(call.cancelled() for call in rest)
    assert first.result(0 if wait else 30) == 0
    assert not futures.wait(rest, 30).not_done
    pool.job.wait(30)
    assert gate.arrivals() == ["0"]


def test_forgotten_executor_finishes_its_calls_and_its_job(client):
    pool = Executor(client=client)
    job, call = pool.job, pool.submit(abs, -3)
    del pool
    assert call.result(30) == 3
    job.wait(30)


def test_finished_call_keeps_neither_argument_nor_result(client):
    with Executor(1, client=client) as pool:
        argument = {1, 2}
        result = pool.submit(set, argument).result(30)
        references = [weakref.ref(argument), weakref.ref(result)]
        del argument, result
        until(lambda: (gc.collect(), not any(reference() for reference in references))[1], 10)


def test_callbacks_may_submit_cancel_shut_down_and_raise(client, gate):
    seen, finished = [], threading.Event()

    def chain(call):
        seen.append(call.result())
        if call.result() < 20:
            pool.submit(abs, call.result() + 1).add_done_callback(chain)
        else:
            pool.shutdown()
            finished.set()

    pool = Executor(1, client=client)
    first, second = pool.submit(gate.wait, 0), pool.submit(time.sleep, 0.2)
    last = [pool.submit(abs, 0) for _ in range(2)][-1]
    first.add_done_callback(lambda _: seen.append(last.cancel()))
    first.add_done_callback(lambda _: 1 / 0)
    first.add_done_callback(chain)
    gate.open()
    assert finished.wait(30)
    assert seen == [last.cancelled(), *range(21)]
    assert second.result(0) is None


def test_cancel_is_true_only_for_a_call_that_never_starts(client, tmp_path):
    log, chance, calls, answers = tmp_path / "started", random.Random(1), [], {}

    def note(number):
        with open(log, "a") as file:
            file.write(f"{number}\n")
        # On a busy machine every call may be over before its cancel is sent, so extra rounds get slower.
        time.sleep(0.0005 * 2 ** max(0, number // 40 - 39))

    with Executor(2, client=client) as pool, futures.ThreadPoolExecutor(4) as threads:
        while len(calls) < 40 * (40 if any(answers.values()) else 50):
            numbers = range(len(calls), len(calls) + 40)
            calls += [pool.submit(note, number) for number in numbers]
            futures.wait([calls[chance.choice(numbers[:10])]], 30)
            racing = {number: threads.submit(calls[number].cancel) for number in chance.sample(numbers, 12)}
            answers |= {number: cancelling.result() for number, cancelling in racing.items()}
        assert not futures.wait(calls, 60).not_done
    withdrawn = {number for number, answer in answers.items() if answer}
    assert 0 < len(withdrawn) < len(answers)
    assert {number for number, call in enumerate(calls) if call.cancelled()} == withdrawn
    assert sorted(map(int, lines_of(log))) == sorted(set(range(len(calls))) - withdrawn)


def test_threads_may_submit_at_once(client):
    with Executor(client=client) as pool, futures.ThreadPoolExecutor(4) as threads:
        sums = threads.map(lambda k: sum(pool.map(lambda n: n * k, range(1000))), range(4))
        assert list(sums) == [499_500 * k for k in range(4)]


def test_kill_refuses_a_future_from_elsewhere(client, gate):
    with Executor(1, client=client) as pool, Executor(1, client=client) as other:
        calls = [other.submit(gate.wait, n) for n in range(2)]
        try:
            for foreign in (calls[1], futures.Future()):
                with pytest.raises(InvalidRequest, match="not from this Executor"):
                    pool.kill(foreign)
        finally:
            gate.open()
        assert calls[1].result(30) == 1


def test_each_submit_sees_the_present_values_of_a_closure(client):
    number, items = 0, []

    def read_number():
        return number

    def read_both():
        return read_number(), len(items)

    with Executor(1, client=client) as pool:
        calls = []
        for number in range(1000, 1300):
            items.append(number)
            calls.append((pool.submit(read_number), pool.submit(read_both)))
        assert [(one.result(30), both.result(30)) for one, both in calls] == [
            (1000 + n, (1000 + n, n + 1)) for n in range(300)
        ]


def test_what_a_call_does_to_its_callable_is_not_seen_by_the_next(client):
    items, count = [1, 2, 3], 0

    def increment():
        nonlocal count
        count += 1
        return count

    with Executor(1, client=client) as pool:
        for function in (items.pop, partial(list.pop, items), lambda: items.pop()):
            assert [pool.submit(function).result(30) for _ in range(3)] == [3, 3, 3]
        assert [pool.submit(increment).result(30) for _ in range(3)] == [1, 1, 1]
        assert [list(pool.map(items.pop, [0])) for _ in range(2)] == [[1], [1]]


def test_initializer_runs_once_in_each_process(client, tmp_path):
    log = tmp_path / "initialized"

    def initialize(value):
        os.environ["PREPARED"] = value
        with open(log, "a") as file:
            file.write(f"{os.getpid()}\n")

    with Executor(2, initialize, ["x" * 100_000], client=client) as pool:
        seen = set(pool.map(lambda _: (os.getpid(), len(os.environ["PREPARED"])), range(500)))
    assert {length for _, length in seen} == {100_000}
    assert len(lines_of(log)) == len(set(lines_of(log)))
    assert {str(pid) for pid, _ in seen} <= set(lines_of(log))


def test_initializer_that_raises_breaks_the_executor(client, gate):
    def initialize():
        raise KeyError(gate.wait("no licence"))

    with Executor(2, initialize, client=client) as pool:
        calls = [pool.submit(abs, n) for n in range(20)]
        gate.open()
        for call in calls:
            error = call.exception(30)
            assert isinstance(error, BrokenProcessPool)
            assert "the initializer raised KeyError: 'no licence'" in str(error)
            assert isinstance(error.__cause__, KeyError)
        with pytest.raises(futures.BrokenExecutor):
            pool.submit(abs, 1)


def test_slow_call_does_not_hold_up_those_queued_behind_it(client, gate):
    with Executor(2, client=client) as pool:
        list(pool.map(abs, range(3000)))  # Short calls make the queues in the slots deep.
        before = [pool.submit(abs, n) for n in range(200)]
        slow = pool.submit(gate.wait, "slow")
        after = [pool.submit(abs, n) for n in range(1000)]
        late = futures.wait(before + after, 30).not_done
        assert not slow.done()
        gate.open()
        assert not late


def test_max_workers_bounds_the_calls_that_run_at_once(client, gate):
    with Executor(3, client=client) as pool:
        calls = [pool.submit(gate.wait, n) for n in range(6)]
        until(lambda: sum(call.running() for call in calls) == 3)
        why, held = pool.job.why(), pool.job.status().allocations
        gate.open()
    assert (why.reason, len(held)) == ("throttled", 3)


def test_idle_executor_gives_its_slots_back_and_takes_them_again(client):
    with Executor(client=client, idle_timeout=0.2) as pool:
        first = pool.submit(os.getpid).result(30)
        until(lambda: all(node.free_slots == node.slots for node in client.nodes()))
        assert pool.submit(os.getpid).result(30) != first
