"""The Python clients for commands."""

import asyncio
import inspect
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from slotyard import AsyncClient, Client, ClusterUnavailable, Command, JobFailed, NotFound, WaitTimeout
from slotyard.async_client import AsyncJob
from slotyard.client import Job


def test_failed_job_raises_with_its_status_and_standard_error(shared):
    job = shared.client().submit(Command("echo oops >&2; exit 3", name="doomed"))

    with pytest.raises(JobFailed, match=rf"job {job.id} \(doomed\) failed: exit code 3") as caught:
        job.wait(30)

    assert "oops" in caught.value.__notes__[0]
    assert pickle.loads(pickle.dumps(caught.value)).status == job.status()


def test_cancelled_job_says_so_once(shared):
    job = shared.client().submit(Command(["sleep", "100"]))
    job.cancel()

    with pytest.raises(JobFailed, match=r"\(sleep\) was cancelled by \w+$"):
        job.wait(30)


def test_short_wait_sees_an_ended_job_though_the_answer_is_slow(cluster):
    job = cluster.start().client().submit(Command(["true"]))
    job.wait(30)

    def slowly():
        cluster.jobmanager.signal(signal.SIGSTOP)
        threading.Timer(0.3, cluster.jobmanager.signal, [signal.SIGCONT]).start()

    async def wait():
        async with AsyncClient(cluster.access) as client:
            again = await client.job(job.id)
            await again.status()
            slowly()
            return await again.wait(0)

    slowly()
    assert job.wait(0).state == "FINISHED"
    assert asyncio.run(wait()).state == "FINISHED"


def test_job_outlives_a_timeout_and_its_client(shared, tmp_path):
    with shared.client() as client:
        job = client.submit(Command("until test -e go; do sleep 0.02; done; echo done", cwd=tmp_path))
        with pytest.raises(WaitTimeout):
            job.wait(0)
    with pytest.raises(ClusterUnavailable, match="closed"):
        job.status()

    (tmp_path / "go").touch()

    again = shared.client().job(job.id)
    assert (again.wait(30).state, again.logs()) == ("FINISHED", "done\n")


def test_unknown_job_is_not_found(shared):
    with pytest.raises(NotFound):
        shared.client().job(10**9)


def test_command_takes_the_surroundings_of_each_submission(shared, tmp_path, monkeypatch):
    monkeypatch.setenv("SLOTYARD_ACCESS", str(shared.access))
    command, seen = Command('echo "$WORD" "${PWD##*/}"'), []

    with Client() as client:
        for word in ("one", "two"):
            (tmp_path / word).mkdir()
            monkeypatch.chdir(tmp_path / word)
            monkeypatch.setenv("WORD", word)
            job = client.submit(command)
            job.wait(30)
            seen.append(job.logs())

    assert seen == ["one one\n", "two two\n"]


def test_threads_that_race_with_one_key_get_one_job(shared, tmp_path):
    client, command = shared.client(), Command(["true"], key=tmp_path.name)

    with ThreadPoolExecutor(8) as threads:
        assert len({job.id for job in threads.map(client.submit, [command] * 16)}) == 1


@pytest.mark.parametrize(("blocking", "awaited"), [(Client, AsyncClient), (Job, AsyncJob)])
def test_async_client_has_the_same_methods(blocking, awaited):
    def methods(kind):
        found = inspect.getmembers(kind, inspect.isfunction)
        return {name: inspect.signature(each).parameters for name, each in found if name[0] != "_"}

    assert methods(awaited) == methods(blocking)


def test_async_wait_times_out_while_the_loop_has_no_thread_to_spare(shared):
    async def scenario():
        loop, free = asyncio.get_running_loop(), threading.Event()
        async with AsyncClient(shared.access) as client:
            job = await client.submit(Command(["sleep", "100"]))
            loop.set_default_executor(ThreadPoolExecutor(1))
            busy = loop.run_in_executor(None, free.wait, 30)
            with pytest.raises(WaitTimeout):
                await job.wait(0)
            free.set()
            assert await busy

    asyncio.run(scenario())


def test_async_client_runs_waits_cancels_and_retries(shared, tmp_path):
    async def scenario():
        async with AsyncClient(shared.access) as client:
            jobs = await asyncio.gather(*(client.submit(Command(["echo", word])) for word in "abcde"))
            await asyncio.gather(*(job.wait(30) for job in jobs))
            assert [await job.logs() for job in jobs] == [f"{word}\n" for word in "abcde"]

            slow = await client.submit(Command("test -e go || sleep 100", cwd=tmp_path))
            with pytest.raises(WaitTimeout):
                await slow.wait(0.1)
            # More waits than the loop has threads, and other calls still get through.
            waits = [asyncio.create_task(slow.wait()) for _ in range(100)]
            assert (await slow.why()).reason == "not-waiting"
            assert [job.id for job in await client.jobs(ended=0)] == [slow.id]
            assert [node.name for node in await client.nodes()] == ["node1", "node2"]
            await (await client.job(slow.id)).cancel()
            assert {type(each) for each in await asyncio.gather(*waits, return_exceptions=True)} == {
                JobFailed
            }
            assert [task.reason for task in await slow.tasks()] == ["canceled"]

            (tmp_path / "go").touch()
            again = await slow.retry(memory="1Gi")
            assert await again.wait(30) == await again.status()

    asyncio.run(scenario())


def test_a_jobs_name_in_place_of_its_id_leads_to_the_id(shared):
    job = shared.client().submit(Command(["true"], name="folding"))
    job.wait(30)
    for verb in ("why", "logs"):
        assert f"the latest of that name is {job.id}\n" in shared.cli(verb, "folding", status=1).stderr


def test_an_address_without_an_access_file_asks_for_one(cluster):
    assert "needs a token" in cluster.cli("jobs", "--address", "127.0.0.1:1", status=3).stderr
