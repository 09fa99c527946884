"""No order of retries runs a finished task twice, and none that is harmless is refused."""

import pytest

from slotyard import Command, Executor, JobFailed, JobFile, NotFound, Refused
from tests.support import lines_of, until

pytestmark = pytest.mark.slow

# It finishes once there is a file of its index's name.
WHEN_ALLOWED = "test -e {index} && echo {index} >> ran"


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def failed(job):
    with pytest.raises(JobFailed):
        job.wait(60)
    return job


def forgotten(client, job):
    client.submit(Command(["true"])).wait(60)
    until(lambda: job.id not in [each.id for each in client.jobs()])


def test_a_retry_is_refused_once_its_sibling_has_finished_tasks(shared, tmp_path):
    first = failed(shared.client().submit(Command(WHEN_ALLOWED, array="1-2")))
    fruitless = failed(first.retry())
    (tmp_path / "1").touch()
    sibling = failed(first.retry())
    last = failed(sibling.retry())

    for overtaken in (first, fruitless):
        with pytest.raises(Refused, match=f"slotyard retry {last.id}$"):
            overtaken.retry()
    (tmp_path / "2").touch()
    mended = sibling.retry()
    mended.wait(60)
    with pytest.raises(Refused, match=f"as job {mended.id}, which finished"):
        last.retry()
    assert lines_of(tmp_path / "ran") == ["1", "2"]


def test_cousins_are_known_after_their_ancestors_have_left_the_history(cluster, tmp_path):
    client = cluster.start(jobmanager_flags=["--history", "3"]).client()
    first = failed(client.submit(Command(WHEN_ALLOWED, array="1-2")))
    parent = failed(first.retry())
    aunt = failed(first.retry())
    (tmp_path / "1").touch()
    niece = failed(parent.retry())
    forgotten(client, parent)

    with pytest.raises(NotFound):
        parent.retry()
    with pytest.raises(Refused, match=f"slotyard retry {niece.id}$"):
        aunt.retry()


def test_a_retry_that_is_slow_to_cancel_is_waited_for(shared, tmp_path):
    script = "test -e go || exit 1; trap '' TERM; touch started; until test -e stop; do sleep 0.02; done"
    first = failed(shared.client().submit(Command(script, grace=60)))
    (tmp_path / "go").touch()
    stubborn = first.retry()
    until((tmp_path / "started").exists)
    stubborn.cancel()
    try:
        with pytest.raises(Refused, match=f"job {stubborn.id} is already a retry"):
            first.retry()
    finally:
        (tmp_path / "stop").touch()


def test_a_child_waits_for_whichever_try_of_its_parent_finished(shared, tmp_path):
    client = shared.client()
    first = failed(client.submit(Command("test -e go")))
    parent = failed(first.retry())
    child = failed(client.submit(Command(["true"], after=parent)))
    (tmp_path / "go").touch()
    first.retry().wait(60)

    assert child.retry().wait(60).state == "FINISHED"


def test_a_child_needs_no_record_of_a_parent_that_had_finished(cluster, tmp_path):
    client = cluster.start(jobmanager_flags=["--history", "3"]).client()
    broken = failed(client.submit(Command("test -e go")))
    sound = client.submit(Command(["true"]))
    sound.wait(60)
    child = failed(client.submit(Command(["true"], after=[broken, sound])))
    (tmp_path / "go").touch()
    broken.retry().wait(60)
    forgotten(client, sound)

    assert child.retry().wait(60).state == "FINISHED"


def test_a_child_of_a_parent_that_cannot_be_retried_is_told_to_submit_anew(cluster):
    client = cluster.start(jobmanager_flags=["--history", "2"]).client()
    with Executor(client=client) as executor:
        executor.submit(int).result(60)
        parent = client.job(client.jobs()[0].id)
        child = client.submit(Command(["true"], after=parent))
        parent.cancel()
        failed(child)

    with pytest.raises(Refused, match=r"did not finish\nsubmit .* as a new job"):
        child.retry()
    forgotten(client, parent)
    with pytest.raises(Refused, match=r"left the history\nsubmit .* as a new job"):
        child.retry()


# Rank 1 fails, but only after rank 0 has been seen to finish.
HALF_A_GANG = "test $RANK = 0 || { until test -e fail; do sleep 0.02; done; exit 1; }"


def half_finished(job, directory, count):
    until(lambda: job.status().tasks.get("FINISHED") == count)
    (directory / "fail").touch()
    failed(job)
    (directory / "fail").unlink()
    return job


def test_members_of_a_broken_gang_are_no_progress(shared, tmp_path):
    first = half_finished(shared.client().submit(Command(HALF_A_GANG, gang=2)), tmp_path, 1)
    half_finished(first.retry(), tmp_path, 1)

    assert half_finished(first.retry(), tmp_path, 1).status().retry_of == first.id


def test_members_of_a_broken_gang_do_not_hide_a_step_that_finished(shared, tmp_path):
    (tmp_path / "job.yaml").write_text(
        "cpus: 0.5\n"
        "tasks:\n"
        f"  train: {{command: 'test -e go && exit 1; {HALF_A_GANG}', gang: 2}}\n"
        "  aside: {command: test -e go}\n"
    )
    first = half_finished(shared.client().submit(JobFile("job.yaml")), tmp_path, 1)
    (tmp_path / "go").touch()
    second = failed(first.retry())
    assert second.status().tasks["FINISHED"] == first.status().tasks["FINISHED"]

    with pytest.raises(Refused, match="tasks have finished since"):
        first.retry()
