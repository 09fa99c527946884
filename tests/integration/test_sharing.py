"""Jobs share slots at task boundaries, with no work lost. `benchmarks/` measures how quickly."""

import time

import pytest

from slotyard import Command, Executor
from tests.support import lines_of, until


@pytest.mark.parametrize("cpus", [1, 2])
def test_second_job_runs_while_an_array_of_short_tasks_holds_every_slot(shared, tmp_path, cpus):
    client, starts = shared.client(), tmp_path / "starts"
    script = f"echo {{index}} >> {starts}; sleep 0.02"
    array = client.submit(Command(["sh", "-c", script], array=range(1_000_000)))
    until(lambda: len(array.status().allocations) == 4 and len(lines_of(starts)) > 20)

    client.submit(Command(["true"], cpus=cpus)).wait(30)
    until(lambda: len(array.status().allocations) == 4)
    assert not {"FAILED", "CANCELED"} & set(array.status().tasks)
    started = lines_of(starts)
    assert len(started) == len(set(started))


def test_array_and_executor_settle_on_equal_shares(shared):
    client = shared.client()
    array = client.submit(Command(["sleep", "0.02"], array=range(1_000_000)))
    until(lambda: len(array.status().allocations) == 4)
    pool = Executor(client=client)
    futures = [pool.submit(time.sleep, 0.02) for _ in range(10_000)]
    futures[20].result(30)
    assert [len(job.status().allocations) for job in (array, pool.job)] == [2, 2]

    pool.shutdown(cancel_futures=True)
    until(lambda: len(array.status().allocations) == 4)


def test_idle_executor_yields_its_slots_long_before_they_time_out(shared):
    client = shared.client()
    with Executor(client=client, cpus=2, idle_timeout="1h") as pool:
        until(lambda: list(pool.map(time.sleep, [0.1, 0.1])) and len(pool.job.status().allocations) == 2)
        client.submit(Command(["true"])).wait(30)
        assert pool.submit(abs, -1).result(30) == 1
